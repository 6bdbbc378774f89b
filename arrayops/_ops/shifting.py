"""Moving the stored rows of quantized arrays, at any offset.

A tile is lines of one word from each of 16 rows. Rows that are 16 apart therefore lie at one place in
their lines, and so a run of rows moves as a few strided copies, of parts of lines.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import prod
from typing import Any

from arrayops import _dispatch
from arrayops._arrays import Array, Shape, along, as_slice, at_once, namespace_of
from arrayops._dispatch import Call, portable
from arrayops._formats.layout import Layout
from arrayops._libraries import adapter_of
from arrayops._quantized import QuantizedArray, on_its_device
from arrayops._storage import Memory

_MOVED_AT_ONCE = 1 << 17  # Bytes. Both sides then stay in the second-level cache between the copies.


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
        memory.overwrite(result[along(axis, slice(start, start + buffer.shape[axis]))], buffer, 4)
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
    """New tiles that hold some stored rows of each array, one after another."""
    first = parts[0][0]
    layout, like, n = first._layout, first.buffers[0], sum(len(rows) for _, rows in parts)
    if (memory := adapter_of(like).memory) is None:
        return _dispatch.run(_plan_gather, tuple(rows for _, rows in parts), *(q for q, _ in parts))
    shapes, start = layout.shapes((*first._batch, n, first._matrix[1])), 0
    tiles = [memory.allocate(shape, like) for shape in shapes]
    for buffer in tiles if n % layout.rows else ():
        buffer[..., -1:, :, :] = 0  # Padding must decode to finite values.
    for q, rows in parts:
        copy_rows(memory, layout, tiles, range(start, start + len(rows)), q._tiles, rows)
        start += len(rows)
    return tiles


def _plan_gather(*arguments: Any) -> Call:
    """The arguments are a range for each array, and then the arrays."""
    ranges, first = arguments[: len(arguments) // 2], arguments[-1]
    layout, xp = first._layout, namespace_of(*first.buffers)

    def records(q: QuantizedArray, rows: range) -> list[Array]:
        tiles, inside = covering_tiles(rows, layout.rows)
        whole = layout.untile(
            [b[..., tiles, :, :] for b in q._tiles], (tiles.stop - tiles.start) * layout.rows
        )
        return [adapter_of(part).index(part, along(-3, inside)) for part in whole]

    def definition(*arrays: QuantizedArray) -> list[Array]:
        return layout.tile(
            [xp.concat(leaf, axis=-3) for leaf in zip(*map(records, arrays, ranges), strict=True)]
        )

    return portable(definition, first.buffers[0])


def copy_rows(
    memory: Memory, layout: Layout, targets: Sequence[Array], to: range, sources: Sequence[Array], rows: range
) -> None:
    """Write `rows` of the sources' tiles at the rows `to` of the targets'. Batch axes broadcast."""
    xp, tile = namespace_of(*targets), layout.rows
    for leaf, target, source in zip(layout.leaves, targets, sources, strict=True):
        source = copy_of(source) if memory.overlap(target, source) else source
        lines: Shape = (leaf.record.size // leaf.unit, tile * leaf.unit)
        new, old = (xp.reshape(buffer, (*buffer.shape[:-1], *lines)) for buffer in (target, source))
        step = tile * at_once(target, len(rows), _MOVED_AT_ONCE, prod(target.shape[:-3] + target.shape[-2:]))
        for start in range(0, len(rows) if target.size else 0, step):
            piece = to[start : start + step], rows[start : start + step]
            for first, count in _runs(*piece, tile):
                views = (
                    _lanes(x, own[first::tile], count, leaf.unit, tile)
                    for x, own in zip((new, old), piece, strict=True)
                )
                memory.overwrite(*views, leaf.unit)  # type: ignore[call-arg]


def _runs(to: range, rows: range, tile: int) -> Iterator[tuple[int, int]]:
    """The first `tile` rows in runs, as a start and a count, that lie side by side on both sides."""
    end = min(tile, len(rows))
    edges = (
        {0, -to.start % tile, -rows.start % tile, len(rows) % tile}
        if to.step == rows.step == 1
        else range(end)
    )
    for start, stop in pairwise([*sorted(edge for edge in edges if edge < end), end]):
        yield start, stop - start


def _lanes(lines: Array, rows: range, count: int, unit: int, tile: int) -> Array:
    """A view of `count` rows from each of `rows` on, which are whole tiles apart."""
    (first, lane), step = divmod(rows[0], tile), rows.step // tile
    tiles = as_slice(range(first, first + len(rows) * step, step))
    return lines[..., tiles, :, :, lane * unit : (lane + count) * unit]
