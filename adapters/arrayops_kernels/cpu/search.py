"""The search for the fields of a span. Each lane has a row of its own, so no sum crosses lanes.

With two levels of scales, each group is first fitted as if its scale and offset could be anything. The
block's factors are those whose multiples come closest to these. Each group then tries the multiples nearby.
"""

from collections.abc import Iterator
from math import inf

from arrayops.extend import Scheme
from arrayops_kernels.cpu.fitting import Group, Line, Trial
from arrayops_kernels.cpu.isa import target
from arrayops_kernels.cpu.levels import Levels, clip
from arrayops_kernels.cpu.scales import Floats, Multiples, Undecided, reciprocal
from arrayops_kernels.cpu.staging import (
    F32,
    U32,
    Value,
    Variable,
    Word,
    ceil_div,
    fma,
    load,
    loop,
    maximum,
    minimum,
    select,
    stack,
    store,
)
from arrayops_kernels.cpu.sweeps import Search

# With no importances, a value weighs `1 + emphasis * value ** 2 / mean square`. On SmolLM2 this lowers the KL
# divergence for 1 to 4% more squared error. With fewer bits, or with importances, it raises both.
_EMPHASIS, _TABLE_EMPHASIS, _EMPHASIZED_BITS = 0.3, 0.75, 4
_LEAST_IN_GROUP = 2.0**-22  # Of the heaviest column's importance: about what float32 sums still register.
_LEAST = 2.0**-40  # Importance, where the largest is 1. Products of two stay normal.
_UNFOLLOWED = 2.0**-10  # The share of a scale's error that its offset is not trusted to make up for.
_FACTORS = 16  # Tried for a block. Half as many cost up to 0.6% more error.
_FACTOR_RANGE = 0.97, 1.12  # Times the factor that makes the largest scale the largest multiple.


def span_of(scheme: Scheme) -> int:
    """The columns that are searched together."""
    return int(scheme.block or scheme.group)


def places(scheme: Scheme) -> tuple[dict[str, int], int]:
    """The first vector of each field in a span's results, and the count of vectors."""
    firsts, count = {}, 0
    for name, field in scheme.fields.items():
        firsts[name], count = count, count + span_of(scheme) // field.columns
    return firsts, count


def search_span(scheme: Scheme, address: Value, columns: Value, weighted: Value, results: Value) -> None:
    """Write the stored integers of all groups that have some of the `columns`, as vectors of words.

    `address` has a vector of values and one of importances for each column, and they are overwritten.
    """
    span = _Span(scheme, address, columns, weighted, results)
    if scheme.block:
        _two_levels(span)
    else:
        _one_level(span)


class _Vectors:
    """A vector for each group of a span."""

    def __init__(self, span: "_Span") -> None:
        self._type = span.real
        self._address = stack(span_of(span.scheme) // span.scheme.group * span.real.size)

    def __getitem__(self, i: Value) -> Value:
        return load(self._type, self._address, i * self._type.size)

    def __setitem__(self, i: Value, x: Value) -> None:
        store(x, self._address, i * self._type.size)


class _Span:
    """Values are divided by a power of two near their peak, so that no sum of squares leaves float32."""

    def __init__(
        self, scheme: Scheme, address: Value, columns: Value, weighted: Value, results: Value
    ) -> None:
        self.scheme, self.levels, self.real = scheme, Levels(scheme), F32 * target().lanes
        self.count, self._address, self._results = ceil_div(columns, scheme.group), address, results
        peak = Variable(self.real(0))
        for at in self._columns(0, columns):
            peak.value = maximum(abs(load(self.real, at)), peak.value)
        size = clip(peak.value, 2.0**-126 * max(scheme.unit, 1), 2.0**126 * min(scheme.unit, 1))
        self._unit = (size.view(U32) & 0x7F800000).view(F32)
        usual = (_TABLE_EMPHASIS if scheme.table else _EMPHASIS) * (scheme.bits >= _EMPHASIZED_BITS)
        emphasis = select(weighted != 0, F32(0), usual)
        for first in loop(0, columns, scheme.group):
            self._prepare(first, minimum(first + scheme.group, columns), emphasis)

    def groups(self) -> Iterator[tuple[Value, Group]]:
        size = self.scheme.group
        for i in loop(0, self.count):
            yield i, Group(self._address + i * (size * 2 * self.real.size), size)

    def floats(self, field: str) -> Floats:
        unit = self._unit / self.scheme.unit if field.endswith("scales") else self._unit
        return Floats(self.scheme.fields[field].dtype, unit)

    def put(self, field: str, i: Word, stored: Value) -> None:
        store(stored, self._results, (places(self.scheme)[0][field] + i) * self.real.size)

    def finish(
        self,
        i: Value,
        group: Group,
        line: Line,
        scales: Floats | Multiples,
        offsets: Floats | Multiples | None,
    ) -> None:
        self.put("scales", i, scales.stored(line.scale))
        if offsets and line.offset is not None:
            self.put("offsets", i, offsets.stored(line.offset))
        inverse, column = reciprocal(line.scale), Variable(i * self.scheme.group)
        for x, _ in group.columns():
            self.put("codes", column.value, self.levels.code(line.lifted(x) * inverse))
            column.value = column.value + 1

    def _columns(self, first: Word, stop: Word) -> Iterator[Value]:
        pair = 2 * self.real.size
        return loop(self._address + first * pair, self._address + stop * pair, pair)

    def _prepare(self, first: Value, stop: Value, emphasis: Value) -> None:
        """Scale a group's values and weigh them. Its padding repeats the last value, and weighs nothing."""
        real, inverse = self.real, 1.0 / self._unit
        heaviest, energy = Variable(real(0)), Variable(real(0))
        for at in self._columns(first, stop):
            x = load(real, at) * inverse
            store(x, at)
            heaviest.value = maximum(load(real, at, real.size), heaviest.value)
            energy.value = fma(x, x, energy.value)
        least = maximum(heaviest.value * _LEAST_IN_GROUP, _LEAST)
        emphasis = reciprocal(energy.value) * ((stop - first).astype(F32) * emphasis)
        for at in self._columns(first, stop):
            x, importance = load(real, at), maximum(load(real, at, real.size), least)
            store(importance * fma(x * x, emphasis, 1.0), at, real.size)
        for at in self._columns(stop, first + self.scheme.group):
            store(load(real, at, -2 * real.size), at)
            store(real(0), at, real.size)


def _one_level(span: _Span) -> None:
    scales, offsets = span.floats("scales"), span.floats("offsets") if span.scheme.offset else None
    for i, group in span.groups():
        search = Search(group, span.levels, scales, offsets)
        search.explore()
        search.settle(search.best)
        span.finish(i, group, search.best, scales, offsets)


def _two_levels(span: _Span) -> None:
    free_scales = Undecided(span.real(-inf), span.real(inf), span.real(0))
    free_offsets = _free_offsets(span) if span.scheme.offset else None
    scale, curvature, offset, weight, mean_level = (_Vectors(span) for _ in range(5))
    for i, group in span.groups():
        search = Search(group, span.levels, free_scales, free_offsets)
        search.explore()
        trial = Trial(group, span.levels, search.best)
        scale[i], curvature[i] = trial.line.scale, trial.curvature
        if trial.line.offset is not None:
            offset[i], weight[i], mean_level[i] = trial.line.offset, group.weight, trial.mean_level
            stuck = select(trial.line.offset == 0.0, span.real(1), _UNFOLLOWED)  # It cannot cross 0.
            curvature[i] = fma(stuck * group.weight, mean_level[i] * mean_level[i], curvature[i])
    scales, offsets = _multiples(span, "scales", scale, curvature), None
    if free_offsets:
        for i in loop(0, span.count):  # An offset makes up for the rounding of its scale.
            rounded = scales.round(scale[i])
            offset[i], scale[i] = (
                free_offsets.round(offset[i] + (rounded - scale[i]) * mean_level[i]),
                rounded,
            )
        offsets = _multiples(span, "offsets", offset, weight)
    for i, group in span.groups():
        search = Search(group, span.levels, scales, offsets)
        search.settle(Line(scale[i], offset[i] if offsets else None))
        span.finish(i, group, search.best, scales, offsets)


def _free_offsets(span: _Span) -> Undecided:
    """A block's offsets share their factor's sign. It is negative only if all values are positive."""
    lowest, highest = Variable(span.real(inf)), Variable(span.real(0))
    for _, group in span.groups():
        lowest.value, highest.value = minimum(group.low, lowest.value), maximum(group.low, highest.value)
    positive, zero = lowest.value > 0.0, span.real(0)
    step = select(positive, highest.value, -lowest.value) / float(span.scheme.fields["offsets"].values.max())
    return Undecided(select(positive, -inf, zero), select(positive, zero, inf), step)


def _multiples(span: _Span, field: str, wanted: _Vectors, costs: _Vectors) -> Multiples:
    """Choose and write the block's factor, to make `sum(costs * (multiple - wanted) ** 2)` small."""
    low, high = (int(span.scheme.fields[field].values[i]) for i in (0, -1))
    floats, (start, stop), peak = span.floats(f"block_{field}"), _FACTOR_RANGE, Variable(span.real(0))
    for i in loop(0, span.count):
        peak.value = select(abs(wanted[i]) > abs(peak.value), wanted[i], peak.value)
    best, least = Variable(span.real(0)), Variable(span.real(inf))
    for turn in loop(0, _FACTORS):
        guess = peak.value * ((start + turn.astype(F32) * ((stop - start) / _FACTORS)) / (low or high))
        outwards = select(guess < 0.0, -floats.step(guess), floats.step(guess)) * 0.51  # So that it is not 0.
        rough = Multiples(floats.round(guess + outwards), low, high)
        cross, square, error = (Variable(span.real(0)) for _ in range(3))
        for i in loop(0, span.count):
            n = rough.integer(wanted[i])
            cross.value, square.value = (
                fma(n * costs[i], wanted[i], cross.value),
                fma(n * costs[i], n, square.value),
            )
        fitted = floats.round(cross.value * reciprocal(square.value))
        multiples = Multiples(select(fitted != 0.0, fitted, rough.factor), low, high)
        for i in loop(0, span.count):
            miss = multiples.round(wanted[i]) - wanted[i]
            error.value = fma(miss * miss, costs[i], error.value)
        best.value = select(error.value < least.value, multiples.factor, best.value)
        least.value = minimum(error.value, least.value)
    span.put(f"block_{field}", 0, floats.stored(best.value))
    return Multiples(best.value, low, high)
