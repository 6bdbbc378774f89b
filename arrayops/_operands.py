"""Where dense and quantized operands lie, and how they come together."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import array_api_compat
import numpy as np

from arrayops._arrays import (
    Namespace,
    common_namespace,
    constant,
    is_number,
)
from arrayops._libraries import adapter_of
from arrayops._quantized import QuantizedArray

P = ParamSpec("P")
R = TypeVar("R")

_NOWHERE = (np.generic, type)  # A scalar, and a dtype such as `numpy.float32`, have an array's attributes.


def holder(x: Any) -> Any:
    """What says where `x` lies: a buffer if it is quantized, and otherwise itself."""
    return x._buffers[0] if isinstance(x, QuantizedArray) else x


def namespace_for(*operands: Any) -> Namespace:
    """The namespace of dense and quantized operands that must lie together. Numbers and None fit any."""
    arrays = list(map(holder, operands))
    return common_namespace(arrays[0], *(x for x in arrays[1:] if x is not None and not is_number(x)))


def beside(*operands: Any) -> AbstractContextManager[None]:
    """A context in which the framework's own functions work on the device of the first array."""
    for x in map(holder, operands):
        if hasattr(x, "dtype") and not isinstance(x, _NOWHERE):
            return adapter_of(x).beside(x)
    return nullcontext()


def on_its_device(function: Callable[P, R]) -> Callable[P, R]:
    """Runs a function `beside` its first argument."""

    @wraps(function)
    def wrapper(*args: P.args, **options: P.kwargs) -> R:
        with beside(*args[:1]):
            return function(*args, **options)

    return wrapper


def borrowed(*operands: Any) -> Sequence[Any]:
    """The operands, with any weights on the host as constants beside the others, where that is allowed."""

    def on_host(x: Any) -> bool:
        return isinstance(x, QuantizedArray) and isinstance(x.buffers[0], np.ndarray)

    for like in map(holder, operands) if any(map(on_host, operands)) else ():
        placed = array_api_compat.is_array_api_obj(like) and not isinstance(like, _NOWHERE)
        if placed and adapter_of(like).takes_host_weights(like):
            return [
                x._with([constant(b, like=like) for b in x.buffers]) if on_host(x) else x for x in operands
            ]
    return operands
