"""The frame for many rows so short that a vector of them stays in registers through every pass."""

from arrayops.extend import itemsize
from arrayops_kernels.cpu.axes import locate
from arrayops_kernels.cpu.elements import Run, stored
from arrayops_kernels.cpu.fused_form import Form, Plan, numbers_of
from arrayops_kernels.cpu.grid import Grid, items
from arrayops_kernels.cpu.isa import target
from arrayops_kernels.cpu.maths import VectorMaths
from arrayops_kernels.cpu.program import word
from arrayops_kernels.cpu.reducers import REDUCERS
from arrayops_kernels.cpu.staging import I64, Value, loop, minimum, select
from arrayops_kernels.tracing import ELEMENT, Node, evaluate


def short_task(form: Form, lines: int, ragged: bool, job: Value, index: Value, workspace: Value) -> None:
    """A lane is a row, and each of its elements lies on one of the `lines`. An item is a block of columns.

    If they are `ragged`, the plan may have fewer lines. The last then stands in for the others.
    """
    grid, count = Grid(job, Plan), len(form.arrays)
    plan, numbers, lanes = grid.plan, numbers_of(form, grid), 4 * target().lanes // itemsize(form.accumulator)
    strides, length = form.strides(plan), plan.lines if ragged else I64(lines)
    offsets = [locate(plan.inner, minimum(length - 1, line), count) for line in range(lines)]
    for item in items(grid, index):
        left, outer = (
            item % plan.column_blocks * plan.block_columns,
            locate(plan.outer, item // plan.column_blocks, count),
        )
        columns = minimum(plan.columns - left, plan.block_columns)
        bases = [word(grid.buffers, i) + outer[i] + left * strides[i] for i in range(count)]
        runs = [
            [
                Run(x.dtype if x else "", bases[i] + line[i], strides[i], columns)
                for i, x in enumerate(form.arrays)
            ]
            for line in offsets
        ]
        for start, stop, whole in ((0, columns & -lanes, True), (columns & -lanes, columns, False)):
            for column in loop(start, stop, lanes):
                _rows(form, runs, length, numbers, column, lanes, whole)


def _rows(
    form: Form,
    runs: list[list[Run]],
    length: Value,
    numbers: dict[int, Value],
    column: Value,
    lanes: int,
    whole: bool,
) -> None:
    maths, real = VectorMaths(form.dtype), stored(form.accumulator)
    statistics: dict[Node, Value] = {}
    memos: list[dict[Node, Value]] = [{} for _ in runs]

    def value(node: Node, line: int) -> Value:
        def known(node: Node) -> Value | None:
            if node.name != "operand":
                return statistics.get(node)
            i: int = node.args[0]
            if i in numbers:
                return (real * lanes)(numbers[i])
            return runs[line][i].load(column, lanes, real, whole=whole)

        found: Value = evaluate(node, maths, known, memos[line])
        return found

    for node in (node for reductions in form.graph.passes for node in reductions):
        reducer, terms = REDUCERS[node.name], [value(node.args[0], line) for line in range(len(runs))]
        terms = [select(length > line, term, reducer.identity) for line, term in enumerate(terms)]
        total = reducer.combine((real * lanes)(reducer.identity), *terms)
        statistics[node] = total / length.astype(real) if node.name == "mean" else total
    for i, node in enumerate(form.graph.results, len(form.arrays) - form.results):
        for line in range(len(runs) if node.varies == ELEMENT else 1):
            runs[line][i].store(column, value(node, line), whole=whole)
