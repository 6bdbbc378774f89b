"""Adapters and kernels: how a framework offers faster ways to the portable answers."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeAlias, TypeVar

import array_api_compat
import numpy as np

from arrayops._storage import Chunks, Memory

if TYPE_CHECKING:
    from arrayops._problems import Problem
    from arrayops._quantized import QuantizedArray

Array: TypeAlias = Any
Call: TypeAlias = Callable[..., Any]
Namespace: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]

P = TypeVar("P", bound="Problem")
ProgramT = TypeVar("ProgramT")

_ANYWHERE = nullcontext()


@dataclass(frozen=True)
class Kernel(Generic[P, ProgramT]):
    """One way to solve one kind of problem.

    Attributes:
        refusal: Why the kernel cannot solve a problem, or None if it can.
        build: The program that solves a problem. Only the adapter looks inside it.
        error: Its relative error on a problem, where that is known to be past the op's bound.
    """

    name: str
    solves: type[P]
    refusal: Callable[[P], str | None]
    build: Callable[[P], ProgramT]
    error: Callable[[P], float] | None = None


def is_empty(problem: "Problem") -> bool:
    return any(view and 0 in view.shape for view in (*problem.inputs, *problem.outputs))


def first_kernel(
    kernels: Sequence[Kernel[Any, ProgramT]], problem: "Problem"
) -> Kernel[Any, ProgramT] | None:
    """The first that accepts. None is offered an empty array, so no kernel has to think of that."""
    if is_empty(problem):
        return None
    return next((k for k in kernels if isinstance(problem, k.solves) and k.refusal(problem) is None), None)


class Dispatcher(NamedTuple):
    """The parts of a call, for an adapter that can put together a key more quickly than Python can.

    Attributes:
        dispatch: `(planner, options, *operands)`, for any operands.
        plans: Calls, by key. A key covers the planner, the options and each operand's signature.
        plan: `(key, planner, options, *operands)` gives the call for a new key, and keeps it.
        quantized: The type whose signature is its integer attribute `_signature`.
    """

    dispatch: Call
    plans: dict[Hashable, Call]
    plan: Callable[..., Call]
    quantized: type


class Adapter(Generic[ProgramT]):
    """Allocates and launches for one framework. As it stands, it suits any Array API library.

    An instance is found through the entry point group `arrayops.adapters`, under the name of the
    framework's top-level module. It is loaded once that module is imported and arrayops is in use.

    Attributes:
        fuses: Whether `stage` compiles, so that a definition need not work in pieces that fit a cache.
        piece: Otherwise, how many times a CPU's cache those pieces should be.
        splice: If given, `(target, source, starts)` gives `target` with a block of the same dtype and rank
            written at `starts`, or unchanged if it does not fit there. It is needed for traced positions.
        memory: If given, quantized rows move in one pass.
        chunks: If given, ops run chunk by chunk, on the kernels of the chunks' library.
    """

    fuses = False
    piece = 1
    splice: Call | None = None
    memory: Memory | None = None
    chunks: Chunks | None = None

    # Where the framework strays from the standard

    def repairs(self) -> dict[str, Any]:
        """Members that its namespace lacks or gets wrong, by name."""
        return {}

    def index(self, x: Array, key: Any) -> Array:
        return x[key]

    def is_writeable(self, x: Array) -> bool:
        return bool(array_api_compat.is_writeable_array(x))

    def write(self, target: Array, key: Any, values: Any) -> Array:
        """`target` with `values` at `key`: itself if it is writeable, and otherwise a copy."""
        if self.is_writeable(target):
            target[key] = values
            return target
        from array_api_extra import at  # Only immutable arrays pay for this import.

        return at(target, key).set(values, copy=True)

    # Running

    def kernels(self, like: Array) -> Sequence[Kernel[Any, ProgramT]]:
        """The kernels for arrays beside `like`, or on the default device if it is None, the best first."""
        return ()

    def choices(self, like: Array) -> Sequence[Kernel[Any, ProgramT]]:
        """The kernels that a plan shows and can force. They differ where a program makes a later choice."""
        return self.kernels(like)

    def bind(self, problem: "Problem", program: ProgramT, like: Array) -> Call:
        """A function from the problem's inputs to its output, or to a tuple if there are several.

        It raises IndexError where an index that is a number, or `known`, is out of range.
        """
        raise NotImplementedError(f"{type(self).__name__} has kernels, and so needs `bind`")

    def stage(self, definition: Call) -> Call:
        """A portable definition, as the framework runs it best. It may get its numbers as 0-d arrays."""
        return definition

    def shortcut(self, dispatcher: Dispatcher) -> Call | None:
        """A quicker `dispatcher.dispatch`. It is asked for after each new plan, until there is one."""
        return None

    def forget(self) -> None:
        """Drop any programs that were built for another number of threads."""

    # What a plan knows of an array

    def signature(self, x: Array) -> Hashable:
        """All that a plan may assume about `x`. Each call computes this, so it must be quick."""
        return x.__class__, x.shape, x.dtype, array_api_compat.device(x)

    def strides(self, x: Array) -> Shape | None:
        """The strides in bytes that a kernel sees, or None for C order."""
        return None

    def is_aligned(self, x: Array) -> bool:
        """For `View.aligned`."""
        return True

    def readable(self, x: Array) -> Array:
        """`x` itself if kernels can read it as it lies, or else a copy that they can."""
        return x

    def known(self, x: Array, *, wait: bool = False) -> Array | None:
        """`x` as an array whose values can be looked at now, or None. Only `wait` may stall a device."""
        return None if array_api_compat.is_lazy_array(x) else x

    def is_weak(self, x: Array) -> bool:
        """Whether `x` stands for a Python number, and so has no say in a result's dtype."""
        return False

    # Where arrays are

    def devices(self) -> Sequence[str]:
        """A few words on each device that the framework sees, for `arrayops info`."""
        return ()

    def place(self, x: Array) -> Hashable:
        """What must be equal among operands, or None for an array that goes where the others are."""
        device: Hashable = array_api_compat.device(x)
        return device

    def constant(self, values: Any, xp: Namespace, like: Array) -> Array:
        """Host `values` beside the array `like`."""
        return xp.asarray(values, device=array_api_compat.device(like))

    def takes_host_weights(self, x: Array) -> bool:
        """Whether a quantized NumPy array may meet `x`, as a constant."""
        return False

    def beside(self, x: Array) -> AbstractContextManager[None]:
        """A context in which the framework's own functions work on `x`'s device."""
        return _ANYWHERE

    def owns(self, device: Any) -> bool:
        """Whether `device` is of a type that names this framework."""
        return False

    def to_host(self, x: Array) -> np.ndarray:
        return np.from_dlpack(x, device="cpu")

    def export(self, x: Array) -> Array | None:
        """`x` or a compact copy, if DLPack can lend it from one CUDA device. It is called `beside` `x`."""
        return None

    def borrow(self, x: Array) -> Array | None:
        """An array on the memory of what another adapter has exported, or None if there is no way."""
        return None

    def put(self, x: Array, xp: Namespace, device: Any) -> Array:
        """A NumPy array or one of the framework's own on `device`, or where it is or by default if None."""
        return xp.asarray(x) if device is None else xp.asarray(x, device=device)

    def buffer_devices(self, q: "QuantizedArray", device: Any) -> Sequence[Any]:
        """Where each buffer goes when `q` is put on `device`."""
        return [device] * len(q.buffers)

    def unsharded(self, x: Array, axis: int) -> Array:
        """`x` with all of `axis` on each device, if the framework would not gather along it otherwise."""
        return x

    def logical_device(self, q: "QuantizedArray") -> Any:
        """The inverse of `buffer_devices`."""
        return array_api_compat.device(q.buffers[0])

    def adopt(self, buffer: Array) -> Array:
        """`buffer`, or a copy that suits a quantized array. Its last two axes must come out contiguous."""
        return buffer
