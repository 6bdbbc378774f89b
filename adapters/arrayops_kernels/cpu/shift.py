"""Tiles whose rows come from other places in other tiles.

It writes into an array that exists, which no problem describes, so an adapter calls it directly.
"""

import ctypes
from math import prod
from typing import NamedTuple

import numpy as np

from arrayops.extend import TILE_ROWS
from arrayops_kernels.axes import axes_of
from arrayops_kernels.cpu.axes import axes_table, locate
from arrayops_kernels.cpu.compiler import compiled
from arrayops_kernels.cpu.grid import Grid, grid_program, items, threads_for
from arrayops_kernels.cpu.program import Tables, word
from arrayops_kernels.cpu.staging import (
    Type,
    Value,
    Word,
    first_lanes,
    load,
    loop,
    select,
    stack,
    store,
    vector,
)

_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 3)


class _Plan(NamedTuple):
    axes: Word
    size: Word  # The bytes of a row of tiles.
    next: Word  # The bytes to the source's next one.
    places: Word  # A table: where the source has the first unit of each row of the first tile.


def shift(target: np.ndarray, source: np.ndarray, rows: range, unit: int) -> None:
    """Fill the tiles of `target` with these rows of `source`. With a step of 1 they start inside a tile."""
    tables, (*outer, spans, size), down = Tables(), target.shape, source.strides[-3]
    axes = axes_of(tuple(outer), target.strides[:-2], (*source.strides[:-3], rows.step * down))
    places = tables.add([row // TILE_ROWS * down + row % TILE_ROWS * unit for row in rows[:TILE_ROWS]])
    plan, task = (
        _Plan(axes_table(tables, axes), spans * size, down, places),
        compiled(_task, unit, rows.step == 1),
    )
    program = grid_program(tables, task, plan, prod(outer), *threads_for(target.size))
    _ENTRY(program.entry)(program.plan, tables.add([target.ctypes.data, source.ctypes.data]), 0)


def _task(unit: int, adjacent: bool, job: Value, task: Value, workspace: Value) -> None:
    """An item is a row of tiles."""
    grid = Grid(job, _Plan)
    for tile in items(grid, task):
        new, old = (word(grid.buffers, i) + to for i, to in enumerate(locate(grid.plan.axes, tile, 2)))
        (_shifted if adjacent else _gathered)(Type("u", 8 * unit), grid.plan, new, old)


def _gathered(unit: Type, plan: _Plan, new: Value, old: Value) -> None:
    starts = [old + word(plan.places, lane) for lane in range(TILE_ROWS)]
    for at in loop(0, plan.size, TILE_ROWS * unit.size):
        store(vector([load(unit, start, at) for start in starts]), new, at)


def _shifted(unit: Type, plan: _Plan, new: Value, old: Value) -> None:
    """Each line is the end of one line and the start of another."""
    line, skip = unit * TILE_ROWS, word(plan.places, 0)
    from_first, pair = first_lanes(TILE_ROWS - skip // unit.size, TILE_ROWS), stack(2 * line.size)
    for at in loop(line.size, plan.size - line.size, line.size):
        first, second = load(line, old + at, skip), load(line, old + at, plan.next + skip - line.size)
        store(select(from_first, first, second), new, at)
    for end in (0, plan.size - line.size):  # Here those loads would reach outside the buffer.
        store(load(line, old, end), pair)
        store(load(line, old + plan.next, end), pair, line.size)
        store(load(line, pair, skip), new, end)
