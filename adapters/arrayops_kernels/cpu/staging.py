"""Python that emits LLVM IR: typed values with operators, memory, and control flow.

Kernels are ordinary functions that run once, at compile time. A Python `for` or `if` unrolls or
specialises, while `loop` and `when` happen at run time. Addresses are 64-bit integers.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

from llvmlite import ir

Word: TypeAlias = Any  # An int while a program is planned, and a 64-bit `Value` in its code.
StructT = TypeVar("StructT", bound=tuple[Word, ...])

BUILDER: ContextVar[ir.IRBuilder] = ContextVar("builder")
CACHE_LINE = 64


@dataclass(frozen=True)
class Type:
    """A signed ("i"), unsigned ("u") or floating-point ("f") scalar, or a vector: `F32 * 8`."""

    kind: str
    bits: int
    lanes: int = 0

    def __mul__(self, lanes: int) -> "Type":
        return replace(self, lanes=lanes)

    def __call__(self, x: "Value | float | Sequence[float]") -> "Value":
        """A constant of this type, or a scalar repeated in each lane."""
        if isinstance(x, Value):
            if x.type.lanes or not self.lanes:
                return x
            first = BUILDER.get().insert_element((x.type * 1).llvm(None), x.ir, I32(0).ir)
            return Value(first, x.type * 1).shuffle([0] * self.lanes)
        if not self.lanes:
            return Value(self.llvm(float(x) if self.kind == "f" and isinstance(x, int) else x), self)
        lanes = x if isinstance(x, Sequence) else [x] * self.lanes
        return Value(self.llvm(list(map(float if self.kind == "f" else int, lanes))), self)

    @property
    def size(self) -> int:
        return self.bits // 8 * (self.lanes or 1)

    @property
    def llvm(self) -> ir.Type:
        floats = {16: ir.HalfType, 32: ir.FloatType, 64: ir.DoubleType}
        scalar = floats[self.bits]() if self.kind == "f" else ir.IntType(self.bits)
        return ir.VectorType(scalar, self.lanes) if self.lanes else scalar

    def __str__(self) -> str:
        """As in the names of LLVM's intrinsics."""
        return f"{f'v{self.lanes}' if self.lanes else ''}{'f' if self.kind == 'f' else 'i'}{self.bits}"


BOOL = Type("u", 1)
I8, I16, I32, I64 = (Type("i", bits) for bits in (8, 16, 32, 64))
U8, U16, U32 = (Type("u", bits) for bits in (8, 16, 32))
F16, F32, F64 = (Type("f", bits) for bits in (16, 32, 64))

_Operator: TypeAlias = Callable[["Value", "Value | float"], "Value"]


def _alike(*xs: "Value | float") -> list["Value"]:
    """Numbers take the values' type, and scalars meet vectors in every lane."""
    widest = max((x.type for x in xs if isinstance(x, Value)), key=lambda type: type.lanes)
    return [widest(x) for x in xs]


def _binary(signed: str, unsigned: str = "", real: str = "", *, reflected: bool = False) -> _Operator:
    def apply(self: "Value", other: "Value | float") -> "Value":
        a, b = _alike(other, self) if reflected else _alike(self, other)
        name = {"i": signed, "u": unsigned or signed, "f": real}[a.type.kind]
        flags = ("contract",) if name in ("fadd", "fsub", "fmul") else ()  # A product and a sum may fuse.
        return Value(getattr(BUILDER.get(), name)(a.ir, b.ir, flags=flags), a.type)

    return apply


def _comparison(symbol: str) -> _Operator:
    def apply(self: "Value", other: "Value | float") -> "Value":
        a, b = _alike(self, other)
        real = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        name = {"i": "icmp_signed", "u": "icmp_unsigned", "f": real}[a.type.kind]
        return Value(getattr(BUILDER.get(), name)(symbol, a.ir, b.ir), BOOL * a.type.lanes)

    return apply


class Value:
    """A scalar or a vector that is known at run time. `//` and `%` are for operands that are not negative."""

    def __init__(self, value: ir.Value, type: Type) -> None:
        self.ir, self.type = value, type

    __add__ = __radd__ = _binary("add", real="fadd")
    __mul__ = __rmul__ = _binary("mul", real="fmul")
    __sub__, __rsub__ = _binary("sub", real="fsub"), _binary("sub", real="fsub", reflected=True)
    __truediv__, __rtruediv__ = _binary("", real="fdiv"), _binary("", real="fdiv", reflected=True)
    __floordiv__, __mod__ = _binary("udiv"), _binary("urem")
    __and__, __or__, __xor__ = _binary("and_"), _binary("or_"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("ashr", "lshr")
    __lt__, __le__, __gt__, __ge__ = (_comparison(symbol) for symbol in ("<", "<=", ">", ">="))
    __eq__: _Operator = _comparison("==")  # type: ignore[assignment]
    __ne__: _Operator = _comparison("!=")  # type: ignore[assignment]

    def __neg__(self) -> "Value":
        return Value(BUILDER.get().fneg(self.ir), self.type) if self.type.kind == "f" else 0 - self

    def __invert__(self) -> "Value":
        return Value(BUILDER.get().not_(self.ir), self.type)

    def __abs__(self) -> "Value":
        return intrinsic(f"llvm.fabs.{self.type}", self.type, self)

    def __bool__(self) -> bool:
        raise TypeError("this value is known only at run time: use `when` or `select`")

    def __getitem__(self, lane: "Value | int") -> "Value":
        return Value(BUILDER.get().extract_element(self.ir, I32(lane).ir), self.type * 0)

    def ordered(self, other: "Value") -> "Value":
        """Whether neither is NaN."""
        return Value(BUILDER.get().fcmp_ordered("ord", self.ir, other.ir), BOOL * self.type.lanes)

    def astype(self, scalar: Type) -> "Value":
        """Each lane's value in another type. Reals become integers by truncation."""
        source, target = self.type, scalar * self.type.lanes
        if source.kind == "f":
            name = "fptosi" if target.kind != "f" else "fpext" if target.bits > source.bits else "fptrunc"
        elif target.kind == "f":
            name = "sitofp" if source.kind == "i" else "uitofp"
        else:
            name = "trunc" if target.bits < source.bits else "sext" if source.kind == "i" else "zext"
        return Value(getattr(BUILDER.get(), name)(self.ir, target.llvm), target)

    def view(self, scalar: Type) -> "Value":
        """The same bits as lanes of another type."""
        lanes = self.type.size // scalar.size
        target = scalar * (lanes if self.type.lanes or lanes > 1 else 0)
        return Value(BUILDER.get().bitcast(self.ir, target.llvm), target)

    def shuffle(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """The chosen lanes of this vector followed by `other`, or by zeros."""
        second = self.type.llvm(None) if other is None else other.ir
        chosen = BUILDER.get().shuffle_vector(self.ir, second, (I32 * len(lanes))(lanes).ir)
        return Value(chosen, self.type * len(lanes))


def vector(scalars: Sequence[Value]) -> Value:
    type = scalars[0].type * len(scalars)
    result = type.llvm(None)
    for lane, scalar in enumerate(scalars):
        result = BUILDER.get().insert_element(result, scalar.ir, I32(lane).ir)
    return Value(result, type)


def select(condition: Value, yes: Value | float, no: Value | float) -> Value:
    """Two integers give a word."""
    a, b = _alike(yes, no) if isinstance(yes, Value) or isinstance(no, Value) else (I64(yes), I64(no))
    a, b = ((x.type * (x.type.lanes or condition.type.lanes))(x) for x in (a, b))
    return Value(BUILDER.get().select(condition.ir, a.ir, b.ir), a.type)


def minimum(a: Value, b: Value | float) -> Value:
    """`b` if either is NaN."""
    return select(a < b, a, b)


def maximum(a: Value, b: Value | float) -> Value:
    """`b` if either is NaN."""
    return select(a > b, a, b)


def ceil_div(a: Word, b: Word) -> Word:
    return (a + b - 1) // b


def fma(a: Value | float, b: Value | float, c: Value | float) -> Value:
    """`a * b + c`, rounded once where the CPU can."""
    values = _alike(a, b, c)
    return intrinsic(f"llvm.fmuladd.{values[0].type}", values[0].type, *values)


def first_lanes(count: Value, lanes: int) -> Value:
    """A condition that holds in the lanes below `count`."""
    return (I32 * lanes)(range(lanes)) < maximum(minimum(count, lanes), 0).astype(I32)


def halves(x: Value) -> tuple[Value, Value]:
    n = x.type.lanes
    return x.shuffle(range(n // 2)), x.shuffle(range(n // 2, n))


def fold(combine: Callable[[Value, Value], Value], x: Value, lanes: int = 1) -> Value:
    """Combine the halves of a vector until `lanes` are left."""
    while x.type.lanes > lanes:
        x = combine(*halves(x))
    return x


def intrinsic(name: str, result: Type | None, *args: Value) -> Value:
    """Call a function that LLVM or the process knows by name."""
    builder = BUILDER.get()
    signature = ir.FunctionType(result.llvm if result else ir.VoidType(), [a.ir.type for a in args])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return Value(builder.call(function, [a.ir for a in args]), result or BOOL)


def symbol(name: str) -> Value:
    """The address that the process has given a name, which code from the cache on disk finds as well."""
    builder = BUILDER.get()
    return Value(builder.ptrtoint(ir.GlobalVariable(builder.module, I8.llvm, name), I64.llvm), I64)


def call(address: Word, *args: Word, result: Type = I64) -> Value:
    """Call the C function at `address`."""
    builder, values = BUILDER.get(), [I64(a).ir for a in args]
    signature = ir.FunctionType(result.llvm, [v.type for v in values])
    return Value(builder.call(builder.inttoptr(I64(address).ir, signature.as_pointer()), values), result)


def opaque(x: Value, constraint: str) -> Value:
    """`x`, which LLVM must hold in a register at this point, and cannot reason through."""
    signature = ir.FunctionType(x.type.llvm, [x.type.llvm])
    return Value(BUILDER.get().asm(signature, "", f"={constraint},0", [x.ir], side_effect=True), x.type)


# Memory


def _pointer(type: Type, base: Word, offset: Word) -> ir.Value:
    builder = BUILDER.get()
    byte = builder.gep(builder.inttoptr(base.ir, I8.llvm.as_pointer()), [I64(offset).ir])
    return builder.bitcast(byte, type.llvm.as_pointer())


def pointer(base: Word, offset: Word = 0) -> Value:
    """For an intrinsic that takes one."""
    return Value(_pointer(I8, base, offset), I64)


def load(type: Type, base: Word, offset: Word = 0) -> Value:
    """Addresses need no alignment."""
    return Value(BUILDER.get().load(_pointer(type, base, offset), align=1), type)


def store(x: Value, base: Word, offset: Word = 0) -> None:
    BUILDER.get().store(x.ir, _pointer(x.type, base, offset), align=1)


def store_past_cache(x: Value, address: Value) -> None:
    """`address` must be aligned to the vector or a cache line. Other threads see the store after `drain`."""
    builder = BUILDER.get()
    stored = builder.store(x.ir, _pointer(x.type, address, 0), align=min(CACHE_LINE, x.type.size))
    stored.set_metadata("nontemporal", builder.module.add_metadata([I32(1).ir]))


def load_first(count: Value, type: Type, address: Value) -> Value:
    """A vector's first `count` lanes, and zeros. The memory after them is not touched."""
    inside = first_lanes(count, type.lanes)
    return intrinsic(f"llvm.masked.load.{type}.p0", type, pointer(address), I32(1), inside, type(0))


def store_first(count: Value, x: Value, address: Value) -> None:
    inside = first_lanes(count, x.type.lanes)
    intrinsic(f"llvm.masked.store.{x.type}.p0", None, x, pointer(address), I32(1), inside)


def prefetch(base: Word, offset: Word = 0, *, locality: int = 3, writing: bool = False) -> None:
    """Start to read a cache line. Any address is allowed."""
    intrinsic("llvm.prefetch.p0", None, pointer(base, offset), I32(int(writing)), I32(locality), I32(1))


def atomic_load(address: Word) -> Value:
    return Value(BUILDER.get().load_atomic(_pointer(I64, address, 0), "seq_cst", 8), I64)


def atomic(operation: str, address: Word, x: Word) -> Value:
    """Apply "add", "or" or "xchg" to a word, and return what it was."""
    return Value(BUILDER.get().atomic_rmw(operation, _pointer(I64, address, 0), I64(x).ir, "seq_cst"), I64)


def swap_if(address: Word, old: Word, new: Word) -> Value:
    """Replace a word if it is `old`, and say whether it was."""
    builder = BUILDER.get()
    outcome = builder.cmpxchg(_pointer(I64, address, 0), I64(old).ir, I64(new).ir, "seq_cst")
    return Value(builder.extract_value(outcome, 1), BOOL)


def _allocate(type: ir.Type) -> ir.Value:
    builder = BUILDER.get()
    with builder.goto_entry_block():
        return builder.alloca(type)


def stack(size: int) -> Value:
    """The address of `size` bytes that last until the function returns."""
    slot = _allocate(ir.ArrayType(I8.llvm, size))
    slot.align = CACHE_LINE if size > CACHE_LINE else 8
    return Value(BUILDER.get().ptrtoint(slot, I64.llvm), I64)


class Variable:
    """A value that run-time control flow can change."""

    def __init__(self, initial: Value | int) -> None:
        self._type = I64(initial).type
        self._slot = _allocate(self._type.llvm)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(BUILDER.get().load(self._slot), self._type)

    @value.setter
    def value(self, x: Value | int) -> None:
        BUILDER.get().store(self._type(x).ir, self._slot)


def read(struct: type[StructT], address: Word) -> StructT:
    """A named tuple of words. LLVM drops the loads of those that go unused."""
    make: Any = struct
    words: StructT = make(*(load(I64, address, 8 * i) for i in range(len(make._fields))))
    return words


def write(words: Sequence[Word], address: Word | None = None) -> Value:
    """Store words at `address`, or else on the stack, and return where."""
    address = stack(8 * len(words)) if address is None else address
    for i, word in enumerate(words):
        store(I64(word), address, 8 * i)
    return I64(address)


# Control flow


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with BUILDER.get().if_then(condition.ir):
        yield


def branches(condition: Value) -> Iterator[bool]:
    """Emit the body of a `for` twice: for True where `condition` holds, and for False where not."""
    with BUILDER.get().if_else(condition.ir) as arms:
        for holds, arm in zip((True, False), arms, strict=True):
            with arm:
                yield holds


def leave(result: Word) -> None:
    """Return from the function, as the last statement under a `when`."""
    BUILDER.get().ret(I64(result).ir)


@contextmanager
def while_(condition: Callable[[], Value]) -> Iterator[None]:
    builder = BUILDER.get()
    test, body, end = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(condition().ir, body, end)
    builder.position_at_end(body)
    yield
    # Kernels are unrolled and vectorised by hand. A loop's metadata must refer to itself.
    hint = builder.module.add_metadata(["llvm.loop.disable_nonforced"])
    identity = builder.module.add_metadata([builder.function.name + test.name])
    identity.operands = (identity, hint)
    builder.branch(test).set_metadata("llvm.loop", identity)
    builder.position_at_end(end)


def loop(start: Word, stop: Word, step: Word = 1) -> Iterator[Value]:
    """`range` at run time, upwards."""
    if all(isinstance(n, int) for n in (start, stop, step)) and len(range(start, stop, step)) == 1:
        yield I64(start)
        return
    counter = Variable(start)
    with while_(lambda: counter.value < stop):
        index = counter.value
        yield index
        counter.value = index + step
