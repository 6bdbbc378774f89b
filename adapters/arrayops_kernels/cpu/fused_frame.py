"""The frame of every element-wise, reduction and row op: its passes, loops, tails and conversions.

Vector lanes run along one axis, whose elements are the columns; the other reduced axes make the lines.
If the columns are reduced too, a few rows go through each pass together. If not, each column is a row, and
lines are combined lane by lane. An element-wise op is the second case with no statistics.

A piece is a block of lines by a block of columns. Where rows are too few for the threads, each is split
into several pieces: a pass is then a parallel stage, and the pieces exchange partial results.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from arrayops.extend import itemsize
from arrayops_kernels.cpu.axes import locate
from arrayops_kernels.cpu.elements import Run, stored
from arrayops_kernels.cpu.fused_form import Form, Plan, numbers_of
from arrayops_kernels.cpu.grid import Grid, items
from arrayops_kernels.cpu.isa import target
from arrayops_kernels.cpu.maths import VectorMaths
from arrayops_kernels.cpu.program import word
from arrayops_kernels.cpu.reducers import REDUCERS
from arrayops_kernels.cpu.staging import (
    CACHE_LINE,
    F64,
    I64,
    Value,
    Variable,
    branches,
    ceil_div,
    first_lanes,
    fold,
    halves,
    load,
    loop,
    minimum,
    prefetch,
    select,
    store,
    when,
)
from arrayops_kernels.tracing import ELEMENT, ROW, UNIFORM, Node, evaluate, walk

_UNROLL = 4  # Vectors in flight, which hide the latency of a long formula.
_LONG_CHAIN = 20  # The cost from which a formula needs twice as many, if there are registers for them.
_SHORT_SUM = 16  # Terms that are added one by one in the narrow type, before they join a float64.
_LINES = 8  # Lines that are combined in registers before they meet a total in memory.


def task(form: Form, job: Value, index: Value, workspace: Value) -> None:
    grid = Grid(job, Plan)
    numbers = numbers_of(form, grid)
    for item in items(grid, index):
        (_Across if form.across else _Down)(form, grid, item, numbers, workspace).run()


class _Spot(NamedTuple):
    """`lanes` columns from `column` on. Unless `whole`, some may be past the piece's edge."""

    column: Value
    lanes: int
    whole: bool = False


class _Piece(ABC):
    def __init__(
        self, form: Form, grid: Grid[Plan], item: Value, numbers: dict[int, Value], workspace: Value
    ) -> None:
        self.form, self.graph, self.grid, self.plan, self.item = form, form.graph, grid, grid.plan, item
        self.numbers, self.workspace, self.maths = numbers, workspace, VectorMaths(form.dtype)
        self.real, self.lanes = stored(form.accumulator), 4 * target().lanes // itemsize(form.accumulator)
        self.first_result, plan = len(form.arrays) - form.results, grid.plan
        line_blocks = plan.line_blocks if form.split else 1
        column_blocks = plan.column_blocks if form.split or not form.across else 1
        self.siblings = I64(line_blocks * column_blocks if form.across else line_blocks)
        self.top, left = (
            item % line_blocks * plan.block_lines,
            item // line_blocks % column_blocks * plan.block_columns,
        )
        self.bottom = minimum(self.top + plan.block_lines, plan.lines)
        self.columns = minimum(plan.columns - left, plan.block_columns)
        self.outer = item // (line_blocks * column_blocks)
        offsets = locate(plan.outer, self.outer, len(form.arrays))
        self.strides = form.strides(plan)
        self.bases = [
            word(grid.buffers, i) + offset + left * self.strides[i] for i, offset in enumerate(offsets)
        ]
        self.line_strides = [word(plan.line_strides, i) for i in range(len(form.arrays))]
        self.ready: set[Node] = set()

    @abstractmethod
    def reduce(self, reductions: Sequence[Node]) -> None:
        """Leave each one's result for this piece in its `partial` slot."""

    @abstractmethod
    def statistic_spots(self) -> Iterator[_Spot]:
        """A loop over a slot's entries."""

    @abstractmethod
    def statistic(self, node: Node, spot: _Spot) -> Value:
        """A statistic that is ready, for these columns."""

    @abstractmethod
    def statistics_of(self, i: int) -> Run:
        """Where a result with a value for each row goes."""

    @abstractmethod
    def each_row(self) -> Iterator[None]:
        """A loop over the rows that are not columns, within which `runs` and `statistic` are the row's."""

    def entries(self, node: Node, spot: _Spot) -> Value:
        return load(self.real * spot.lanes, self.slot(node), spot.column * self.real.size)

    def run(self) -> None:
        """Of a row's pieces, only the first has anything to do at the end of a plain reduction."""
        plain = self.form.split and all(node.varies == ROW for node in self.graph.results)
        needed = (self.grid.stage < len(self.graph.passes)) | (self.item % self.siblings == 0)
        with when(needed) if plain else nullcontext():
            self._run_passes()

    def _run_passes(self) -> None:
        split, passes = self.form.split, self.graph.passes
        for stage, reductions in enumerate(passes):
            with when(self.grid.stage >= stage) if split else nullcontext():
                self._derive([node.args[0] for node in reductions])
            with when(self.grid.stage == stage) if split else nullcontext():
                self.reduce(reductions)
            with when(self.grid.stage > stage) if split else nullcontext():
                self._settle(reductions)
        with when(self.grid.stage == len(passes)) if split else nullcontext():
            for i, node in enumerate(self.graph.results, self.first_result):
                if node is not self.graph.kept:
                    self._derive([node])
                    self._write_elements(i, node) if node.varies == ELEMENT else self._write_statistic(
                        i, node
                    )

    def slot(self, node: Node) -> Value:
        return I64(self.workspace + self.graph.statistics.index(node) * self.plan.pitch)

    def partial(self, node: Node, item: Value | None = None) -> Value:
        reductions = [node for reductions in self.graph.passes for node in reductions]
        if not self.form.split:
            return I64(
                self.workspace + (len(self.graph.statistics) + reductions.index(node)) * self.plan.pitch
            )
        place = (self.item if item is None else item) * len(reductions) + reductions.index(node)
        return I64(self.grid.scratch + self.plan.partials + place * self.plan.pitch)

    def runs(self, line: Value) -> list[Run]:
        """Each array's elements on one line."""
        if self.form.nested:
            offsets = locate(self.plan.inner, line, len(self.bases))
        else:
            offsets = [line * stride for stride in self.line_strides]
        parts = zip(self.form.arrays, self.bases, offsets, self.strides, strict=True)
        return [
            Run(x.dtype if x else "", base + offset, stride, self.columns)
            for x, base, offset, stride in parts
        ]

    def spots(self, unroll: int) -> Iterator[_Spot]:
        """Two loops that cover the columns."""
        wide = unroll * self.lanes
        for column in loop(0, self.columns & -wide, wide):
            yield _Spot(column, wide, whole=True)
        for column in loop(self.columns & -wide, self.columns, self.lanes):
            yield _Spot(column, self.lanes)

    def values(
        self, nodes: Sequence[Node], runs: list[Run], spot: _Spot, *, last: bool = False
    ) -> list[Value]:
        """Element-wise nodes at a spot. The graph's kept term is stored, or read back in the `last` pass."""
        memory, kept = runs[self.first_result], self.graph.kept

        def known(node: Node) -> Value | None:
            if node.varies == ROW:
                return self.statistic(node, spot)
            if node.name == "operand" and node.varies == UNIFORM:
                return self.numbers[node.args[0]]
            if node.name == "operand" or (last and node is kept):
                run = memory if node is kept else runs[node.args[0]]
                return run.load(spot.column, spot.lanes, self.real, whole=spot.whole)
            return None

        memo: dict[Node, Value] = {}
        values = [evaluate(node, self.maths, known, memo) for node in nodes]
        if not last and kept is not None and kept in memo:
            memory.store(spot.column, memo[kept], whole=spot.whole)
        return values

    def _derive(self, roots: Sequence[Node]) -> None:
        """Compute the statistics that these nodes use directly, once for the piece."""
        for node in walk(roots, lambda node: node.varies == ELEMENT):
            if node.varies == ROW and node not in self.ready:
                for spot in self.statistic_spots():
                    value = evaluate(node, self.maths, partial(self._known_statistic, spot), {})
                    store(value, self.slot(node), spot.column * self.real.size)
                self.ready.add(node)

    def _known_statistic(self, spot: _Spot, node: Node) -> Value | None:
        if node.name == "operand":
            return (self.real * spot.lanes)(self.numbers[node.args[0]])
        return self.entries(node, spot) if node in self.ready else None

    def _settle(self, reductions: Sequence[Node]) -> None:
        """Turn the row's partial results into statistics."""
        first = self.item - self.item % self.siblings
        count = self.plan.lines * self.plan.columns if self.form.across else self.plan.lines
        for node in reductions:
            reducer = REDUCERS[node.name]
            type = reducer.total_type(self.real)
            for spot in self.statistic_spots():
                total = Variable(load(type * spot.lanes, self.partial(node, first), spot.column * type.size))
                for item in loop(first + 1, first + self.siblings) if self.form.split else ():
                    other = load(type * spot.lanes, self.partial(node, item), spot.column * type.size)
                    total.value = reducer.combine(total.value, other)
                value = total.value / count.astype(F64) if node.name == "mean" else total.value
                store(value.astype(self.real), self.slot(node), spot.column * self.real.size)
            self.ready.add(node)

    def _write_elements(self, i: int, node: Node) -> None:
        long = self.graph.cost > _LONG_CHAIN and target().registers > 16 and not self.graph.passes
        for line in (line for _ in self.each_row() for line in loop(self.top, self.bottom)):
            runs = self.runs(line)
            for streamed in branches(runs[i].address % CACHE_LINE == 0) if self.form.streamed else (False,):
                for spot in self.spots(2 * _UNROLL if long else _UNROLL):
                    (values,) = self.values([node], runs, spot, last=True)
                    if streamed and spot.whole:
                        runs[i].stream(spot.column, values)
                    else:
                        runs[i].store(spot.column, values, whole=spot.whole)
        if self.form.streamed:
            target().drain()

    def _write_statistic(self, i: int, node: Node) -> None:
        with when(self.item % self.siblings == 0):
            for spot in self.statistic_spots():
                self.statistics_of(i).store(spot.column, self.entries(node, spot))


class _Across(_Piece):
    """The columns are reduced. Several rows hide each other's latency, and share a vector of statistics."""

    row: Value

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        plan, first = self.plan, self.outer % ceil_div(self.plan.rows, self.plan.block_rows)
        self.rows = minimum(plan.rows - first * plan.block_rows, plan.block_rows)
        self.row_strides = [word(plan.row_strides, i) for i in range(len(self.bases))]

    def statistic_spots(self) -> Iterator[_Spot]:
        yield _Spot(I64(0), self.lanes)

    def statistic(self, node: Node, spot: _Spot) -> Value:
        return (self.real * spot.lanes)(load(self.real, self.slot(node), self.row * self.real.size))

    def statistics_of(self, i: int) -> Run:
        return replace(self.runs(I64(0))[i], stride=self.row_strides[i], count=self.rows)

    def each_row(self) -> Iterator[None]:
        bases = self.bases
        for row in loop(0, self.rows):
            self.row = row
            self.bases = [base + row * stride for base, stride in zip(bases, self.row_strides, strict=True)]
            yield
        self.bases = bases

    def reduce(self, reductions: Sequence[Node]) -> None:
        for _ in self.each_row():
            self._reduce_row(reductions)

    def _reduce_row(self, reductions: Sequence[Node]) -> None:
        reducers, terms = [REDUCERS[node.name] for node in reductions], [node.args[0] for node in reductions]
        totals = [Variable((r.total_type(self.real) * self.lanes)(r.identity)) for r in reducers]
        wide = _UNROLL * self.lanes
        for line in loop(self.top, self.bottom):
            runs = self.runs(line)
            for left in loop(0, self.columns, _SHORT_SUM * wide):
                right = minimum(left + _SHORT_SUM * wide, self.columns)
                sums = [Variable((self.real * (wide // 2))(r.identity)) for r in reducers]
                for column in loop(left, right & -wide, wide):
                    spot = _Spot(column, wide, whole=True)
                    if len(self.graph.passes) > 1 and reductions is self.graph.passes[-1]:
                        self._fetch_next_row(runs, spot)
                    values = self.values(terms, runs, spot)
                    for reducer, so_far, value in zip(reducers, sums, values, strict=True):
                        so_far.value = reducer.combine(so_far.value, *halves(value))
                sums = [
                    Variable(fold(r.combine, s.value, self.lanes))
                    for r, s in zip(reducers, sums, strict=True)
                ]
                for column in loop(right & -wide, right, self.lanes):
                    inside = first_lanes(right - column, self.lanes)
                    values = self.values(terms, runs, _Spot(column, self.lanes))
                    for reducer, so_far, value in zip(reducers, sums, values, strict=True):
                        so_far.value = reducer.combine(so_far.value, select(inside, value, reducer.identity))
                for reducer, total, so_far in zip(reducers, totals, sums, strict=True):
                    total.value = reducer.combine(total.value, so_far.value)
        for node, reducer, total in zip(reductions, reducers, totals, strict=True):
            found = fold(reducer.combine, total.value)
            store(found, self.partial(node), self.row * found.type.size)

    def _fetch_next_row(self, runs: list[Run], spot: _Spot) -> None:
        """Later passes read from the cache, and would leave memory idle."""
        for i, (x, run) in enumerate(zip(self.form.arrays, runs, strict=True)):
            for line in range(0, spot.lanes * run.stride, CACHE_LINE) if x and x.step == 1 else ():
                address = run.address + self.rows * self.row_strides[i] + spot.column * run.stride
                prefetch(address, line, locality=2, writing=i >= self.first_result)


class _Down(_Piece):
    """Each column is a row of its own, or there is nothing to reduce."""

    def statistic_spots(self) -> Iterator[_Spot]:
        for column in loop(0, self.columns, self.lanes):
            yield _Spot(column, self.lanes)

    def statistic(self, node: Node, spot: _Spot) -> Value:
        return self.entries(node, spot)

    def statistics_of(self, i: int) -> Run:
        return self.runs(I64(0))[i]

    def each_row(self) -> Iterator[None]:
        yield

    def reduce(self, reductions: Sequence[Node]) -> None:
        reducers, terms = [REDUCERS[node.name] for node in reductions], [node.args[0] for node in reductions]
        slots, types = (
            [self.partial(node) for node in reductions],
            [r.total_type(self.real) for r in reducers],
        )
        for spot in self.statistic_spots():
            for reducer, slot, type in zip(reducers, slots, types, strict=True):
                store((type * spot.lanes)(reducer.identity), slot, spot.column * type.size)
        tall = _LINES if self.graph.cost < _LINES else _LINES // 2
        grouped = self.bottom - (self.bottom - self.top) % tall
        for start, stop, count in ((self.top, grouped, tall), (grouped, self.bottom, 1)):
            for line in loop(start, stop, count):
                lines = [self.runs(line + i) for i in range(count)]
                for spot in self.spots(1):
                    by_term = zip(*(self.values(terms, runs, spot) for runs in lines), strict=True)
                    for reducer, slot, type, values in zip(reducers, slots, types, by_term, strict=True):
                        # Given the chance, LLVM chooses among float16 bits and widens each winner again.
                        place, held = spot.column * type.size, map(target().hold, values)
                        store(reducer.combine(load(type * spot.lanes, slot, place), *held), slot, place)
