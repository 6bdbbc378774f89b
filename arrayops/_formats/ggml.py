"""The block formats of GGUF files: each one's scheme and bit fields."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from arrayops._arrays import Array, constant, namespace_of
from arrayops._formats import rounding
from arrayops._formats.format import Blocks, Format
from arrayops._formats.layout import row_major
from arrayops._formats.record import Bits, Record
from arrayops._formats.scheme import Scheme
from arrayops._formats.tables import E2M1, NON_LINEAR
from arrayops._indices import gather, look_up

FORMATS: list[Format] = []


def _define(
    name: str, scheme: Scheme, size: int, *bits: Bits, encoder: rounding.Encoder | None = None
) -> None:
    FORMATS.append(Format(name, scheme, encoder, Blocks(row_major(name, scheme, Record(size, bits)), size)))


def _rework(size: int, widen: Callable[[Array], Array], narrow: Callable[[Array], Array]) -> None:
    """The last format's bit fields describe not its blocks, of `size` bytes, but what `widen` makes."""
    assert FORMATS[-1].blocks
    FORMATS[-1] = replace(FORMATS[-1], blocks=Blocks(FORMATS[-1].blocks.layout, size, widen, narrow))


def _half(field: str, at: int) -> Bits:
    return Bits(field, at=at, width=16)


def _codes(at: int, count: int, *, width: int, run: int, low: int = 0) -> Bits:
    return Bits("codes", at=at, width=width, count=count, run=run, low=low)


def _six_bit_scales(at: int) -> list[Bits]:
    """Eight scales and eight offsets in 12 bytes: the last four of each fill the gaps of the first."""
    bits = []
    for i, field in enumerate(("scales", "offsets")):
        bits += [
            Bits(field, at=at + 4 * i, width=6, count=4, run=4),
            Bits(field, at=at + 8, shift=4 * i, width=4, count=4, run=4, first=4),
            Bits(field, at=at + 4 * i, shift=6, width=2, count=4, run=4, first=4, low=4),
        ]
    return bits


_MINIMUM = Bits("offsets", at=2, width=16, flip=0x8000)  # The file adds what the scheme subtracts.

_define(
    "q4_0",
    Scheme(4, 32),
    18,
    _half("scales", 0),
    _codes(2, 32, width=4, run=16),
    encoder=rounding.BY_SIGNED_PEAK,
)
_define(
    "q4_1",
    Scheme(4, 32, symmetric=False, offset=True),
    20,
    _half("scales", 0),
    _MINIMUM,
    _codes(4, 32, width=4, run=16),
    encoder=rounding.BY_RANGE,
)
_define(
    "q5_0",
    Scheme(5, 32),
    22,
    _half("scales", 0),
    _codes(2, 32, width=1, run=1, low=4),
    _codes(6, 32, width=4, run=16),
    encoder=rounding.BY_SIGNED_PEAK,
)
_define(
    "q5_1",
    Scheme(5, 32, symmetric=False, offset=True),
    24,
    _half("scales", 0),
    _MINIMUM,
    _codes(4, 32, width=1, run=1, low=4),
    _codes(8, 32, width=4, run=16),
    encoder=rounding.BY_RANGE,
)
_define(
    "q8_0",
    Scheme(8, 32),
    34,
    _half("scales", 0),
    Bits("codes", at=2, width=8, count=32, flip=0x80),
    encoder=rounding.BY_MAGNITUDE,
)
_define(
    "q2_k",
    Scheme(2, 16, symmetric=False, scale_dtype="uint4", offset=True, block=256),
    84,
    Bits("scales", at=0, width=4, count=16, run=16),
    Bits("offsets", at=0, shift=4, width=4, count=16, run=16),
    _codes(16, 256, width=2, run=32),
    _half("block_scales", 80),
    _half("block_offsets", 82),
    encoder=rounding.BY_SEARCH,
)
_define(
    "q3_k",
    Scheme(3, 16, scale_dtype="int6", block=256),
    110,
    _codes(0, 256, width=1, run=32, low=2),
    _codes(32, 256, width=2, run=32),
    Bits("scales", at=96, width=4, count=16, run=8),
    Bits("scales", at=104, width=2, count=16, run=4, low=4),
    _half("block_scales", 108),
    encoder=rounding.BY_SEARCH,
)
_define(
    "q4_k",
    Scheme(4, 32, symmetric=False, scale_dtype="uint6", offset=True, block=256),
    144,
    _half("block_scales", 0),
    _half("block_offsets", 2),
    *_six_bit_scales(4),
    _codes(16, 256, width=4, run=32),
    encoder=rounding.BY_SEARCH,
)
_define(
    "q5_k",
    Scheme(5, 32, symmetric=False, scale_dtype="uint6", offset=True, block=256),
    176,
    _half("block_scales", 0),
    _half("block_offsets", 2),
    *_six_bit_scales(4),
    _codes(16, 256, width=1, run=32, low=4),
    _codes(48, 256, width=4, run=32),
    encoder=rounding.BY_SEARCH,
)
_define(
    "q6_k",
    Scheme(6, 16, scale_dtype="int8", block=256),
    210,
    _codes(0, 256, width=4, run=64),
    _codes(128, 256, width=2, run=32, low=4),
    Bits("scales", at=192, width=8, count=16, flip=0x80),
    _half("block_scales", 208),
    encoder=rounding.BY_SEARCH,
)
_define(
    "iq4_nl",
    Scheme(4, 32, NON_LINEAR),
    18,
    _half("scales", 0),
    _codes(2, 32, width=4, run=16),
    encoder=rounding.BY_SEARCH,
)
_define(
    "iq4_xs",
    Scheme(4, 32, NON_LINEAR, scale_dtype="int6", block=256),
    136,
    _half("block_scales", 0),
    Bits("scales", at=2, width=2, count=8, low=4),
    Bits("scales", at=4, width=4, count=8),
    _codes(8, 256, width=4, run=16),
    encoder=rounding.BY_SEARCH,
)
_define(
    "mxfp4",
    Scheme(4, 32, tuple(2 * level for level in E2M1), scale_dtype="exponent8"),
    17,
    Bits("scales", at=0, width=8),
    _codes(1, 32, width=4, run=16),
    encoder=rounding.BY_EXPONENT,
)


# Ternary levels are -1, 0 and 1 times a scale. With both signs turned, they are those of plain 2-bit codes.
_TERNARY = Scheme(2, 256)
_TRITS = np.array([[byte * 3**i % 256 * 3 >> 8 for i in range(5)] for byte in range(256)])
_TRITS_BYTES = 52

_define(
    "tq2_0",
    _TERNARY,
    66,
    Bits("codes", at=0, width=2, count=256, run=32, flip=3),
    Bits("scales", at=64, width=16, flip=0x8000),
)


def _spread_trits(blocks: Array) -> Array:
    """A byte is a fraction with five digits in base 3. Each gets two bits of a pair of bytes."""
    xp, pairs = namespace_of(blocks), (_TRITS @ 4 ** np.arange(5)).astype("<u2")[:, None].view(np.uint8)
    spread = gather(constant(pairs, like=blocks), blocks[:, :_TRITS_BYTES], 0)
    return xp.concat(
        [xp.reshape(spread, (blocks.shape[0], 2 * _TRITS_BYTES)), blocks[:, _TRITS_BYTES:]], axis=-1
    )


def _join_trits(records: Array) -> Array:
    xp, digits = namespace_of(records), np.arange(4**5)[:, None] >> 2 * np.arange(5) & 3
    fractions = (-(-256 * (digits @ 3 ** np.arange(4, -1, -1)) // 3**5)).astype(np.uint8)
    low, high = (xp.astype(records[:, i : 2 * _TRITS_BYTES : 2], xp.int32) for i in range(2))
    return xp.concat([look_up(fractions, low | high << 8), records[:, 2 * _TRITS_BYTES :]], axis=-1)


_define(
    "tq1_0",
    _TERNARY,
    2 * _TRITS_BYTES + 2,
    *(
        Bits("codes", at=2 * (at + i), shift=2 * digit, width=2, first=5 * at + digit * run + i, flip=3)
        for at, run, digits in ((0, 32, 5), (32, 16, 5), (48, 4, 4))
        for digit in range(digits)
        for i in range(run)
    ),
    Bits("scales", at=2 * _TRITS_BYTES, width=16, flip=0x8000),
)
_rework(_TRITS_BYTES + 2, _spread_trits, _join_trits)


def _with_factor(blocks: Array) -> Array:
    """A factor of 1. Unlike an E4M3 scale it can be NaN, as that of a matrix out of range must."""
    xp, one = namespace_of(blocks), constant(np.ones(1, "<f2").view(np.uint8), like=blocks)
    return xp.concat([blocks, xp.broadcast_to(one, (blocks.shape[0], 2))], axis=-1)


_define(
    "nvfp4",
    Scheme(4, 16, E2M1, scale_dtype="float8", block=64),
    38,
    Bits("scales", at=0, width=8, count=4),
    _codes(4, 64, width=4, run=8),
    _half("block_scales", 36),
    encoder=rounding.BY_EXTREMES,
)
_rework(36, _with_factor, lambda records: records[:, :36])
# NVIDIA's own has a float32 factor for each matrix, without which small weights lose their scales.
FORMATS[-1] = replace(FORMATS[-1], scheme=replace(FORMATS[-1].scheme, block_dtype="float32"))
