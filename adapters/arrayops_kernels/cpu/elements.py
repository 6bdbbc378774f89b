"""Dense arrays in memory: their dtypes, strides and ragged ends."""

from collections.abc import Iterable
from dataclasses import dataclass

from arrayops.extend import itemsize
from arrayops_kernels.cpu.isa import target
from arrayops_kernels.cpu.staging import (
    F32,
    I64,
    U16,
    U32,
    Type,
    Value,
    Variable,
    Word,
    branches,
    first_lanes,
    load,
    load_first,
    loop,
    minimum,
    select,
    stack,
    store,
    store_first,
    store_past_cache,
    vector,
    when,
)


def stored(dtype: str) -> Type:
    """The 16-bit floats are handled as their bits."""
    return U16 if dtype.endswith("float16") else Type(dtype[0].replace("b", "u"), 8 * itemsize(dtype))


def widen(bits: Value, dtype: str, real: Type = F32) -> Value:
    """The values of stored elements. Booleans become conditions."""
    if dtype == "bool":
        return bits != 0
    if dtype == "float16":
        bits = target().from_float16(bits)
    elif dtype == "bfloat16":
        bits = (bits.astype(U32) << 16).view(F32)
    return bits.astype(real)


def narrow(x: Value, dtype: str) -> Value:
    """The inverse of `widen`, rounding to nearest."""
    if dtype == "float16":
        return target().to_float16(x.astype(F32))
    if dtype == "bfloat16":
        bits = x.astype(F32).view(U32)
        return (select(x != x, bits | 0x400000, bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(U16)
    return x.astype(stored(dtype))


@dataclass(frozen=True)
class Run:
    """`count` elements, `stride` bytes apart. Nothing outside them is touched.

    A stride that is an int specialises the code. `whole` promises that all lanes are within the count.
    """

    dtype: str
    address: Word
    stride: Word
    count: Word

    def load(self, first: Word, lanes: int, real: Type = F32, *, whole: bool = False) -> Value:
        """The values from element `first` on. Those past the end are 0, unless the stride is the int 0."""
        type, address, left = stored(self.dtype), self.address + first * self.stride, I64(self.count - first)
        if isinstance(self.stride, int) and self.stride == 0:
            return widen((type * lanes)(load(type, address)), self.dtype, real)
        bits = Variable((type * lanes)(0))
        for adjacent in _cases(self.stride == type.size):
            for full in _cases(whole or left >= lanes):
                if adjacent:
                    bits.value = (
                        load(type * lanes, address) if full else load_first(left, type * lanes, address)
                    )
                elif full:
                    bits.value = vector([load(type, address, i * self.stride) for i in range(lanes)])
                else:
                    with when(left > 0):  # A vector that was put together in memory would be slow to load.
                        places = [minimum(left - 1, i) * self.stride for i in range(lanes)]
                        found = vector([load(type, address, place) for place in places])
                        bits.value = select(first_lanes(left, lanes), found, 0)
        return widen(bits.value, self.dtype, real)

    def store(self, first: Word, x: Value, *, whole: bool = False) -> None:
        """Write from element `first` on, dropping what is past the end."""
        bits, type, lanes = narrow(x, self.dtype), stored(self.dtype), x.type.lanes
        address, left = self.address + first * self.stride, I64(lanes if whole else self.count - first)
        for adjacent in _cases(lanes == 1 or self.stride == type.size):
            if adjacent:
                for full in _cases(whole or left >= lanes):
                    store(bits, address) if full else store_first(left, bits, address)
                continue
            spilled = stack(bits.type.size)
            store(bits, spilled)
            for i in range(lanes) if whole else loop(0, minimum(left, lanes)):
                store(load(type, spilled, i * type.size), address, i * self.stride)

    def stream(self, first: Word, x: Value) -> None:
        """Write whole cache lines of adjacent elements, without reading them first."""
        store_past_cache(narrow(x, self.dtype), self.address + first * self.stride)


def _cases(condition: Value | bool) -> Iterable[bool]:
    """`branches`, for a condition that may be known already."""
    return (condition,) if isinstance(condition, bool) else branches(condition)


def read_real(dtype: str, address: Value) -> Value:
    """A compiled reader of one number: the bits of its float32."""
    return widen(load(stored(dtype) * 1, address), dtype)[0].view(U32).astype(I64)


def read_index(dtype: str, address: Value, size: Value) -> Value:
    """A compiled reader of one index: its place on an axis, or `size` if it is out of range."""
    index = load(stored(dtype), address).astype(I64)
    if stored(dtype).kind == "i":
        index = select(index < 0, index + size, index)
    return select((index < 0) | (index > size), size, index)
