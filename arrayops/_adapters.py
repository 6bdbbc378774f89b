"""Adapters and kernels: how a framework offers faster ways to the portable answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, NamedTuple, TypeVar

import array_api_compat

from arrayops._arrays import Array, Shape, dtype_name, is_number, namespace_of
from arrayops._problems import Problem, View

P = TypeVar("P", bound=Problem)
ProgramT = TypeVar("ProgramT")


@dataclass(frozen=True)
class Kernel(Generic[P, ProgramT]):
    """One way to solve one kind of problem.

    Attributes:
        refusal: Why the kernel cannot solve a problem, or None if it can.
        build: The program that solves a problem. Only the adapter looks inside it.
    """

    name: str
    solves: type[P]
    refusal: Callable[[P], str | None]
    build: Callable[[P], ProgramT]


class Dispatcher(NamedTuple):
    """The parts of a call, for an adapter that can put together a key more quickly than Python can.

    Attributes:
        dispatch: `(planner, options, *operands)`, for any operands.
        plans: Calls, by key. A key covers the planner, the options and each operand's signature.
        plan: `(key, planner, options, *operands)` gives the call for a new key, and keeps it.
        quantized: The type whose signature is its integer attribute `_signature`.
    """

    dispatch: Callable[..., Any]
    plans: dict[Hashable, Callable[..., Any]]
    plan: Callable[..., Callable[..., Any]]
    quantized: type


class Adapter(ABC, Generic[ProgramT]):
    """Allocates and launches for one framework.

    An instance is found through the entry point group `arrayops.adapters`, under the name of the
    top-level module that defines the framework's array type.
    """

    @abstractmethod
    def kernels(self) -> Sequence[Kernel[Any, ProgramT]]:
        """The kernels, the preferred ones first."""

    @abstractmethod
    def bind(self, problem: Problem, program: ProgramT) -> Callable[..., Any]:
        """A function from the problem's inputs to its output, or to a tuple if there are several.

        It raises IndexError where an index that it can read is out of range.
        """

    def signature(self, x: Array) -> Hashable:
        """All that a plan may assume about `x`. Each call computes this, so it must be quick."""
        return x.__class__, x.shape, x.dtype, array_api_compat.device(x)

    def strides(self, x: Array) -> Shape | None:
        """The strides in bytes that a kernel sees, or None for C order."""
        return None

    def readable(self, x: Array) -> Array:
        """`x` itself if kernels can read it as it lies, or else a copy that they can."""
        return x

    def shortcut(self, dispatcher: "Dispatcher") -> Callable[..., Any] | None:
        """A quicker `dispatcher.dispatch`. It is asked for after each new plan, until there is one."""
        return None

    def adopt(self, buffer: Array) -> Array:
        """`buffer`, or a copy that suits a quantized array. Its last two axes must come out contiguous."""
        return buffer


class _Portable(Adapter[None]):
    """For any other Array API library."""

    def kernels(self) -> Sequence[Kernel[Any, None]]:
        return ()

    def bind(self, problem: Problem, program: None) -> Callable[..., Any]:
        raise AssertionError("there is no kernel to have built a program")


_PORTABLE = _Portable()


@cache
def _installed() -> dict[str, Any]:
    from importlib.metadata import entry_points  # Slow to import, and the first op is soon enough.

    return {point.name: point for point in entry_points(group="arrayops.adapters")}


@cache
def _adapter_for(kind: type) -> Adapter[Any]:
    for base in kind.__mro__:
        if point := _installed().get(base.__module__.partition(".")[0]):
            adapter: Adapter[Any] = point.load()
            return adapter
    return _PORTABLE


def adapter_of(x: Array) -> Adapter[Any]:
    """The adapter for the dense array `x`."""
    namespace_of(x)  # Refuses what is no array.
    return _adapter_for(x.__class__)


def view_of(x: Array) -> View:
    """The dense array `x` as a kernel sees it."""
    shape, dtype, strides = tuple(x.shape), dtype_name(x.dtype, namespace_of(x)), adapter_of(x).strides(x)
    return View.contiguous(shape, dtype) if strides is None else View(shape, dtype, strides)


def operand_view(x: Any, number_dtype: str = "float64") -> View:
    """`view_of` an array, or the view of a number."""
    return View((), number_dtype, (), number=True) if is_number(x) else view_of(x)


def find_kernel(problem: Problem, like: Array) -> Callable[..., Any] | None:
    """The best kernel for `problem`, ready to launch on arrays of `like`'s framework.

    There is none for a problem with an empty array in it, so no kernel has to think of that.
    """
    if any(view and 0 in view.shape for view in (*problem.inputs, *problem.outputs)):
        return None
    adapter = adapter_of(like)
    for kernel in adapter.kernels():
        if isinstance(problem, kernel.solves) and kernel.refusal(problem) is None:
            return adapter.bind(problem, kernel.build(problem))
    return None
