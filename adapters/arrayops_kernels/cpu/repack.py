"""Move bits from one layout to another. The moves are derived from the two layouts' descriptions.

Each lane handles one row. A word of the target is put together from words of the source, with one shift and
one mask for all the bits that move by the same distance.
"""

from collections import defaultdict
from functools import cache, partial, reduce
from math import prod
from operator import or_
from typing import NamedTuple

from arrayops.extend import TILE_ROWS, Kernel, Layout, Leaf, Repack
from arrayops_kernels.axes import axes_of
from arrayops_kernels.cpu.axes import axes_table, locate
from arrayops_kernels.cpu.compiler import compiled
from arrayops_kernels.cpu.grid import Grid, grid_program, items, threads_for
from arrayops_kernels.cpu.isa import target
from arrayops_kernels.cpu.program import Program, Tables, word
from arrayops_kernels.cpu.staging import (
    BOOL,
    U32,
    Type,
    Value,
    Word,
    ceil_div,
    load,
    loop,
    minimum,
    store,
    vector,
    when,
)


class _Side(NamedTuple):
    """A layout, by value."""

    rows: int
    leaves: tuple[Leaf, ...]


class _Window(NamedTuple):
    """Bytes of a row's record that are read or written as one number."""

    leaf: int
    first: int
    size: int


class _Plan(NamedTuple):
    axes: Word
    n: Word
    tiles: Word
    spans: Word
    strides: Word  # A table with, for each buffer, the bytes to the next tile of rows and to the next span.


def _windows(side: _Side) -> list[_Window]:
    windows = []
    for i, leaf in enumerate(side.leaves):
        first = 0
        while first < leaf.record.size:
            size = next(size for size in (4, 2, 1) if size <= min(leaf.unit, leaf.record.size - first))
            windows.append(_Window(i, first, size))
            first += size
    return windows


def _bits(side: _Side) -> dict[tuple[str, int, int], tuple[_Window, int, int]]:
    """For each bit of each element: its window, its place there, and whether it is inverted."""
    windows = {(w.leaf, w.first + byte): w for w in _windows(side) for byte in range(w.size)}
    bits = {}
    for i, leaf in enumerate(side.leaves):
        for piece in leaf.record.pieces:
            window = windows[i, piece.byte]
            for bit in range(piece.width):
                place = 8 * (piece.byte - window.first) + piece.shift + bit
                bits[piece.field, piece.element, piece.low + bit] = window, place, piece.flip >> bit & 1
    return bits


class _Rows:
    """One span of a vector's worth of rows. Where there is no padding, the last row stands in for it."""

    def __init__(self, side: _Side, bases: list[Value], strides: list[Value], top: Value, n: Value) -> None:
        self._side, self._bases = side, bases
        if side.rows == 1:
            rows = [minimum(top + lane, n - 1) for lane in range(target().lanes)]
            self._offsets = [[row * stride for row in rows] for stride in strides]
        else:
            pairs = zip(strides, side.leaves, strict=True)
            self._offsets = [
                [top // TILE_ROWS * stride + top % TILE_ROWS * leaf.unit] for stride, leaf in pairs
            ]

    def load(self, window: _Window, span: Word) -> Value:
        type, addresses = Type("u", 8 * window.size), self._addresses(window, span)
        if self._side.rows == 1:
            return vector([load(type, *address).astype(U32) for address in addresses])
        return load(type * target().lanes, *addresses[0]).astype(U32)

    def store(self, window: _Window, span: Word, words: Value) -> None:
        words, addresses = words.astype(Type("u", 8 * window.size)), self._addresses(window, span)
        if self._side.rows > 1:
            store(words, *addresses[0])
            return
        # The last row is written after its repeats.
        for lane, address in reversed(list(enumerate(addresses))):
            store(words[lane], *address)

    def _addresses(self, window: _Window, span: Word) -> list[tuple[Value, int]]:
        base = self._bases[window.leaf] + span[window.leaf]
        return [(base + offset, window.first * self._side.rows) for offset in self._offsets[window.leaf]]


def _task(source: _Side, target_: _Side, job: Value, task: Value, workspace: Value) -> None:
    """An item is a tile's rows."""
    grid, sources = Grid(job, _Plan), _bits(source)
    plan, split = grid.plan, len(source.leaves)
    count = split + len(target_.leaves)
    masks: dict[_Window, dict[tuple[_Window, int], int]] = {w: defaultdict(int) for w in _windows(target_)}
    flips = dict.fromkeys(masks, 0)
    for bit, (window, place, flip) in _bits(target_).items():
        if bit in sources:
            origin, old_place, old_flip = sources[bit]
            masks[window][origin, place - old_place] |= 1 << place
            flips[window] |= (flip ^ old_flip) << place
    to_tile, to_span = ([word(plan.strides, 2 * i + j) for i in range(count)] for j in range(2))
    for item in items(grid, task):
        bases = [word(grid.buffers, i) + offset for i, offset in enumerate(locate(plan.axes, item, count))]
        first = item % plan.tiles * TILE_ROWS
        for top in loop(first, first + TILE_ROWS, target().lanes):
            old = _Rows(source, bases[:split], to_tile[:split], top, plan.n)
            new = _Rows(target_, bases[split:], to_tile[split:], top, plan.n)
            with when((top < plan.n) | BOOL(target_.rows > 1)):
                for span in loop(0, plan.spans):
                    offsets = [span * stride for stride in to_span]
                    fetch = cache(partial(old.load, span=offsets[:split]))
                    for window, moves in masks.items():
                        parts = [_shift(fetch(origin), up) & mask for (origin, up), mask in moves.items()]
                        new.store(
                            window,
                            offsets[split:],
                            reduce(or_, parts, (U32 * target().lanes)(0)) ^ flips[window],
                        )


def _shift(words: Value, up: int) -> Value:
    return words << up if up >= 0 else words >> -up


def _side(layout: Layout) -> _Side:
    return _Side(layout.rows, layout.leaves)


def _build(problem: Repack) -> Program:
    views, tables, tiles = (*problem.inputs, *problem.outputs), Tables(), ceil_div(problem.n, TILE_ROWS)
    *batch, _, spans, _ = views[0].shape
    axes = axes_table(tables, axes_of((*batch, tiles), *((*view.strides[:-3], 0) for view in views)))
    plan = _Plan(axes, problem.n, tiles, spans, tables.add([view.strides[-3:-1] for view in views]))
    task = compiled(_task, _side(problem.source), _side(problem.target))
    return grid_program(tables, task, plan, prod(batch) * tiles, *threads_for(4 * prod(views[0].shape)))


def _refusal(problem: Repack) -> str | None:
    if not {problem.source.rows, problem.target.rows} <= {1, TILE_ROWS}:
        return f"it moves tiles of 1 or {TILE_ROWS} rows"
    scattered = any(view.shape[-1] > 1 and view.strides[-1] != 1 for view in problem.inputs)
    return "it needs contiguous records" if scattered else None


KERNEL = Kernel("cpu-repack", Repack, _refusal, _build)
