"""The exponential functions that formulas call, from a few operations that every target has."""

import math
from abc import ABC, abstractmethod
from functools import reduce
from typing import Any, TypeAlias

from arrayops.extend import EXPM1, polynomial, width

Term: TypeAlias = Any  # Float32 or float64, or an integer of the same width.

# log(2) in two parts. The first is short, so that its product with any exponent is exact.
_LOG_2 = {32: (0.693359375, -2.1219444005469057e-4), 64: (0.6931471803691238, 1.9082149292705877e-10)}
MANTISSA = {32: 23, 64: 52}
_BIAS = {32: 127, 64: 1023}


class Elementary(ABC):
    """Part of `Maths`, as exact as results of `dtype` need."""

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype

    @abstractmethod
    def where(self, condition: Term, yes: Term, no: Term) -> Term: ...

    @abstractmethod
    def copysign(self, size: Term, sign: Term) -> Term: ...

    @abstractmethod
    def fma(self, a: Term, b: Term, c: Term) -> Term:
        """`a * b + c`, which need not be fused."""

    @abstractmethod
    def bits(self, x: Term) -> int: ...

    @abstractmethod
    def shifted_left(self, x: Term, places: int) -> Term:
        """The float whose bits are those of `x`, moved up."""

    def decay(self, x: Term) -> Term:
        return self._grown(*self._reduce(x))

    def decay_m1(self, x: Term) -> Term:
        power, r = self._reduce(x)
        return self.fma(self.fma(self._curve(r), r * r, r), power, power - 1.0)

    def exp(self, x: Term) -> Term:
        """Positive arguments borrow a factor of 2, since the power alone would overflow too early."""
        top = (_BIAS[self.bits(x)] + 1.25) * math.log(2)
        y = self._grown(*self._reduce(self.where(x > top, top, x), halved=x > 0))
        return self.where(x > 0, y + y, y)

    def tanh(self, x: Term) -> Term:
        below = self.decay_m1(-abs(x + x))
        return self.copysign(below / (below + 2.0), x)

    def _curve(self, r: Term) -> Term:
        return polynomial(r, EXPM1[width(self.dtype)])

    def _grown(self, power: Term, r: Term) -> Term:
        return self.fma(self.fma(self._curve(r), r, 1.0), r, 1.0) * power

    def _reduce(self, x: Term, halved: Term | None = None) -> tuple[Term, Term]:
        """`2 ** n` and `x - n * log(2)`, for the nearest `n`. The power is 0 below the normal range."""
        bits = self.bits(x)
        floor = -_BIAS[bits] * math.log(2)
        x = self.where(x < floor, floor, x)
        rounder = 1.5 * 2 ** MANTISSA[bits] + _BIAS[bits]  # The sum's low bits are the biased exponent.
        shifted = self.fma(x, 1 / math.log(2), rounder)
        n, exponent = (
            shifted - rounder,
            shifted if halved is None else self.where(halved, shifted - 1.0, shifted),
        )
        parts = (math.log(2),) if width(self.dtype) == 16 and bits == 32 else _LOG_2[bits]
        return self.shifted_left(exponent, MANTISSA[bits]), reduce(
            lambda r, part: self.fma(n, -part, r), parts, x
        )
