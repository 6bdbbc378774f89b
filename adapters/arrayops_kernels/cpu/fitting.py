"""A line through one group's values. Each lane has a group of its own.

A trial rounds the values to the levels of a line, and sums moments of what is left. For those codes, the
moments give the error of every other line, so the best one that can be stored follows with no second pass.
"""

from collections.abc import Iterator
from math import gcd
from typing import NamedTuple

from arrayops_kernels.cpu.isa import target
from arrayops_kernels.cpu.levels import Levels, clip
from arrayops_kernels.cpu.scales import Storable, reciprocal
from arrayops_kernels.cpu.staging import F32, Value, Variable, fma, load, loop, maximum, minimum

_UNROLL = 4  # Columns in a step of a loop, which hide its overhead.
# Times its size by which a refit may move a scale. More is an accident of few important columns.
_REACH = 4.0


class Line(NamedTuple):
    """`value = scale * level - offset`. A scheme with no offsets has None."""

    scale: Value
    offset: Value | None

    def lifted(self, x: Value) -> Value:
        return x if self.offset is None else x + self.offset


class Group:
    """`size` vectors of values from `address` on, each followed by the vector of its weights."""

    def __init__(self, address: Value, size: int) -> None:
        self._address, self._size, self.real = address, size, F32 * target().lanes
        low, high = Variable(load(self.real, address)), Variable(load(self.real, address))
        weight, total = Variable(self.real(0)), Variable(self.real(0))
        for x, w in self.columns():
            low.value, high.value = minimum(x, low.value), maximum(x, high.value)
            weight.value, total.value = weight.value + w, fma(w, x, total.value)
        self.low, self.high, self.weight = low.value, high.value, weight.value
        self.mean = total.value / weight.value

    def columns(self) -> Iterator[tuple[Value, Value]]:
        """A loop over the values and their weights."""
        pair = 2 * self.real.size
        step = gcd(self._size, _UNROLL) * pair
        for first in loop(0, self._size * pair, step):
            for at in range(0, step, pair):
                address = self._address + first + at
                yield load(self.real, address), load(self.real, address, self.real.size)


class Trial:
    """Weighted sums over a group, of the residuals `r` from `line` and of the levels `l`.

    With an offset, levels are counted from the one at the group's mean, so that float32 sums do not cancel
    when one column outweighs the rest.
    """

    def __init__(self, group: Group, levels: Levels, line: Line) -> None:
        self.line, self.weight, inverse = line, group.weight, reciprocal(line.scale)
        self.pivot = levels.nearest(line.lifted(group.mean) * inverse)
        sums = rr, rl, ll, r, l = [Variable(group.real(0)) for _ in range(5)]  # noqa: E741
        for x, w in group.columns():
            level = levels.nearest(line.lifted(x) * inverse)
            residual = fma(level, -line.scale, line.lifted(x))
            if line.offset is not None:
                level = level - self.pivot
                r.value, l.value = r.value + w * residual, l.value + w * level
            rr.value = fma(w * residual, residual, rr.value)
            rl.value = fma(w * residual, level, rl.value)
            ll.value = fma(w * level, level, ll.value)
        self.rr, self.rl, self.ll, self.r, self.l = (total.value for total in sums)

    @property
    def curvature(self) -> Value:
        """The error that a scale adds for each squared unit that it is off, if the offset follows it."""
        return self.ll if self.line.offset is None else self.ll - self.l * self.l / self.weight

    @property
    def mean_level(self) -> Value:
        return self.pivot + self.l / self.weight

    def error(self, line: Line) -> Value:
        """With the same codes. Rounding again can only lower it."""
        tilt = line.scale - self.line.scale
        error = self.rr + tilt * (tilt * self.ll - 2.0 * self.rl)
        if line.offset is None or self.line.offset is None:
            return error
        rise = tilt * self.pivot - (line.offset - self.line.offset)
        return error + rise * (rise * self.weight + 2.0 * (tilt * self.l - self.r))

    def refit(self, scales: Storable, offsets: Storable | None) -> Line:
        """Least squares. The scale and the offset each make up for the other's rounding."""
        (scale, offset), reach = self.line, _REACH * abs(self.line.scale)

        def tilted(slope: Value, curvature: Value) -> Value:
            return scales.round(scale + clip(slope * reciprocal(curvature), -reach, reach))

        if offset is None or offsets is None:
            return Line(tilted(self.rl, self.ll), None)
        tilt = tilted(self.rl - self.l * self.r / self.weight, self.curvature) - scale
        moved = offsets.round(offset + tilt * self.pivot - (self.r - tilt * self.l) / self.weight)
        total = self.l + self.pivot * self.weight
        slope = self.rl + self.pivot * self.r + (moved - offset) * total
        return Line(tilted(slope, self.ll + self.pivot * (self.l + total)), moved)
