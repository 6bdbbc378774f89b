"""A call is one key, one lookup and one launch. Checking and choosing happen on a miss."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from operator import attrgetter, is_not
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from arrayops._adapters import Adapter, Array, Dispatcher
from arrayops._adapters import Call as Call
from arrayops._libraries import adapter_of, adapters_in_use
from arrayops._operands import beside, borrowed
from arrayops._quantized import QuantizedArray

if TYPE_CHECKING:
    from arrayops._problems import Problem

_MAX_PLANS = 2048  # A model has a few dozen shapes, and a few more for each length of its KV cache.

_plans: OrderedDict[Hashable, Call] = OrderedDict()
_shortcuts: set[Adapter[Any]] = set()


class _Signatures(dict[type, Callable[[Any], Hashable]]):
    """For each type of operand, the function that gives all that a plan may assume about one."""

    def __missing__(self, kind: type) -> Callable[[Any], Hashable]:
        def first(x: Any) -> Hashable:
            self[kind] = adapter_of(x).signature
            return self[kind](x)

        return first


_signatures = _Signatures(dict.fromkeys((type(None), bool, int, float, complex), type))
_signatures[QuantizedArray] = attrgetter("_signature")


def dispatch(planner: Callable[..., Call], options: tuple[Hashable, ...], *operands: Any) -> Any:
    """`planner(*options, *operands)(*operands)`, planning once for operands that are alike.

    What the planner returns must depend on no operand's values, and hold on to no operand.
    """
    key: tuple[Hashable, ...] = (planner, options)
    for x in operands:
        key += (_signatures[type(x)](x),)
    return (_plans.get(key) or _plan(key, planner, options, *operands))(*operands)


direct: Call = dispatch
"""`dispatch`, or an adapter's shortcut to the same effect."""

run: Call = dispatch
"""What ops call. It is `direct` unless some thread is on a route, so that no other call pays for routes."""


class Route(Protocol):
    """Stands in for `run` and `find_kernel`, in one thread, for an op and all that the op calls."""

    def run(self, planner: Callable[..., Call], options: tuple[Hashable, ...], *operands: Any) -> Any: ...

    def find_kernel(self, problem: "Problem", like: Array) -> Call | None: ...


ROUTE: ContextVar[Route | None] = ContextVar("route", default=None)
_followers = 0
_switching = threading.Lock()
if hasattr(os, "register_at_fork"):  # A child must not inherit it locked.
    os.register_at_fork(
        before=_switching.acquire, after_in_parent=_switching.release, after_in_child=_switching.release
    )


@contextmanager
def following(route: Route) -> Iterator[None]:
    token = ROUTE.set(route)
    _switch(1)
    try:
        yield
    finally:
        ROUTE.reset(token)
        _switch(-1)


def _switch(arrivals: int = 0) -> None:
    global run, _followers
    with _switching:
        _followers += arrivals
        run = _routed if _followers else direct


def _routed(*arguments: Any) -> Any:
    route = ROUTE.get()
    return route.run(*arguments) if route else direct(*arguments)


def _plan(key: Hashable, planner: Callable[..., Call], options: tuple[Hashable, ...], *operands: Any) -> Call:
    if hollow := [x for x in operands if isinstance(x, QuantizedArray) and x._signature < 0]:
        raise TypeError(f"a quantized array's buffers must stay uint8 arrays of whole tiles, not {hollow[0]}")
    if any(_is_dense(x) and _readable(x) is not x for x in operands):
        call: Call = lambda *operands: direct(planner, options, *map(_readable, operands))  # noqa: E731
    elif any(map(is_not, borrowed(*operands), operands)):
        call = lambda *operands: direct(planner, options, *borrowed(*operands))  # noqa: E731
    else:
        call = planner(*options, *operands)
    _plans[key] = call
    if len(_plans) > _MAX_PLANS:
        _plans.popitem(last=False)
    for x in filter(_is_dense, operands):
        _take_shortcut(adapter_of(x))
    return call


def _take_shortcut(adapter: Adapter[Any]) -> None:
    global direct
    if adapter not in _shortcuts and (
        shortcut := adapter.shortcut(Dispatcher(direct, _plans, _plan, QuantizedArray))
    ):
        _shortcuts.add(adapter)
        direct = shortcut
        _switch()


def _is_dense(x: Any) -> bool:
    return hasattr(x, "dtype") and not isinstance(x, QuantizedArray | np.generic)


def _readable(x: Any) -> Any:
    return adapter_of(x).readable(x) if _is_dense(x) else x


def portable(definition: Call, like: Array) -> Call:
    """A definition for `like`'s framework. Like a kernel, it gives infinities and NaNs with no warning."""

    def call(*operands: Any) -> Any:
        with np.errstate(all="ignore"), beside(*operands):
            return definition(*operands)

    return adapter_of(like).stage(call)


def forget_plans() -> None:
    _plans.clear()
    for adapter in adapters_in_use():
        adapter.forget()
