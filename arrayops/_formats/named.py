"""The formats that have names, and the format of any scheme."""

from dataclasses import replace

from arrayops._arrays import FLOATS
from arrayops._formats import ggml, grids, rounding
from arrayops._formats.format import Blocks, Format
from arrayops._formats.layout import row_major, unpacked
from arrayops._formats.scheme import CHUNK, REALS, Scheme
from arrayops._formats.tables import E4M3, NF4

_OTHERS = (
    Format("nf4", Scheme(4, 64, NF4, scale_dtype="float32"), rounding.BY_EXTREMES),
    Format("fp8", Scheme(8, "row", E4M3, scale_dtype="float32"), rounding.BY_EXTREMES),
    Format("int8", Scheme(8, "row", scale_dtype="float32"), rounding.BY_EXTREMES),
)

FORMATS = {format.name: format for format in (*ggml.FORMATS, *grids.FORMATS, *_OTHERS)}


def _floats(dtype: str) -> Format:
    scheme = Scheme(int(dtype[-2:]), CHUNK, floats=dtype)
    record = unpacked(scheme).leaves[0].record
    return Format(dtype, scheme, None, Blocks(row_major(dtype, scheme, record), record.size))


PACKED = {dtype: _floats(dtype) for dtype in FLOATS}
"""What `pack` makes: rows of plain values."""


def find_format(format: str | Scheme) -> Format:
    """The format of a name, in either case, or of a scheme."""
    if isinstance(format, Scheme):
        scheme = replace(format, zero=False, offset=format.offset or format.zero or not format.symmetric)
        plain = scheme.scale_dtype in REALS and not scheme.floats
        return _named(scheme) or Format(name_of(scheme), scheme, rounding.BY_EXTREMES if plain else None)
    if not isinstance(format, str):
        raise TypeError(f"format must be a name such as 'q4_0' or a Scheme, not {type(format).__name__}")
    if format.lower() not in FORMATS:
        raise ValueError(f"unknown format {format!r}; the formats are {', '.join(FORMATS)}")
    return FORMATS[format.lower()]


def _named(scheme: Scheme) -> Format | None:
    return next((format for format in FORMATS.values() if format.encoder and format.scheme == scheme), None)


def name_of(scheme: Scheme) -> str:
    """That of a format with this scheme, or else one such as "uint3_g64"."""
    if format := _named(scheme):
        return format.name
    kind = "table" if scheme.table else "int" if scheme.symmetric else "uint"
    return f"{kind}{scheme.bits}_{'' if isinstance(scheme.group, str) else 'g'}{scheme.group}"


def formats() -> tuple[str, ...]:
    """The names of the quantized formats."""
    return tuple(FORMATS)
