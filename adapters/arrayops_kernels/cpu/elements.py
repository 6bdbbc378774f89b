"""Dense arrays in memory: their dtypes, strides and ragged ends."""

from collections.abc import Sequence
from dataclasses import dataclass

from arrayops.extend import Shape, itemsize
from arrayops_kernels.cpu.isa import target
from arrayops_kernels.cpu.program import Tables, word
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
    load,
    loop,
    minimum,
    select,
    stack,
    store,
    when,
)


def stored(dtype: str) -> Type:
    """The 16-bit floats are handled as their bits."""
    return U16 if dtype.endswith("float16") else Type(dtype[0].replace("b", "u"), 8 * itemsize(dtype))


def widen(bits: Value, dtype: str, real: Type = F32) -> Value:
    """The values of stored elements."""
    if dtype == "float16":
        bits = target().from_float16(bits)
    elif dtype == "bfloat16":
        bits = (bits.astype(U32) << 16).view(F32)
    return bits.astype(real)


def narrow(x: Value, dtype: str) -> Value:
    """The inverse of `widen`, rounding to nearest."""
    if dtype == "float16":
        return target().to_float16(x)
    if dtype == "bfloat16":
        bits = x.view(U32)
        return (select(x != x, bits | 0x400000, bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(U16)
    return x.astype(stored(dtype))


@dataclass(frozen=True)
class Run:
    """`count` elements, `stride` bytes apart. Nothing outside them is touched."""

    dtype: str
    address: Word
    stride: Word
    count: Word

    def load(self, first: Word, lanes: int) -> Value:
        """The float32 values from element `first` on, with zeros past the end."""
        type, source = stored(self.dtype), Variable(self.address + first * self.stride)
        with when(~self._whole(first, lanes)):
            gathered = stack(type.size * lanes)
            store((type * lanes)(0), gathered)
            for i in loop(0, minimum(I64(self.count - first), lanes)):
                store(load(type, source.value, i * self.stride), gathered, i * type.size)
            source.value = gathered
        return widen(load(type * lanes, source.value), self.dtype)

    def store(self, first: Word, x: Value) -> None:
        """Write from element `first` on, dropping what is past the end."""
        bits, lanes, address = narrow(x, self.dtype), x.type.lanes, self.address + first * self.stride
        for whole in branches(self._whole(first, lanes)):
            if whole:
                store(bits, address)
                continue
            spilled, type = stack(bits.type.size), stored(self.dtype)
            store(bits, spilled)
            for i in loop(0, minimum(I64(self.count - first), lanes)):
                store(load(type, spilled, i * type.size), address, i * self.stride)

    def _whole(self, first: Word, lanes: int) -> Value:
        return (I64(self.stride) == itemsize(self.dtype)) & (I64(first + lanes) <= I64(self.count))


def read_real(dtype: str, address: Value) -> Value:
    """A compiled reader of one number: the bits of its float32."""
    return widen(load(stored(dtype) * 1, address), dtype)[0].view(U32).astype(I64)


def read_index(dtype: str, address: Value, size: Value) -> Value:
    """A compiled reader of one index: its place on an axis, or `size` if it is out of range."""
    index = load(stored(dtype), address).astype(I64)
    if stored(dtype).kind == "i":
        index = select(index < 0, index + size, index)
    return select((index < 0) | (index > size), size, index)


def axes_table(tables: Tables, shape: Shape, *strides: Sequence[int]) -> int:
    """The address of a table for `locate`, given the strides of some arrays over the same axes."""
    axes = [axis for axis in zip(shape, *strides, strict=True) if axis[0] > 1]
    return tables.add([len(axes), *(number for axis in reversed(axes) for number in axis)])


def locate(table: Word, position: Value, arrays: int) -> list[Value]:
    """The offset, in each array, of the element at `position` in C order."""
    rest, offsets = Variable(position), [Variable(0) for _ in range(arrays)]
    for axis in loop(0, word(table, 0)):
        entry = table + 8 + axis * (8 + 8 * arrays)
        coordinate, rest.value = rest.value % word(entry, 0), rest.value // word(entry, 0)
        for i, offset in enumerate(offsets):
            offset.value = offset.value + coordinate * word(entry, 1 + i)
    return [offset.value for offset in offsets]
