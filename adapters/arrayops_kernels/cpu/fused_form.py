"""What the frames of a formula are compiled for, and what they are told at run time."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from arrayops.extend import Formula, itemsize
from arrayops_kernels.cpu.elements import stored
from arrayops_kernels.cpu.grid import Grid
from arrayops_kernels.cpu.program import word
from arrayops_kernels.cpu.staging import (
    Value,
    Word,
    load,
)
from arrayops_kernels.tracing import ELEMENT, UNIFORM, Graph, trace


class Operand(NamedTuple):
    """`step` is the stride between columns in elements, if that is 0 or 1, and otherwise None."""

    dtype: str
    step: int | None
    number: bool = False


@dataclass(frozen=True)
class Form:
    """All that the code depends on. `arrays` are the operands and then the results.

    Lines are `nested` if they run over several axes. `narrow` ones are shorter than a vector: a load of one
    would wait for the store of the last, so it is quicker to compute a term again than to keep it.
    """

    formula: Formula
    accumulator: str
    dtype: str
    arrays: tuple[Operand | None, ...]
    results: int
    across: bool
    nested: bool = False
    narrow: bool = False
    split: bool = False
    streamed: bool = False

    @property
    def graph(self) -> Graph:
        kinds = tuple(x and (UNIFORM if x.number else ELEMENT) for x in self.arrays[: -self.results])
        graph = trace(self.formula, self.dtype, kinds)
        return replace(graph, kept=None) if self.narrow else graph

    def strides(self, plan: "Plan") -> list[Word]:
        """Each array's bytes to the next column."""
        return [
            x.step * itemsize(x.dtype) if x and x.step is not None else word(plan.strides, i)
            for i, x in enumerate(self.arrays)
        ]


class Plan(NamedTuple):
    """Items run over (outer axes, column blocks, line blocks).

    Attributes:
        strides, line_strides, row_strides: Tables with each array's bytes to the next column, line and row.
        rows, block_rows: Along the innermost outer axis, and in a piece whose columns are reduced.
        pitch: The bytes of a slot, which holds a statistic or a partial result for each row of a piece.
        partials: Where the scratch has a slot for each reduction of each item, if rows are split.
    """

    outer: Word
    inner: Word
    strides: Word
    line_strides: Word
    row_strides: Word
    lines: Word
    columns: Word
    block_lines: Word
    block_columns: Word
    rows: Word
    block_rows: Word
    line_blocks: Word
    column_blocks: Word
    pitch: Word
    partials: Word


def numbers_of(form: Form, grid: Grid[Plan]) -> dict[int, Value]:
    """The operands that are one number, by position."""
    return {
        i: load(stored(x.dtype), word(grid.buffers, i)).astype(stored(form.accumulator))
        for i, x in enumerate(form.arrays)
        if x and x.number
    }
