"""Pickles. One holds the buffers as they are, and where each bit lies in them, so it outlasts the layout."""

from functools import cache
from typing import Any

from arrayops._arrays import Array, Shape, namespace_of
from arrayops._formats.format import label
from arrayops._formats.layout import Layout, Leaf, tiled
from arrayops._formats.record import Bits, Record
from arrayops._formats.scheme import Scheme
from arrayops._operands import on_its_device
from arrayops._ops.packing import from_layout
from arrayops._quantized import QuantizedArray

Description = tuple[int, tuple[tuple[int, int, tuple[tuple[tuple[str, Any], ...], ...]], ...]]


def reduce(q: QuantizedArray) -> tuple[Any, ...]:
    stored = q._layout.scheme, describe(q._layout)
    return restore, (_own_rows(q), *stored, q.format, q.scheme, q._matrix, q._dtype, q._transposed)


@on_its_device
def _own_rows(q: QuantizedArray) -> tuple[Array, ...]:
    """The buffers with new padding, since a slice's may be rows of the array that it came from."""
    layout, spare = q._layout, q._padding[0]
    if not spare:
        return q.buffers
    last = layout.tile(layout.untile([tiles[..., -1:, :, :] for tiles in q._tiles], layout.rows - spare))
    xp, pairs = namespace_of(*last), zip(q._tiles, last, strict=True)
    return q._retiled([xp.concat([tiles[..., :-1, :, :], end], axis=-3) for tiles, end in pairs]).buffers


@cache
def describe(layout: Layout) -> Description:
    """In plain values: the rows of a tile, and each leaf's unit, size and bits."""
    return layout.rows, tuple(
        (leaf.unit, leaf.record.size, tuple(tuple(vars(bits).items()) for bits in leaf.record.bits))
        for leaf in layout.leaves
    )


@cache
def _described(scheme: Scheme, description: Description) -> Layout:
    if description == describe(tiled(scheme)):
        return tiled(scheme)
    rows, leaves = description
    records = [
        (Record(size, tuple(Bits(**dict(bits)) for bits in fields)), unit) for unit, size, fields in leaves
    ]
    return Layout("pickled", scheme, rows, tuple(Leaf(*pair) for pair in records))


def restore(
    buffers: tuple[Array, ...],
    stored: Scheme,
    description: Description,
    format: str,
    scheme: Scheme,
    matrix: Shape,
    dtype: str,
    transposed: bool,
) -> QuantizedArray:
    """Pickles refer to this function by its module and name, so both must stay."""
    layout, shown = _described(stored, description), label(format, scheme)
    if layout is not tiled(stored):
        tiles, order = buffers[: len(layout.leaves)], buffers[len(layout.leaves) :]
        buffers = (*from_layout(tiles, layout, shown, matrix, dtype).buffers, *order)
    return QuantizedArray(buffers, tiled(stored), matrix, label=shown, dtype=dtype, transposed=transposed)
