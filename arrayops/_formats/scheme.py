"""Schemes: the arithmetic that turns stored integers into values."""

import math
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import cache, cached_property
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from arrayops._arrays import Array, reinterpret
from arrayops._formats.tables import E4M3
from arrayops._indices import look_up

Group: TypeAlias = Any  # A number of columns, "row" or "tensor". A layout's scheme has a number.

CHUNK = 32  # Columns whose codes fill whole words at every width.
LONGEST_SPAN = 256
REALS = ("float16", "bfloat16", "float32")

_SPANS = (128, 64, CHUNK)  # For long groups. At 128 their scales cost 3% or less of 8-bit codes.
_UNDER_BLOCKS = ("uint4", "uint6", "int6", "int8", "float8")


@dataclass(frozen=True)
class Field:
    """One kind of stored integer: how many columns share one, and how it is read.

    `dtype` is one of `REALS`, "float8" (E4M3 with no sign, and 0 for NaN), "exponent8" (2 ** (n - 128)),
    "uintB" or "intB" (n - 2 ** (B - 1)).
    """

    name: str
    dtype: str
    columns: int

    @property
    def bits(self) -> int:
        return int(self.dtype.lstrip("abcdefghijklmnopqrstuvwxyz"))

    @property
    def zero(self) -> int:
        """The stored integer that stands for 0."""
        return 1 << (self.bits - 1) if self.dtype.startswith("int") else 0

    @property
    def values(self) -> NDArray[np.float32]:
        """What each stored integer stands for, if it has 16 bits at most."""
        return _values(Field("", self.dtype, 0))

    def read(self, stored: Array) -> Array:
        """float32 from int32."""
        return reinterpret(stored, "float32") if self.bits == 32 else look_up(self.values, stored)


@cache
def _values(field: Field) -> NDArray[np.float32]:
    stored = np.arange(1 << field.bits, dtype=np.uint32)
    if field.dtype.endswith("float16"):
        halves = stored.astype(np.uint16).view(np.float16)
        values = halves.astype(np.float32) if field.dtype == "float16" else (stored << 16).view(np.float32)
        return np.where(np.isnan(values), np.float32("nan"), values)  # Signalling NaNs would warn.
    if field.dtype == "float8":
        return np.where(stored == 0x7F, 0, np.abs(E4M3)).astype(np.float32)
    if field.dtype == "exponent8":
        return np.array(np.ldexp(1.0, stored.astype(int) - 128), np.float32)
    return stored.astype(np.float32) - field.zero


@dataclass(frozen=True, repr=False)
class Scheme:
    """A way to quantize: `value = scale[group] * (table[code] - zero[group]) - offset[group]`, along a row.

    Pass one to `quantize` in place of a format's name, or to `from_parts` with codes of your own.

    Attributes:
        bits: The width of a code, from 1 to 8.
        group: The number of columns that share a scale, or "row", or "tensor" for a whole matrix.
        table: What each code stands for. Without one, that is the code itself, less `2 ** (bits - 1)` if
            `symmetric`.
        symmetric: If false, `quantize` gives each group an offset.
        scale_dtype: What `quantize` rounds scales to: "float16", "bfloat16" or "float32".

    The formats of files also use these:
        zero, offset: Whether groups have one.
        block: Columns that share a second factor of their scales, and one of their offsets.
        floats: If given, a code is the bits of a value of this dtype, and there are no scales.

    Example:
        >>> ao.quantize(w, ao.Scheme(3, 64, symmetric=False))
        >>> ao.quantize(w, ao.Scheme(2, 32, [-1, -0.3, 0.3, 1]))
    """

    bits: int
    group: Group
    table: tuple[float, ...] | None = None
    _: KW_ONLY
    symmetric: bool = True
    scale_dtype: str = "float16"
    zero: bool = False
    offset: bool = False
    block: int | None = None
    block_dtype: str = "float16"
    floats: str | None = None

    def __post_init__(self) -> None:
        if self.floats:
            return
        if not (_is_count(self.bits) and self.bits <= 8):
            raise ValueError(f"bits must be an integer from 1 to 8, not {self.bits!r}")
        whole = isinstance(self.group, str) and self.group in ("row", "tensor")
        if not (whole or _is_count(self.group)):
            raise ValueError(f"group must be a positive integer, 'row' or 'tensor', not {self.group!r}")
        plain = {
            "bits": int(self.bits),
            "group": self.group if whole else int(self.group),
            "table": None if self.table is None else _checked_table(self.table, self.bits),
            "scale_dtype": _name(self.scale_dtype),
            **{name: bool(getattr(self, name)) for name in ("symmetric", "zero", "offset")},
        }
        for name, value in plain.items():
            object.__setattr__(self, name, value)
        self._check_scales()

    def _check_scales(self) -> None:
        if self.block is None:
            powers = self.scale_dtype == "exponent8" and not (self.zero or self.offset)
            if not (powers or self.scale_dtype in REALS):
                raise ValueError(f"scale_dtype must be one of {REALS}, not {self.scale_dtype!r}")
        elif not (
            _is_count(self.block)
            and self.block in (64, 128, LONGEST_SPAN)
            and self.group in (CHUNK // 2, CHUNK)
            and self.scale_dtype in _UNDER_BLOCKS
            and self.block_dtype in ("float16", "float32")
            and not (self.zero or (self.offset and self.scale_dtype == "float8"))
        ):
            raise ValueError(f"{self} is not a scheme with two levels of scales that we know")

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in list(self.arguments().items())[2:])
        return f"Scheme({self.bits}, {self.group!r}{options})"

    def __reduce__(self) -> tuple[Any, ...]:
        return from_arguments, (self.arguments(),)

    def arguments(self) -> dict[str, Any]:
        """Those that are not their default."""
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}

    @property
    def span(self) -> int:
        """The fewest whole chunks' columns that decode on their own."""
        return int(self.block or max(self.group, CHUNK))

    def columns(self, k: int) -> int:
        """In a group, for rows of `k`."""
        return max(k, 1) if isinstance(self.group, str) else int(self.group)

    def stored(self, k: int) -> "Scheme":
        """The scheme of a layout for rows of `k`. Its groups are a power of two, and may repeat a scale."""
        if self.block and self.block_dtype == "float16":
            return self
        if self.block:  # One factor serves the whole matrix.
            return replace(self, block=_SPANS[0] if k % _SPANS[0] == 0 else _SPANS[1])
        most = _SPANS[0] if self.columns(k) >= k else math.gcd(self.group, _SPANS[0])
        most = min(most, 1 << (self.columns(k) - 1).bit_length()) if k else most
        scales = sum(field.bits for field in replace(self, group=CHUNK).fields.values()) - self.bits
        spans = [span for span in _SPANS if span <= most] or [most if self.columns(k) < k else CHUNK]
        return replace(self, group=min(spans, key=lambda span: -(-k // span) * (span * self.bits + scales)))

    @cached_property
    def unit(self) -> float:
        """A power of two that makes the table's entries bytes if any does, and else puts its peak near 1."""
        table = self.table or (1,)
        for unit in (2.0**-power for power in range(16)):
            if all((entry / unit).is_integer() and -128 <= entry / unit < 128 for entry in table):
                return unit
        return 2.0 ** (math.frexp(max(map(abs, table)))[1] - 1)

    @cached_property
    def levels(self) -> tuple[Any, ...]:
        """What each code stands for, in `unit`s. They are ints if they all can be."""
        if self.table is None:
            return tuple(int(level) for level in self.fields["codes"].values)
        levels = [entry / self.unit for entry in self.table]
        levels += levels[-1:] * (2**self.bits - len(levels))
        return tuple(map(int, levels) if all(level.is_integer() for level in levels) else levels)

    @property
    def integral(self) -> bool:
        return isinstance(self.levels[0], int)

    @cached_property
    def float8(self) -> bool:
        """Whether a code is an FP8 value."""
        return self.table == E4M3

    @cached_property
    def fields(self) -> dict[str, Field]:
        """What a span stores, by name."""
        if self.floats:
            return {"codes": Field("codes", f"uint{self.bits}", 1)}
        signed = self.symmetric and not self.table
        fields = [Field("codes", f"{'int' if signed else 'uint'}{self.bits}", 1)]
        for name in ["scales"] + ["zeros"] * self.zero + ["offsets"] * self.offset:
            fields.append(Field(name, self.scale_dtype, self.group))
            if self.block:
                fields.append(Field(f"block_{name}", self.block_dtype, self.block))
        return {field.name: field for field in fields}


def from_arguments(arguments: dict[str, Any]) -> Scheme:
    """Pickles refer to this function by its module and name, so both must stay."""
    return Scheme(**arguments)


def _is_count(n: object) -> bool:
    return isinstance(n, Integral) and not isinstance(n, bool) and int(n) > 0


def _name(dtype: Any) -> str:
    return dtype if isinstance(dtype, str) else np.dtype(dtype).name


def _checked_table(table: Any, bits: int) -> tuple[float, ...]:
    """As float32, in which values are computed."""
    with np.errstate(over="ignore"):
        entries = np.asarray(table.tolist() if hasattr(table, "tolist") else table, np.float32)
    if entries.ndim != 1 or not 2 <= entries.size <= 2**bits:
        raise ValueError(f"a table for {bits} bits has 2 to {2**bits} entries, not shape {entries.shape}")
    if not np.isfinite(entries).all() or entries.min() == entries.max():
        raise ValueError(f"a table's entries must be finite and not all equal, not {entries.tolist()}")
    return tuple((entries + 0).tolist())
