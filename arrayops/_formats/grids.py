"""The IQ1 to IQ3 formats of GGUF files, whose blocks choose points of a grid.

Each widens to codes for a small table: a coordinate in the low bits, and a sign above them. A scale is odd.
"""

import importlib
from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from arrayops._arrays import Array, constant, namespace_of
from arrayops._formats.format import Blocks, Format
from arrayops._formats.layout import row_major
from arrayops._formats.record import Bits, Record
from arrayops._formats.scheme import Scheme
from arrayops._indices import gather

FORMATS: list[Format] = []

_BLOCK, _RUN = 256, 8  # The columns in a block, and those that share a field of signs.


def _nibbles(codes: np.ndarray) -> np.ndarray:
    return np.array(codes[:, ::2] | codes[:, 1::2] << 4, np.uint8)


@cache
def _points(name: str) -> np.ndarray:
    """The rank of each coordinate. The gguf package, which is slow to import, holds the grids."""
    kind = getattr(importlib.import_module("gguf.quants"), name.upper())
    kind.init_grid()
    return _nibbles(np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape)))


@cache
def _signs(width: int, bits: int) -> np.ndarray:
    """One sign serves a whole run, and seven imply an eighth that makes the negatives even."""
    signs = np.arange(1 << width)[:, None] >> np.arange(_RUN) % width & 1
    if width == _RUN - 1:
        signs[:, -1] = signs[:, :-1].sum(axis=1) % 2
    return _nibbles(signs << bits - 1)


def _widen(name: str, bits: int, record: Record, blocks: Array) -> Array:
    xp, fields, count = namespace_of(blocks), record.read(blocks), blocks.shape[0]
    width = max(piece.low + piece.width for piece in record.pieces if piece.field == "signs")
    points = gather(constant(_points(name), like=blocks), fields["points"], 0)
    signs = gather(constant(_signs(width, bits), like=blocks), fields["signs"], 0)
    runs = xp.reshape(points, (count, signs.shape[1], _BLOCK // _RUN // signs.shape[1], _RUN // 2))
    codes = xp.reshape(runs | signs[:, :, None, :], (count, _BLOCK // 2))
    factor = fields["block_scales"]
    scales = xp.concat([2 * fields["scales"] + 1, factor & 0xFF, factor >> 8], axis=-1)
    return xp.concat([codes, xp.astype(scales, xp.uint8)], axis=-1)


def _define(name: str, table: Sequence[float], group: int, size: int, *bits: Bits) -> None:
    scheme = Scheme(len(table).bit_length() - 1, group, tuple(table), scale_dtype="uint6", block=_BLOCK)
    end = _BLOCK // 2 + _BLOCK // group
    widened = (
        Bits("codes", at=0, width=4, count=_BLOCK),
        Bits("scales", at=_BLOCK // 2, width=8, count=_BLOCK // group),
        Bits("block_scales", at=end, width=16),
    )
    layout, widen = row_major(name, scheme, Record(end + 2, widened)), partial(_widen, name, scheme.bits)
    FORMATS.append(Format(name, scheme, None, Blocks(layout, size, partial(widen, Record(size, bits)))))


def _each(field: str, at: int, step: int, runs: int, width: int, count: int = 1, **bits: int) -> list[Bits]:
    """`count` neighbouring elements in each of some `runs` that are `step` bytes apart."""
    return [
        Bits(field, at=at + i * step, width=width, count=count, first=i * count, **bits) for i in range(runs)
    ]


def _both_signs(sizes: Sequence[int], unit: float) -> list[float]:
    return [sign * size * unit for sign in (1, -1) for size in sizes]


_FACTOR = Bits("block_scales", at=0, width=16)
_IQ1 = [level + shift for shift in (0.125, -0.125) for level in (-1, 0, 1, 1)]
_IQ2 = _both_signs((8, 25, 43, 43), 1 / 8)

_define(
    "iq1_s",
    _IQ1,
    32,
    50,
    _FACTOR,
    Bits("points", at=2, width=8, count=32),
    *_each("points", 34, 2, 8, 3, 4, low=8),
    *_each("scales", 35, 2, 8, 3, shift=4),
    *_each("signs", 35, 2, 8, 1, shift=7),
)
_define(
    "iq1_m",
    _IQ1,
    16,
    56,
    Bits("points", at=0, width=8, count=32),
    *(Bits("points", at=32, shift=4 * i, width=3, first=i, low=8) for i in range(32)),
    *(Bits("signs", at=32, shift=4 * i + 3, width=1, first=i) for i in range(32)),
    *_each("scales", 48, 2, 4, 3, 4),
    *(Bits("block_scales", at=49 + 2 * i, shift=4, width=4, low=4 * i) for i in range(4)),
)
_define(
    "iq2_xxs",
    _IQ2,
    32,
    66,
    _FACTOR,
    *_each("points", 2, 8, 8, 8, 4),
    *_each("signs", 6, 8, 8, 7, 4),
    *_each("scales", 9, 8, 8, 4, shift=4),
)
_define(
    "iq2_xs",
    _IQ2,
    16,
    74,
    _FACTOR,
    *_each("points", 2, 2, 32, 9),
    *_each("signs", 3, 2, 32, 7, shift=1),
    Bits("scales", at=66, width=4, count=16),
)
_define(
    "iq2_s",
    _IQ2,
    16,
    82,
    _FACTOR,
    Bits("points", at=2, width=8, count=32),
    Bits("signs", at=34, width=8, count=32),
    Bits("points", at=66, width=2, count=32, low=8),
    Bits("scales", at=74, width=4, count=16),
)
_define(
    "iq3_xxs",
    _both_signs((4, 12, 20, 28, 36, 44, 52, 62), 1 / 4),
    32,
    98,
    _FACTOR,
    Bits("points", at=2, width=8, count=64),
    *_each("signs", 66, 4, 8, 7, 4),
    *_each("scales", 69, 4, 8, 4, shift=4),
)
_define(
    "iq3_s",
    _both_signs(range(1, 16, 2), 1),
    32,
    110,
    _FACTOR,
    Bits("points", at=2, width=8, count=64),
    Bits("points", at=66, width=1, count=64, low=8),
    Bits("signs", at=74, width=8, count=32),
    Bits("scales", at=106, width=4, count=8),
)
