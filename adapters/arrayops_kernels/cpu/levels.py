"""A scheme's levels, and which of them is nearest to a value."""

from collections.abc import Sequence
from itertools import pairwise
from math import inf

from arrayops.extend import Scheme
from arrayops_kernels.cpu.isa import target
from arrayops_kernels.cpu.staging import I32, Value, maximum, minimum, select

_PERMUTED = 16  # Entries that one permutation looks up.
ROUNDER = 1.5 * 2.0**23  # A float32 sum with this has no bits left for a fraction.


def clip(x: Value, low: Value | float, high: Value | float) -> Value:
    """`low` for NaN."""
    return minimum(maximum(x, low), high)


def nearest_integer(x: Value, low: float, high: float) -> Value:
    return clip(x, low, high) + ROUNDER - ROUNDER


class Levels:
    """
    Attributes:
        even: Whether the levels are consecutive integers, in the order of their codes.
        gaps: How many there are between neighbours.
    """

    def __init__(self, scheme: Scheme) -> None:
        self.even, self._first = scheme.table is None, scheme.levels[0]
        self._sorted = sorted(set(scheme.levels) - ({-128} if self.even else set()))  # As int8 formats do.
        self._codes = [scheme.levels.index(level) for level in self._sorted]
        self.low, self.high, self.gaps = self._sorted[0], self._sorted[-1], len(self._sorted) - 1
        self.middle = (self.low + self.high) / 2

    def nearest(self, x: Value) -> Value:
        return nearest_integer(x, self.low, self.high) if self.even else self._pick(self._sorted, x)

    def code(self, x: Value) -> Value:
        """Of the nearest level."""
        return (self.nearest(x) - self._first if self.even else self._pick(self._codes, x)).astype(I32)

    def _pick(self, entries: Sequence[float], x: Value) -> Value:
        """The entry whose place is that of the nearest level."""
        isa, borders = target(), [(a + b) / 2 for a, b in pairwise(self._sorted)]
        if not isa.permutes or len(entries) > _PERMUTED:
            picked = x.type(entries[0])
            for border, entry in zip(borders, entries[1:], strict=True):
                picked = select(x > border, entry, picked)
            return picked
        borders += [inf] * (2 * _PERMUTED - len(borders))
        place = (I32 * x.type.lanes)(0)
        for step in (8, 4, 2, 1):
            above = borders[step - 1 : step - 1 + _PERMUTED]
            place = select(x > (above[0] if step == 8 else isa.permute(above, place)), place | step, place)
        return isa.permute([*entries, *[0] * (_PERMUTED - len(entries))], place)
