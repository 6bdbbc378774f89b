"""The block formats of GGUF files: each one's scheme and bit fields."""

from dataclasses import dataclass

from arrayops._arrays import FLOATS
from arrayops._formats import rounding
from arrayops._formats.layout import CHUNK, Layout, row_major, unpacked
from arrayops._formats.record import Bits, Record
from arrayops._formats.scheme import Scheme


@dataclass(frozen=True)
class Format:
    """Bytes in a file, and the encoder that makes them if there is one."""

    layout: Layout
    encoder: rounding.Encoder | None


FORMATS: dict[str, Format] = {}


def _define(
    name: str, scheme: Scheme, size: int, *bits: Bits, encoder: rounding.Encoder | None = None
) -> None:
    FORMATS[name] = Format(row_major(name, scheme, Record(size, bits)), encoder)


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


_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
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
)
_define(
    "q4_k",
    Scheme(4, 32, symmetric=False, scale_dtype="uint6", offset=True, block=256),
    144,
    _half("block_scales", 0),
    _half("block_offsets", 2),
    *_six_bit_scales(4),
    _codes(16, 256, width=4, run=32),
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
)
_define(
    "q6_k",
    Scheme(6, 16, scale_dtype="int8", block=256),
    210,
    _codes(0, 256, width=4, run=64),
    _codes(128, 256, width=2, run=32, low=4),
    Bits("scales", at=192, width=8, count=16, flip=0x80),
    _half("block_scales", 208),
)
_define("iq4_nl", Scheme(4, 32, _NON_LINEAR), 18, _half("scales", 0), _codes(2, 32, width=4, run=16))
_define(
    "iq4_xs",
    Scheme(4, 32, _NON_LINEAR, scale_dtype="int6", block=256),
    136,
    _half("block_scales", 0),
    Bits("scales", at=2, width=2, count=8, low=4),
    Bits("scales", at=4, width=4, count=8),
    _codes(8, 256, width=4, run=16),
)
_define(
    "mxfp4",
    Scheme(4, 32, _TWICE_E2M1, scale_dtype="exponent8"),
    17,
    Bits("scales", at=0, width=8),
    _codes(1, 32, width=4, run=16),
    encoder=rounding.BY_EXPONENT,
)


def _floats(dtype: str) -> Format:
    scheme = Scheme(int(dtype[-2:]), CHUNK, floats=dtype)
    return Format(row_major(dtype, scheme, unpacked(scheme).leaves[0].record), None)


PACKED = {dtype: _floats(dtype) for dtype in FLOATS}
"""What `pack` makes: rows of plain values."""


def find_format(name: str) -> Format:
    """The format called `name`, in either case."""
    if not isinstance(name, str):
        raise TypeError(f"format must be a name such as 'q4_0', not {type(name).__name__}")
    if name.lower() not in FORMATS:
        raise ValueError(f"unknown format {name!r}; the formats are {', '.join(FORMATS)}")
    return FORMATS[name.lower()]


def formats() -> tuple[str, ...]:
    """The names of the quantized formats."""
    return tuple(FORMATS)
