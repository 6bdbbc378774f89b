"""Moving the stored rows of quantized arrays, at any offset.

A tile is lines of one word from each of 16 rows. Rows that are 16 apart therefore lie at one place in
their lines, and so a run of rows moves as a few strided copies, of parts of lines.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from arrayops import _dispatch
from arrayops._arrays import Array, along, known, namespace_of
from arrayops._dispatch import Call, portable
from arrayops._formats.layout import TILE_ROWS, Layout
from arrayops._indices import as_slice
from arrayops._libraries import adapter_of
from arrayops._operands import on_its_device
from arrayops._ops.moving import returned, to_device
from arrayops._quantized import QuantizedArray
from arrayops._storage import Memory

_WORD = 4  # Bytes. Every tile is whole words, and starts on one.


def covering_tiles(rows: range, tile: int) -> tuple[slice, slice]:
    """The run of tiles that holds `rows`, and where those rows lie in it."""
    if not rows:
        return slice(0, 0), as_slice(rows)
    first, last = min(rows[0], rows[-1]) // tile, max(rows[0], rows[-1]) // tile
    inside = range(rows.start - first * tile, rows.stop - first * tile, rows.step)
    return slice(first, last + 1), as_slice(inside)


def joined(buffers: Sequence[Array], axis: int) -> Array:
    """`concat` of buffers, straight into memory that suits a quantized array."""
    first, xp = buffers[0], namespace_of(*buffers)
    if (memory := adapter_of(first).memory) is None or first.dtype != xp.uint8:
        return xp.concat(buffers, axis=axis)
    shape, start = list(first.shape), 0
    shape[axis] = sum(buffer.shape[axis] for buffer in buffers)
    result = memory.allocate(tuple(shape), first)
    for buffer in buffers:
        memory.overwrite(result[along(axis, slice(start, start + buffer.shape[axis]))], buffer, _WORD)
        start += buffer.shape[axis]
    return result


def copy_of(buffer: Array) -> Array:
    return (
        joined([buffer], 0) if adapter_of(buffer).memory else namespace_of(buffer).asarray(buffer, copy=True)
    )


@on_its_device
def copied(q: QuantizedArray) -> QuantizedArray:
    """On buffers of its own."""
    return q._with(list(map(copy_of, q.buffers)))


def gathered_rows(parts: Sequence[tuple[QuantizedArray, range]]) -> Sequence[Array]:
    """New tiles that hold some stored rows of each array, one after another: at least one in all."""
    first = parts[0][0]
    layout, like, n = first._layout, first.buffers[0], sum(len(rows) for _, rows in parts)
    if (memory := adapter_of(like).memory) is None:
        arrays, ranges = zip(*parts, strict=True)
        if all(map(_has_numpy_view, (q.buffers[0] for q in arrays))):
            moved = gathered_rows([(to_device(q, xp=np), rows) for q, rows in parts])
            return [returned(buffer, like) for buffer in moved]
        return list(_dispatch.run(_plan_gather, ranges, *arrays))
    shapes, start = layout.shapes((*first._batch, n, first._matrix[1])), 0
    tiles = [memory.allocate(shape, like) for shape in shapes]
    for buffer in tiles if n % layout.rows else ():
        buffer[..., -1:, :, :] = 0  # Padding must decode to finite values.
    for q, rows in parts:
        copy_rows(memory, layout, tiles, range(start, start + len(rows)), q._tiles, rows)
        start += len(rows)
    return tiles


def _has_numpy_view(x: Array) -> bool:
    """Such an array's rows move several times as fast by NumPy's adapter, and come back with no copy."""
    return not isinstance(adapter_of(x).place(x), frozenset) and isinstance(known(x), np.ndarray)


def _plan_gather(*arguments: Any) -> Call:
    """For arrays with no views to write into. It takes a range for each array, and then the arrays."""
    ranges = arguments[: len(arguments) // 2]

    def definition(*arrays: QuantizedArray) -> list[Array]:
        layout, start = arrays[0]._layout, 0
        pieces: list[Sequence[Array]] = []
        loose: list[Sequence[Array]] = []  # Records that wait for the rest of their tile.
        for q, rows in zip(arrays, ranges, strict=True):
            head, tail = _whole_tiles(range(start, start + len(rows))) if rows.step == 1 else (0, 0)
            if tail:
                loose += [_records(q, rows[:head])] if head else []
                pieces += [*_tiled(layout, loose), _shifted(q, rows[head:tail])]
                loose = []
            loose += [_records(q, rows[tail:])] if rows[tail:] else []
            start += len(rows)
        return _end_to_end([*pieces, *_tiled(layout, loose)])

    return portable(definition, arguments[-1].buffers[0])


def _tiled(layout: Layout, loose: Sequence[Sequence[Array]]) -> list[Sequence[Array]]:
    return [layout.tile(_end_to_end(loose))] if loose else []


def _end_to_end(parts: Sequence[Sequence[Array]]) -> list[Array]:
    """Each leaf of several runs of records or of tiles, joined."""
    return [namespace_of(*leaf).concat(leaf, axis=-3) for leaf in zip(*parts, strict=True)]


def _records(q: QuantizedArray, rows: range) -> list[Array]:
    tiles, inside = covering_tiles(rows, TILE_ROWS)
    whole = q._layout.untile([b[..., tiles, :, :] for b in q._tiles], (tiles.stop - tiles.start) * TILE_ROWS)
    return [adapter_of(part).index(part, along(-3, inside)) for part in whole]


def _shifted(q: QuantizedArray, rows: range) -> list[Array]:
    """The tiles of a run of rows that fills them."""
    xp, (tiles, inside), result = namespace_of(*q.buffers), covering_tiles(rows, TILE_ROWS), []
    for leaf, buffer in zip(q._layout.leaves, q._tiles, strict=True):
        buffer = buffer[..., tiles, :, :]
        if cut := inside.start * leaf.unit:
            lines = _lines(buffer, leaf.unit)
            lines = xp.concat([lines[..., :-1, :, :, cut:], lines[..., 1:, :, :, :cut]], axis=-1)
            buffer = xp.reshape(lines, (*lines.shape[:-2], buffer.shape[-1]))
        result.append(buffer)
    return result


def _whole_tiles(to: range) -> tuple[int, int]:
    """Where those of the rows that fill tiles start and stop, if they are a run, or else 0."""
    head = -to.start % TILE_ROWS
    count = (len(to) - head) // TILE_ROWS if to.step == 1 else 0
    return (head, head + count * TILE_ROWS) if count > 0 else (0, 0)


def _lines(buffer: Array, unit: int) -> Array:
    line = TILE_ROWS * unit
    return namespace_of(buffer).reshape(buffer, (*buffer.shape[:-1], buffer.shape[-1] // line, line))


def copy_rows(
    memory: Memory, layout: Layout, targets: Sequence[Array], to: range, sources: Sequence[Array], rows: range
) -> None:
    """Write `rows` of the sources' tiles at the rows `to` of the targets'. Batch axes broadcast."""
    for leaf, target, source in zip(layout.leaves, targets, sources, strict=True):
        if not (rows and target.size):
            continue
        source = copy_of(source) if memory.overlap(target, source) else source
        head, tail = _whole_tiles(to)
        if tail and not _copy_tiles(memory, leaf.unit, target, to[head:tail], source, rows[head:tail]):
            head = tail = 0
        for rest in (slice(0, head), slice(tail, None)):
            _copy_lanes(memory, leaf.unit, target, to[rest], source, rows[rest])


def _copy_tiles(memory: Memory, unit: int, target: Array, to: range, source: Array, rows: range) -> bool:
    """For rows that fill tiles of the target. False leaves it to `_copy_lanes`."""
    (filled, _), (tiles, inside) = covering_tiles(to, TILE_ROWS), covering_tiles(rows, TILE_ROWS)
    new, old = target[..., filled, :, :], source[..., tiles, :, :]
    if inside.start or rows.step != 1:
        return memory.shift(new, old, range(old.shape[-3] * TILE_ROWS)[inside], unit)
    memory.overwrite(new, old, _WORD)
    return True


def _copy_lanes(memory: Memory, unit: int, target: Array, to: range, source: Array, rows: range) -> None:
    if not rows:
        return
    new, old = _lines(target, unit), _lines(source, unit)
    for first, count in _runs(to, rows):
        apart = slice(first, None, TILE_ROWS)
        memory.overwrite(_lanes(new, to[apart], count, unit), _lanes(old, rows[apart], count, unit), unit)


def _runs(to: range, rows: range) -> Iterator[tuple[int, int]]:
    """A tile's worth of the first rows in runs, as a start and a count, that are side by side in both."""
    end, cuts = min(TILE_ROWS, len(rows)), (0, -to.start, -rows.start, len(rows))
    edges = {cut % TILE_ROWS for cut in cuts} if to.step == rows.step == 1 else range(end)
    for start, stop in pairwise([*sorted(edge for edge in edges if edge < end), end]):
        yield start, stop - start


def _lanes(lines: Array, rows: range, count: int, unit: int) -> Array:
    """A view of `count` rows from each of `rows` on, which are whole tiles apart."""
    (first, lane), step = divmod(rows[0], TILE_ROWS), rows.step // TILE_ROWS
    tiles = as_slice(range(first, first + len(rows) * step, step))
    return lines[..., tiles, :, :, lane * unit : (lane + count) * unit]
