"""The elementary functions that formulas call, on vectors of float32 or float64."""

import math
from functools import reduce

from arrayops.extend import EXPM1, polynomial, width
from arrayops_kernels.cpu.staging import Type, Value, fma, intrinsic, select

# log(2) in two parts. The first is short, so that its product with any exponent is exact.
_LOG_2 = {32: (0.693359375, -2.1219444005469057e-4), 64: (0.6931471803691238, 1.9082149292705877e-10)}
_MANTISSA = {32: 23, 64: 52}
_BIAS = {32: 127, 64: 1023}


class VectorMaths:
    """`Maths` on vectors, as exact as results of `dtype` need."""

    where = staticmethod(select)

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype

    def copysign(self, size: Value, sign: Value) -> Value:
        return intrinsic(f"llvm.copysign.{size.type}", size.type, size, sign)

    def sqrt(self, x: Value) -> Value:
        return intrinsic(f"llvm.sqrt.{x.type}", x.type, x)

    def decay(self, x: Value) -> Value:
        power, r = self._reduce(x)
        return (fma(fma(self._curve(r), r, 1.0), r, 1.0)) * power

    def decay_m1(self, x: Value) -> Value:
        power, r = self._reduce(x)
        return fma(fma(self._curve(r), r * r, r), power, power - 1.0)

    def exp(self, x: Value) -> Value:
        """Positive arguments borrow a factor of 2, since the power alone would overflow too early."""
        top = (_BIAS[x.type.bits] + 1.25) * math.log(2)
        power, r = self._reduce(select(x > top, top, x), halved=x > 0)
        y = fma(fma(self._curve(r), r, 1.0), r, 1.0) * power
        return select(x > 0, y + y, y)

    def tanh(self, x: Value) -> Value:
        below = self.decay_m1(-abs(x + x))
        return self.copysign(below / (below + 2.0), x)

    def log(self, x: Value) -> Value:
        """For sums of exponentials, which are 0, NaN or normal. It runs once a row, so a series will do."""
        bits, integer = x.type.bits, Type("i", x.type.bits)
        exponent = x.view(integer) - x.type(math.sqrt(0.5)).view(integer) >> _MANTISSA[bits]
        near_one = (x.view(integer) - (exponent << _MANTISSA[bits])).view(x.type * 0)
        s = (near_one - 1.0) / (near_one + 1.0)
        series = s * polynomial(s * s, [2 / (2 * i + 1) for i in range(bits // 6 + 1)])
        return select(
            x > 0, fma(exponent.astype(x.type * 0), math.log(2), series), select(x == 0, -math.inf, x)
        )

    def _curve(self, r: Value) -> Value:
        curve: Value = polynomial(r, EXPM1[width(self.dtype)])
        return curve

    def _reduce(self, x: Value, halved: Value | None = None) -> tuple[Value, Value]:
        """`2 ** n` and `x - n * log(2)`, for the nearest `n`. The power is 0 below the normal range."""
        bits, integer = x.type.bits, Type("i", x.type.bits)
        floor = -_BIAS[bits] * math.log(2)
        x = select(x < floor, floor, x)
        rounder = 1.5 * 2 ** _MANTISSA[bits] + _BIAS[bits]  # The sum's low bits are the biased exponent.
        shifted = fma(x, 1 / math.log(2), rounder)
        n, exponent = shifted - rounder, shifted.view(integer)
        if halved is not None:
            exponent = exponent + select(halved, exponent.type(-1), 0)
        parts = (math.log(2),) if width(self.dtype) == 16 and bits == 32 else _LOG_2[bits]
        return (exponent << _MANTISSA[bits]).view(x.type * 0), reduce(
            lambda r, part: fma(n, -part, r), parts, x
        )
