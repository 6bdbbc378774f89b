"""The elementary functions that formulas call, on vectors of float32 or float64."""

import math

from arrayops.extend import polynomial
from arrayops_kernels.cpu.staging import Type, Value, fma, intrinsic, select
from arrayops_kernels.elementary import MANTISSA, Elementary


class VectorMaths(Elementary):
    """`Maths` on vectors."""

    where, fma = staticmethod(select), staticmethod(fma)

    def bits(self, x: Value) -> int:
        return x.type.bits

    def shifted_left(self, x: Value, places: int) -> Value:
        return (x.view(Type("i", x.type.bits)) << places).view(x.type * 0)

    def copysign(self, size: Value, sign: Value) -> Value:
        return intrinsic(f"llvm.copysign.{size.type}", size.type, size, sign)

    def sqrt(self, x: Value) -> Value:
        return intrinsic(f"llvm.sqrt.{x.type}", x.type, x)

    def log(self, x: Value) -> Value:
        """For sums of exponentials, which are 0, NaN or normal. It runs once a row, so a series will do."""
        bits, integer = x.type.bits, Type("i", x.type.bits)
        exponent = x.view(integer) - x.type(math.sqrt(0.5)).view(integer) >> MANTISSA[bits]
        near_one = (x.view(integer) - (exponent << MANTISSA[bits])).view(x.type * 0)
        s = (near_one - 1.0) / (near_one + 1.0)
        series = s * polynomial(s * s, [2 / (2 * i + 1) for i in range(bits // 6 + 1)])
        return select(
            x > 0, fma(exponent.astype(x.type * 0), math.log(2), series), select(x == 0, -math.inf, x)
        )
