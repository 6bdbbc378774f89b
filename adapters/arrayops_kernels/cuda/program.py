"""Programs: the launches that solve one problem, with their arguments. They hold no address."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from arrayops.extend import Problem, View, itemsize
from arrayops_kernels.axes import Axis

VECTOR = 16  # Bytes in the widest load.
_SCRATCH_ALIGNMENT = 256  # What cuBLAS asks of its workspace.


class Card(NamedTuple):
    """What a plan knows of a GPU.

    Attributes:
        architecture: The compute capability, such as 90.
        shared: The bytes of shared memory that one block may have.
    """

    architecture: int
    processors: int
    shared: int

    @property
    def overlaps(self) -> bool:
        """Whether a kernel can start while the one before it drains, and fetch in bulk."""
        return self.architecture >= 90


@dataclass(frozen=True)
class Pointer:
    """`offset` bytes into a call's buffer. Those are the problem's inputs, its outputs, and the scratch."""

    buffer: int
    dtype: str
    aligned: bool = True
    offset: int = 0

    def of(self, dtype: str) -> "Pointer":
        return Pointer(self.buffer, dtype, self.aligned, self.offset)

    def advanced(self, size: int) -> "Pointer":
        return Pointer(self.buffer, self.dtype, self.aligned and size % VECTOR == 0, self.offset + size)


@dataclass(frozen=True)
class Number:
    """An input that a call passes by value, in place of an address."""

    buffer: int
    dtype: str


@dataclass(frozen=True)
class Integer:
    """An argument of which the compiler may know a power of two that divides it."""

    value: int
    dtype: str
    multiple: int = 1


@dataclass(frozen=True)
class Fixed:
    """A value that is compiled in."""

    value: Any


Leaf: TypeAlias = Pointer | Number | Integer | Fixed


def size(n: int, unit: int = 1) -> Integer:
    """A count. Masks that end on a multiple of `unit` keep loads of that many elements whole."""
    return Integer(n, "int32" if n < 1 << 30 else "int64", unit if n % unit == 0 else 1)


def stride(step: int, dtype: str, *, inner: bool = False) -> Integer | Fixed:
    """A step in bytes, as elements. Along an `inner` axis it pays to compile for 0 and 1."""
    elements = step // itemsize(dtype)
    if elements == 1 or (inner and elements == 0):
        return Fixed(elements)
    return Integer(elements, "int64", 1 if step % VECTOR else VECTOR // itemsize(dtype))


def extents(axes: Sequence[Axis]) -> tuple[Integer, ...]:
    """For `locate`."""
    return tuple(size(axis.extent, VECTOR // 2) for axis in axes[1:])


def strides(axes: Sequence[Axis], array: int, dtype: str) -> tuple[Integer | Fixed, ...]:
    """For `locate`, of one of the arrays that the axes describe."""
    return tuple(stride(axis.strides[array], dtype) for axis in axes) or (Fixed(0),)


def leaves(tree: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Leaf]]:
    """In the order in which Triton lays out the arguments. Any other value counts as `Fixed`."""
    if isinstance(tree, tuple):
        for i, branch in enumerate(tree):
            yield from leaves(branch, (*path, i))
    else:
        yield path, tree if isinstance(tree, Leaf) else Fixed(tree)


@dataclass(frozen=True)
class Launch:
    """`programs` instances of a Triton function, whose arguments are tuples of leaves."""

    function: Any
    programs: int
    arguments: Mapping[str, Any]
    warps: int = 4
    registers: int | None = None

    @property
    def ordered(self) -> tuple[Any, ...]:
        return tuple(self.arguments[name] for name in self.function.arg_names)


class Matrices(NamedTuple):
    """A batch of matrices, whose rows lie `pitch` elements apart, or if `turned` whose columns do."""

    pointer: Pointer
    between: int
    pitch: int
    turned: bool


@dataclass(frozen=True)
class Gemm:
    """`out = a @ b` by cuBLAS, with float32 sums. Addresses and strides are multiples of `VECTOR` bytes."""

    a: Matrices
    b: Matrices
    out: Matrices
    shape: tuple[int, int, int, int]  # The batch, M, N and K.
    workspace: Pointer


GEMM_WORKSPACE = 1 << 23  # Bytes that cuBLAS may use for partial sums.


class Program:
    """Steps that run in order on one stream, and the bytes of scratch that they need."""

    def __init__(self, problem: Problem, card: Card) -> None:
        self.card, self.scratch = card, 0
        self.steps: list[Launch | Gemm] = []
        self.views = (*problem.inputs, *problem.outputs)

    def operand(self, position: int) -> Pointer | Number | None:
        """Input or output number `position`, which may count from the last output."""
        view: View | None = self.views[position]
        if view is None:
            return None
        buffer = position % len(self.views)
        return Number(buffer, view.dtype) if view.number else Pointer(buffer, view.dtype, view.aligned)

    def pointer(self, position: int) -> Pointer:
        operand = self.operand(position)
        assert isinstance(operand, Pointer)
        return operand

    def reserve(self, count: int, dtype: str) -> Pointer:
        """Scratch for `count` elements."""
        offset, length = self.scratch, count * itemsize(dtype)
        self.scratch += length + -length % _SCRATCH_ALIGNMENT
        return Pointer(len(self.views), dtype, offset=offset)

    def launch(
        self, function: Any, programs: int, warps: int = 4, registers: int | None = None, **arguments: Any
    ) -> None:
        arguments["OVERLAPS"] = self.card.overlaps
        self.steps.append(Launch(function, programs, arguments, warps, registers))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The least that is at least `n`."""
    return 1 << max(0, n - 1).bit_length()
