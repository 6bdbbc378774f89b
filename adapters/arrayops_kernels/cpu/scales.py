"""The values that a scale or an offset can take, in the units in which a span is searched."""

import importlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from arrayops_kernels.cpu.elements import narrow, widen
from arrayops_kernels.cpu.levels import clip, nearest_integer
from arrayops_kernels.cpu.staging import I32, Value, maximum, select

_NEGLIGIBLE = 2.0**-100  # Beside a span's peak, which is about 1.


def _finfo(dtype: str) -> Any:
    return importlib.import_module("ml_dtypes").finfo(
        dtype
    )  # Too slow an import for kernels with no use for it.


def reciprocal(x: Value) -> Value:
    """0 where it might overflow."""
    return select(abs(x) > _NEGLIGIBLE, 1.0 / x, 0.0)


class Storable(ABC):
    """A set of values."""

    @abstractmethod
    def round(self, x: Value) -> Value:
        """The nearest one."""

    @abstractmethod
    def step(self, x: Value) -> Value:
        """At least the distance between those around `x`."""

    def allowed(self, x: Value) -> Value:
        """`x`, or 0 if none has its sign."""
        return x


@dataclass(frozen=True)
class Floats(Storable):
    """The finite values of `dtype`, divided by `unit`, which is a power of two."""

    dtype: str
    unit: Value

    def round(self, x: Value) -> Value:
        return widen(self._narrow(x), self.dtype) * (1.0 / self.unit)

    def step(self, x: Value) -> Value:
        info = _finfo(self.dtype)
        return maximum(abs(x), float(info.smallest_normal) / self.unit) * float(info.eps)

    def stored(self, x: Value) -> Value:
        """The integer that stands for the nearest value."""
        bits = self._narrow(x)
        return bits.view(I32) if bits.type.kind == "f" else bits.astype(I32)

    def _narrow(self, x: Value) -> Value:
        limit = float(_finfo(self.dtype).max)
        return narrow(clip(x * self.unit, -limit, limit), self.dtype)


@dataclass(frozen=True)
class Multiples(Storable):
    """`factor` times the integers from `low` to `high`."""

    factor: Value
    low: int
    high: int

    def integer(self, x: Value) -> Value:
        return nearest_integer(x * reciprocal(self.factor), self.low, self.high)

    def round(self, x: Value) -> Value:
        return self.integer(x) * self.factor

    def step(self, x: Value) -> Value:
        return abs(self.factor)

    def stored(self, x: Value) -> Value:
        return (self.integer(x) - self.low).astype(I32)


@dataclass(frozen=True)
class Undecided(Storable):
    """What multiples can be before their factor is known: any value from `low` to `high`."""

    low: Value
    high: Value
    expected_step: Value

    def round(self, x: Value) -> Value:
        return clip(x, self.low, self.high)

    allowed = round

    def step(self, x: Value) -> Value:
        return self.expected_step
