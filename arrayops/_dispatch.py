"""A call is one key, one lookup and one launch. Checking and choosing happen on a miss."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import array_api_compat
import numpy as np

from arrayops._adapters import adapter_of

Call: TypeAlias = Callable[..., Any]

_MAX_PLANS = 2048  # A model has a few dozen shapes, and a few more for each length of its KV cache.

_plans: OrderedDict[Hashable, Call] = OrderedDict()


class _Signatures(dict[type, Callable[[Any], Hashable]]):
    """For each type of operand, the function that gives all that a plan may assume about one."""

    def __missing__(self, kind: type) -> Callable[[Any], Hashable]:
        def first(x: Any) -> Hashable:
            self[kind] = adapter_of(x).signature
            return self[kind](x)

        return first


SIGNATURES = _Signatures(dict.fromkeys((type(None), bool, int, float, complex), type))


def dispatch(planner: Callable[..., Call], options: tuple[Hashable, ...], *operands: Any) -> Any:
    """`planner(*options, *operands)(*operands)`, planning once for operands that are alike.

    What the planner returns must depend on no operand's values, and hold on to no operand.
    """
    key: tuple[Hashable, ...] = (planner, options)
    for x in operands:
        key += (SIGNATURES[type(x)](x),)
    call = _plans.get(key)
    if call is None:
        call = _plans[key] = _plan(planner, options, operands)
        if len(_plans) > _MAX_PLANS:
            _plans.popitem(last=False)
    return call(*operands)


def _plan(planner: Callable[..., Call], options: tuple[Hashable, ...], operands: tuple[Any, ...]) -> Call:
    if any(_readable(x) is not x for x in operands):
        return lambda *operands: dispatch(planner, options, *map(_readable, operands))
    return planner(*options, *operands)


def _readable(x: Any) -> Any:
    dense = hasattr(x, "dtype") and not hasattr(x, "buffers") and array_api_compat.is_array_api_obj(x)
    return adapter_of(x).readable(x) if dense and not isinstance(x, np.generic) else x


def quietly(definition: Call) -> Call:
    """A portable definition that gives infinities and NaNs without NumPy's warnings, as kernels do."""

    def call(*operands: Any) -> Any:
        with np.errstate(all="ignore"):
            return definition(*operands)

    return call


def forget_plans() -> None:
    _plans.clear()
