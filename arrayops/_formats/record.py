"""Records: where each bit of a span lies in a run of bytes. Reading and writing both follow from that."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, reduce
from operator import or_
from typing import NamedTuple

import numpy as np

from arrayops._arrays import Array, constant, namespace_of


class Piece(NamedTuple):
    """`width` bits of one element, from its bit `low` up, stored in `byte` from bit `shift` up."""

    field: str
    element: int
    low: int
    width: int
    byte: int
    shift: int
    flip: int


@dataclass(frozen=True)
class Bits:
    """The same bits of `count` consecutive elements of a field, stored from byte `at` on.

    `run` elements take the lowest free bits of `run` consecutive bytes, the next `run` elements the bits
    above those, and so on until the bytes are full. So with `width=4, run=16`, byte `i` holds elements
    `i` and `i + 16`. An element that does not fit its byte goes on in the next.

    Attributes:
        first: The first element.
        low: The lowest bit of the element that is stored here.
        shift: The lowest free bit of the first bytes.
        flip: Bits of the element that are stored inverted, as the top one is in two's complement.
    """

    field: str
    _: KW_ONLY
    at: int
    width: int
    count: int = 1
    run: int = 1
    first: int = 0
    low: int = 0
    shift: int = 0
    flip: int = 0

    def pieces(self) -> Iterator[Piece]:
        for i in range(self.count):
            part = 0
            while part < self.width:
                layer, shift = divmod(self.shift + i // self.run * self.width + part, 8)
                width, low = min(8 - shift, self.width - part), self.low + part
                byte = self.at + layer * self.run + i % self.run
                flip = self.flip >> low & (1 << width) - 1
                yield Piece(self.field, self.first + i, low, width, byte, shift, flip)
                part += width


@dataclass(frozen=True)
class Record:
    """`size` bytes that hold whole fields of one span of one row."""

    size: int
    bits: tuple[Bits, ...]

    @cached_property
    def pieces(self) -> tuple[Piece, ...]:
        return tuple(piece for bits in self.bits for piece in bits.pieces())

    def read(self, data: Array) -> dict[str, Array]:
        """Each field as int32 `(..., elements)`, from uint8 `(..., size)`."""
        return {name: _gather(data, moves) for name, moves in self._reads.items()}

    def write(self, fields: Mapping[str, Array]) -> Array:
        """The inverse of `read`."""
        xp = namespace_of(*fields.values())
        data = reduce(or_, (_gather(fields[name], moves) for name, moves in self._writes.items()))
        return xp.astype(data, xp.uint8)

    @cached_property
    def _reads(self) -> dict[str, np.ndarray]:
        return {
            name: _table(
                1 + max(p.element for p in pieces),
                [(p.element, p.byte, p.shift, p.width, p.flip, p.low) for p in pieces],
            )
            for name, pieces in self._by_field().items()
        }

    @cached_property
    def _writes(self) -> dict[str, np.ndarray]:
        return {
            name: _table(self.size, [(p.byte, p.element, p.low, p.width, p.flip, p.shift) for p in pieces])
            for name, pieces in self._by_field().items()
        }

    def _by_field(self) -> dict[str, list[Piece]]:
        fields = defaultdict(list)
        for piece in self.pieces:
            fields[piece.field].append(piece)
        return fields


def _table(size: int, moves: Sequence[tuple[int, ...]]) -> np.ndarray:
    """Sort moves into rounds that fill each of `size` targets at most once: `[round, 5, target]`."""
    rounds: list[np.ndarray] = []
    filled = [0] * size
    for target, source, down, width, flip, up in moves:
        if filled[target] == len(rounds):
            rounds.append(np.zeros((5, size), np.int32))
        rounds[filled[target]][:, target] = source, down, (1 << width) - 1, flip, up
        filled[target] += 1
    return np.stack(rounds)


def _gather(values: Array, moves: np.ndarray) -> Array:
    xp = namespace_of(values)

    def move(*columns: np.ndarray) -> Array:
        source, down, mask, flip, up = (constant(column, like=values) for column in columns)
        return (xp.astype(xp.take(values, source, axis=-1), xp.int32) >> down & mask ^ flip) << up

    return reduce(or_, (move(*columns) for columns in moves))
