"""Tiles whose rows start inside other tiles. Each line is the end of one line and the start of another.

It writes into an array that exists, which no problem describes, so an adapter calls it directly.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from math import prod
from typing import NamedTuple

import numpy as np

from arrayops.extend import TILE_ROWS
from arrayops_kernels.axes import axes_of
from arrayops_kernels.cpu.axes import axes_table, locate
from arrayops_kernels.cpu.compiler import compiled
from arrayops_kernels.cpu.program import Tables
from arrayops_kernels.cpu.staging import (
    Type,
    Value,
    Word,
    first_lanes,
    load,
    loop,
    read,
    select,
    stack,
    store,
)


class _Plan(NamedTuple):
    axes: Word
    tiles: Word
    size: Word  # The bytes of a row of tiles.
    next: Word  # The bytes to the source's next one.
    lane: Word


def shift(target: np.ndarray, source: np.ndarray, lane: int, unit: int) -> None:
    """Fill the tiles of `target` with the rows of `source` from `lane` on. That has one row of tiles more."""
    tables, (*outer, spans, size) = Tables(), target.shape
    axes = axes_table(tables, axes_of(tuple(outer), target.strides[:-2], source.strides[:-2]))
    plan = tables.add(_Plan(axes, prod(outer), spans * size, source.strides[-3], lane))
    _function(unit)(plan, target.ctypes.data, source.ctypes.data)


@cache
def _function(unit: int) -> Callable[[int, int, int], None]:
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(compiled(_shift, unit))


def _shift(unit: int, address: Value, target: Value, source: Value) -> None:
    plan, line = read(_Plan, address), Type("u", 8 * unit) * TILE_ROWS
    skip, from_first, pair = (
        plan.lane * unit,
        first_lanes(TILE_ROWS - plan.lane, TILE_ROWS),
        stack(2 * line.size),
    )
    for tile in loop(0, plan.tiles):
        to_new, to_old = locate(plan.axes, tile, 2)
        new, old = target + to_new, source + to_old
        for at in loop(line.size, plan.size - line.size, line.size):
            first, second = load(line, old + at, skip), load(line, old + at, plan.next + skip - line.size)
            store(select(from_first, first, second), new, at)
        for end in (0, plan.size - line.size):  # Here those loads would reach outside the buffer.
            store(load(line, old, end), pair)
            store(load(line, old + plan.next, end), pair, line.size)
            store(load(line, pair, skip), new, end)
