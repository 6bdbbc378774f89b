"""How each kind of reduction combines vectors, lane by lane."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from operator import add, and_
from typing import NamedTuple

from arrayops_kernels.cpu.staging import F64, Type, Value, maximum, minimum, select


class Reducer(NamedTuple):
    """`choose` gives its second operand if either is NaN. `strict` says that no NaN may be lost to that."""

    choose: Callable[[Value, Value], Value]
    identity: float
    strict: bool = False

    def total_type(self, real: Type) -> Type:
        return F64 if self.choose is add else real

    def combine(self, so_far: Value, *values: Value) -> Value:
        """One comparison finds a NaN in either of two vectors, so several at a time cost less."""
        result = self.choose(_pairwise(self.choose, values).astype(so_far.type * 0), so_far)
        if not self.strict:
            return result
        pairs = zip(values[::2], (*values[1::2], values[-1]), strict=False)
        ordered, bits = reduce(and_, (a.ordered(b) for a, b in pairs)), Type("i", result.type.bits)
        return (result.view(bits) | select(ordered, 0, bits(-1))).view(result.type * 0)


def _pairwise(choose: Callable[[Value, Value], Value], values: Sequence[Value]) -> Value:
    if len(values) == 1:
        return values[0]
    return choose(_pairwise(choose, values[::2]), _pairwise(choose, values[1::2]))


REDUCERS = {
    "sum": Reducer(add, 0.0),
    "mean": Reducer(add, 0.0),
    "max": Reducer(maximum, -math.inf, strict=True),
    "min": Reducer(minimum, math.inf, strict=True),
    "peak": Reducer(maximum, -math.inf),
}
