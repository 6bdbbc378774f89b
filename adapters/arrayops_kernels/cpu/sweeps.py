"""Which lines to try for one group.

The error is smooth in the large, where clipping trades against coarse levels, and rough in the small, where
values happen to fall on levels. So trials are spread evenly, and each is refitted to the bottom of its dip.
"""

from typing import NamedTuple

from arrayops_kernels.cpu.fitting import Group, Line, Trial
from arrayops_kernels.cpu.levels import Levels
from arrayops_kernels.cpu.scales import Storable
from arrayops_kernels.cpu.staging import F32, I32, Value, Variable, loop, maximum, select

_GOLDEN = 0.6180339887  # The fractions of its multiples spread evenly, however many are taken.
_DOUBT = 2.0**-16  # Of a trial's error, for float32's noise in its refit's. Like groups then choose alike.


class _Sweep(NamedTuple):
    """Trials around a line. The numbers are fitted to the matrices of SmolLM2.

    Attributes:
        shrink: How far down the scale goes: this many gaps between levels, and this share of itself.
        grow: Likewise upwards.
        shift: How many gaps the middle level moves either way.
        steps: The least reach of both, in values that can be stored.
    """

    trials: int
    shrink: tuple[float, float]
    grow: tuple[float, float]
    shift: float = 0.0
    steps: float = 0.0


_WITH_OFFSET = _Sweep(20, (1.5, 0.0), (1.0, 0.07), shift=0.5)
_EVEN = _Sweep(12, (1.5, 0.02), (0.5, 0.14))
_TABLE = _Sweep(6, (2.2, 0.0), (2.4, 0.0))  # For each sign.
_CLIPPING = _Sweep(2, (0.0, 0.6), (0.0, -0.25))  # For an important column that would round to 0.
_NEAR = _Sweep(3, (0.3, 0.0), (0.3, 0.0), steps=1.4)
_NEAR_WITH_OFFSET = _NEAR._replace(trials=7, shift=0.2)
_SPARE_TRIALS = 1  # Beyond one for each gap. Few levels make few dips.
_FARTHEST = 0.6  # The share of a scale that sweeps stay within, when levels are few.


class Search:
    """The best line so far, among those whose scales and offsets can be stored."""

    def __init__(self, group: Group, levels: Levels, scales: Storable, offsets: Storable | None) -> None:
        self._group, self._levels, self._scales, self._offsets = group, levels, scales, offsets
        self._error = Variable(group.real(float("inf")))
        self._scale, self._offset = Variable(group.real(0)), Variable(group.real(0))

    @property
    def best(self) -> Line:
        return Line(self._scale.value, self._offset.value if self._offsets else None)

    def explore(self) -> None:
        """Sweep around the lines that just cover the group."""
        if self._offsets:
            self._sweep(self._covering(self._offsets), _WITH_OFFSET)
            return
        up, down = self._covering_scale(1), self._covering_scale(-1)
        if self._levels.even and self._levels.high > 0:  # Signs differ only in which side has a level more.
            trials = min(_EVEN.trials, self._levels.gaps + _SPARE_TRIALS)
            for sweep in (_EVEN._replace(trials=trials), _CLIPPING):
                self._sweep(Line(select(up < -down, up, down), None), sweep)
            return
        for side in loop(0, 2):
            self._sweep(Line(select(side == 0, up, down), None), _TABLE)

    def settle(self, line: Line) -> None:
        """Sweep closely around a line. The middle trial is the line itself, rounded."""
        self._sweep(line, _NEAR_WITH_OFFSET if self._offsets else _NEAR)

    def _covering(self, offsets: Storable) -> Line:
        """A narrow group is widened, so that its codes can make up for the rounding of its offset."""
        group, levels = self._group, self._levels
        low = -offsets.allowed(-group.low)
        width = maximum(group.high - low, offsets.step(low))
        scale = width * (1 / (levels.high - levels.low))
        return Line(scale, scale * levels.middle - (low + group.high) * 0.5)

    def _covering_scale(self, sign: int) -> Value:
        group, size = self._group, self._group.real(0)
        for end in (min(self._levels.low, 0), max(self._levels.high, 0)):
            if end:
                size = maximum((group.high if sign * end > 0 else group.low) * (sign / end), size)
        return size * sign

    def _sweep(self, around: Line, sweep: _Sweep) -> None:
        levels, size, scales, offsets = self._levels, abs(around.scale), self._scales, self._offsets
        down, up = (size * min(n / levels.gaps + share, _FARTHEST) for n, share in (sweep.shrink, sweep.grow))
        if sweep.steps:
            down, up = (maximum(reach, sweep.steps * scales.step(size)) for reach in (down, up))
        sign = select(around.scale < 0.0, size.type(-1), 1.0)
        for i in loop(0, sweep.trials):
            turn = i.astype(F32)
            scale = scales.round(sign * (size - down + (down + up) * ((turn + 0.5) * (1 / sweep.trials))))
            offset = None
            if offsets and around.offset is not None:
                gap = size * ((levels.high - levels.low) / levels.gaps)
                reach = maximum(gap * sweep.shift, sweep.steps * offsets.step(around.offset))
                phase = (turn - sweep.trials // 2) * _GOLDEN + (sweep.trials + 0.5)
                shift = reach * (2.0 * (phase - phase.astype(I32).astype(F32)) - 1.0)
                offset = offsets.round(around.offset + (scale - around.scale) * levels.middle + shift)
            self._attempt(Line(scale, offset))

    def _attempt(self, line: Line) -> None:
        """Try a line that can be stored, and its refit."""
        trial = Trial(self._group, self._levels, line)
        refit = trial.refit(self._scales, self._offsets)
        self._offer(line, trial.rr)
        self._offer(refit, trial.error(refit) + _DOUBT * trial.rr)

    def _offer(self, line: Line, error: Value) -> None:
        better = error < self._error.value
        for kept, new in ((self._error, error), (self._scale, line.scale), (self._offset, line.offset)):
            if new is not None:
                kept.value = select(better, new, kept.value)
