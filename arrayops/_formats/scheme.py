"""Schemes: the arithmetic that turns stored integers into values."""

from dataclasses import KW_ONLY, dataclass
from functools import cache, cached_property

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Field:
    """One kind of stored integer: how many columns share one, and how it is read.

    `dtype` is "float16", "exponent8" (2 ** (n - 128)), "uintB" or "intB" (n - 2 ** (B - 1)).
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
        """What each stored integer stands for."""
        return _values(self)


@cache
def _values(field: Field) -> NDArray[np.float32]:
    stored = np.arange(1 << field.bits)
    if field.dtype == "float16":
        values = stored.astype(np.uint16).view(np.float16).astype(np.float32)
        return np.where(np.isnan(values), np.float32("nan"), values)  # Signalling NaNs would warn.
    if field.dtype == "exponent8":
        return np.ldexp(1.0, stored - 128).astype(np.float32)
    return (stored - field.zero).astype(np.float32)


@dataclass(frozen=True)
class Scheme:
    """`value = scale[group] * level[code] - offset[group]`, along a row.

    Attributes:
        bits: Width of a code.
        group: Columns that share a scale.
        table: The level of each code. Without one, the level is the code itself, less
            `2 ** (bits - 1)` if `symmetric`.
        scale_dtype: How scales and offsets are stored; see `Field`.
        offset: Whether groups have an offset.
        block: Columns that share a second, float16 factor of their scales, and one of their offsets.
        floats: If given, a code is the bits of a value of this dtype, and there are no scales.
    """

    bits: int
    group: int
    table: tuple[int, ...] | None = None
    _: KW_ONLY
    symmetric: bool = True
    scale_dtype: str = "float16"
    offset: bool = False
    block: int | None = None
    floats: str | None = None

    @property
    def span(self) -> int:
        """The fewest columns that decode on their own."""
        return self.block or self.group

    @cached_property
    def levels(self) -> tuple[int, ...]:
        """The level of each code."""
        return self.table or tuple(int(level) for level in self.fields["codes"].values)

    @cached_property
    def fields(self) -> dict[str, Field]:
        """What a span stores, by name."""
        if self.floats:
            return {"codes": Field("codes", f"uint{self.bits}", 1)}
        signed = self.symmetric and not self.table
        fields = [Field("codes", f"{'int' if signed else 'uint'}{self.bits}", 1)]
        for name in ("scales", "offsets") if self.offset else ("scales",):
            fields.append(Field(name, self.scale_dtype, self.group))
            if self.block:
                fields.append(Field(f"block_{name}", "float16", self.block))
        return {field.name: field for field in fields}
