"""An op's own checks and planning, on arrays that need not exist. Nothing is built or launched."""

import inspect
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from arrayops import _dispatch, _libraries
from arrayops._adapters import Adapter, Array, Call, Namespace, Shape
from arrayops._arrays import dtype_name, dtype_named, float_name, namespace_of, normalize_axis
from arrayops._ops import decoding, elementwise, indexing, reductions, rows
from arrayops._ops.fusing import broadcast
from arrayops._ops.matmul import matmul
from arrayops._problems import Problem
from arrayops._quantized import QuantizedArray

MAPS = tuple(
    getattr(elementwise, name) for name in ("sigmoid", "tanh", "erf", "relu", "leaky_relu", "silu", "gelu")
)
REDUCTIONS = reductions.sum, reductions.mean, reductions.max, reductions.min, reductions.logsumexp
ROWS = rows.softmax, rows.log_softmax, rows.exp_sum, rows.rms_norm, rows.layer_norm
OPS: tuple[Call, ...] = (
    *(matmul, *MAPS, elementwise.multiply, elementwise.lookup),
    *(*REDUCTIONS, *ROWS, decoding.dequantize, indexing.take),
)


def known_op(op: Any) -> Call:
    """One of `OPS`, out of any wrapper such as `jax.jit`."""
    function: Call = inspect.unwrap(op)
    if function not in OPS:
        names = ", ".join(known.__name__ for known in OPS)
        raise TypeError(f"op must be one of arrayops' functions {names}, not {op!r}")
    return function


@dataclass(frozen=True)
class Outline:
    """A dense array in C order, with no memory."""

    shape: Shape
    dtype: Any

    @property
    def ndim(self) -> int:
        return len(self.shape)


class _Nowhere(Adapter[Any]):
    def signature(self, x: Array) -> Hashable:
        return x.__class__, x.shape, x.dtype

    def place(self, x: Array) -> Hashable:
        return None


@cache
def _outline_type(xp: Namespace) -> type[Outline]:
    """Arrays are known by their types, so each library has one."""
    kind = type("array", (Outline,), {})
    _libraries._namespaces[kind], _libraries._adapters[kind] = xp, _Nowhere()
    return kind


def outline(xp: Namespace, shape: Shape, dtype: str) -> Array:
    return _outline_type(xp)(shape, dtype_named(dtype, xp))


class Entry(NamedTuple):
    """What an op hands to `run`."""

    planner: Callable[..., Call]
    options: tuple[Hashable, ...]
    operands: tuple[Any, ...]


@dataclass(eq=False)
class Sketch:
    """The route that a call takes, and its results. An op with no `problem` has only its definition."""

    op: Call
    xp: Namespace
    options: dict[str, Any]
    entry: Entry | None = None
    problem: Problem | None = None
    results: list[Array] = field(default_factory=list)

    @property
    def operands(self) -> tuple[Any, ...]:
        assert self.entry
        return self.entry.operands

    def find_kernel(self, problem: Problem, like: Array) -> Call:
        self.problem = problem
        outputs = [outline(self.xp, view.shape, view.dtype) for view in problem.outputs]
        return lambda *_: outputs[0] if len(outputs) == 1 else tuple(outputs)

    def run(self, planner: Callable[..., Call], options: tuple[Hashable, ...], *operands: Any) -> Any:
        self.entry, self.problem = self.entry or Entry(planner, options, operands), None
        operands = tuple(map(self._as_kernels_see, operands))
        call = planner(*options, *operands)
        converts = any(isinstance(x, QuantizedArray | np.generic) for x in operands)
        if self.problem or (converts and self.op is not indexing.take):
            return call(*operands)  # It comes back here, or to the function from `find_kernel`.
        return outline(self.xp, *self._standard_result(*operands))

    def _as_kernels_see(self, x: Any) -> Any:
        """With columns in their stored order, and a host weight beside the arrays that borrow it."""
        if isinstance(x, np.generic) and self.op is indexing.take:
            return outline(self.xp, (), x.dtype.name)
        if not isinstance(x, QuantizedArray):
            return x
        if isinstance(x.buffers[0], np.ndarray) and self._lends():
            return x._with([outline(self.xp, buffer.shape, "uint8") for buffer in x._tiles])
        return x._ordered(None) if len(x.buffers) > len(x._tiles) else x

    def _lends(self) -> bool:
        dense = [x for x in self.operands if hasattr(x, "dtype") and not isinstance(x, QuantizedArray)]
        return any(isinstance(x, Outline) or _libraries.adapter_of(x).takes_host_weights(x) for x in dense)

    def _standard_result(self, x: Any, *others: Any) -> tuple[Shape, str]:
        """Of a call that is left to the library's own function, by the rules of the standard."""
        xp, axis, dtype = self.xp, self.options.get("axis"), self.options.get("dtype")
        if self.op is elementwise.multiply:
            kinds = (getattr(factor, "dtype", factor) for factor in (x, *others))
            return broadcast(x1=x, x2=others[0]), dtype_name(xp.result_type(*kinds), xp)
        shape, name = tuple(x.shape), dtype_name(x.dtype if dtype is None else dtype, xp)
        if self.op is elementwise.lookup:
            shape = tuple(others[0].shape)
        elif self.op is indexing.take:
            axis = normalize_axis(axis or 0, x.ndim)
            shape = (*shape[:axis], *others[0].shape, *shape[axis + 1 :])
        elif self.op in REDUCTIONS:
            axes, keep = reductions.normalize_axes(axis, x.ndim), self.options.get("keepdims")
            shape = tuple(1 if i in axes else n for i, n in enumerate(shape) if keep or i not in axes)
            if self.op is reductions.sum and dtype is None and "complex" not in name:
                info = xp.__array_namespace_info__()
                signed = dtype_name(info.default_dtypes()["integral"], xp)
                name = f"u{signed}" if name.startswith("u") and f"u{signed}" in info.dtypes() else signed
        return shape, name


def _plan_cast(dtype: Any, x: Array) -> Call:
    xp = namespace_of(x)
    if dtype is not None:
        float_name(dtype, xp, "dtype")
    return lambda x: decoding.dequantize(x, dtype=dtype)


def sketch(op: Call, xp: Namespace, *args: Any, **options: Any) -> Sketch:
    """It raises what the call would, short of errors in values."""
    route = Sketch(op, xp, options)
    with _dispatch.following(route):
        if op is decoding.dequantize and not isinstance(args[0], QuantizedArray):  # This is not dispatched.
            result = route.run(_plan_cast, (options.get("dtype"),), *args)
        else:
            result = op(*args, **options)
    route.results = list(result) if isinstance(result, tuple) else [result]
    return route
