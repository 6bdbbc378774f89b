"""An op as a custom call of a CPU kernel."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from arrayops.extend import View, first_kernel
from arrayops_jax import ffi
from arrayops_jax.op import Op
from arrayops_kernels.cpu import KERNELS


def custom_call(context: Any, op: Op, types: Sequence[Any], values: Sequence[Any]) -> Any:
    """The call's results, or None if no kernel suits."""
    if not all(isinstance(n, int) for kind in context.avals_in for n in kind.shape):
        return None  # An exported function may have symbolic sizes.
    views, layouts = list[View | None](), []
    for i, (kind, value) in enumerate(zip(types, values, strict=True)):
        if kind is None:
            views.append(None)
            continue
        order = _order_in_memory(value) if i in op.strided else list(range(kind.ndim))
        stored = View.contiguous(tuple(kind.shape[axis] for axis in order), kind.dtype.name)
        views.append(
            View(kind.shape, stored.dtype, tuple(stored.strides[order.index(a)] for a in range(kind.ndim)))
        )
        layouts.append(order[::-1])
    problem = op.problem(
        views, tuple(View.contiguous(kind.shape, kind.dtype.name) for kind in context.avals_out)
    )
    if problem is None or first_kernel(KERNELS, problem) is None:
        return None
    target, key, description = ffi.prepare(problem)
    lower = jax.ffi.ffi_lowering(target, operand_layouts=layouts)
    return lower(
        context, *(value for value in values if value is not None), key=np.int64(key), problem=description
    )


def _order_in_memory(value: Any) -> list[int]:
    """The axes from the longest stride down, if transposes are to move nothing."""
    shape, source = value.type.shape, getattr(value.owner, "operation", None)
    name, long = getattr(source, "name", None), [axis for axis, n in enumerate(shape) if n > 1]
    if name not in ("stablehlo.transpose", "stablehlo.reshape", "stablehlo.broadcast_in_dim"):
        return list(range(len(shape)))
    assert source is not None
    before = source.operands[0]
    if name == "stablehlo.transpose":
        permutation = list(source.attributes["permutation"])
        return [permutation.index(axis) for axis in _order_in_memory(before)]
    long_before = [axis for axis, n in enumerate(before.type.shape) if n > 1]
    if [before.type.shape[axis] for axis in long_before] != [shape[axis] for axis in long]:
        return list(range(len(shape)))
    moved = (long[long_before.index(axis)] for axis in _order_in_memory(before) if axis in long_before)
    return [next(moved) if axis in long else axis for axis in range(len(shape))]
