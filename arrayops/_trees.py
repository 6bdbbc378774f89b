"""A quantized array as buffers and the rest, for frameworks that transform trees of arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from arrayops._adapters import Array
from arrayops._formats.format import Label
from arrayops._formats.layout import Layout
from arrayops._quantized import QuantizedArray


class Static(NamedTuple):
    """All of a quantized array but its buffers.

    Attributes:
        tiles: The number of tiles along each stored axis that is padded, since such an axis cannot be split.
    """

    layout: Layout
    label: Label
    dtype: str
    transposed: bool
    padding: tuple[int, int]
    tiles: tuple[int | None, ...]


def flatten(q: QuantizedArray) -> tuple[tuple[Array, ...], Static]:
    if q._static is None:
        tiles = tuple(
            n if pad else None for n, pad in zip(q._buffers[0].shape[-3:-1], q._padding, strict=True)
        )
        q._static = Static(q._layout, q._label, q._dtype, q._transposed, q._padding, tiles)
    return q._buffers, q._static


def unflatten(static: Static, leaves: Sequence[Any]) -> QuantizedArray:
    """The inverse of `flatten`. Other leaves than buffers, such as shapes or masks, are only carried."""
    layout, label, dtype, transposed, padding, tiles = static
    if not _are_buffers(layout, leaves):
        q = object.__new__(QuantizedArray)
        q._buffers, q._static, q._mT, q._signature = tuple(leaves), static, None, -1
        q._layout, q._label, q._dtype, q._transposed, q._padding, _ = static
        return q
    edges = layout.rows, layout.scheme.span
    matrix = tuple(map(_size, leaves[0].shape[-3:-1], tiles, edges, padding))
    return QuantizedArray(leaves, layout, matrix, label=label, dtype=dtype, transposed=transposed)


def _are_buffers(layout: Layout, leaves: Sequence[Any]) -> bool:
    return all(
        callable(getattr(leaf, "__array_namespace__", None))
        and leaf.dtype == np.uint8
        and leaf.ndim > 2
        and leaf.shape == (*leaves[0].shape[:-1], layout.rows * part.record.size)
        for leaf, part in zip(leaves, layout.leaves, strict=False)
    )


def _size(tiles: int, whole: int | None, edge: int, padding: int) -> int:
    if whole is not None and whole != tiles:
        size = whole * edge - padding
        raise ValueError(f"cannot split a quantized axis of {size}: it must be a multiple of {edge}")
    return tiles * edge - padding
