"""An op as a custom call of a kernel.

XLA copies a slice or a transpose before it hands one to a custom call. Kernels take strides, so the call
gets the array that such an operand was made from instead.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from arrayops.extend import View, itemsize
from arrayops_jax import ffi, gpu
from arrayops_jax.description import Request
from arrayops_jax.op import Op
from arrayops_kernels.cpu import KERNELS
from arrayops_kernels.cuda.program import VECTOR


class _Source(NamedTuple):
    """An operand as a view of the MLIR value `whole`, from `offset` bytes in."""

    whole: Any
    offset: int
    view: View


def custom_call(platform: str, context: Any, op: Op, types: Sequence[Any], values: Sequence[Any]) -> Any:
    """The call's results, or None if no kernel suits."""
    if not all(isinstance(n, int) for kind in context.avals_in for n in kind.shape):
        return None  # An exported function may have symbolic sizes.
    sources = [
        None if kind is None else _best_source(value, kind.dtype.name, i in op.strided)
        for i, (kind, value) in enumerate(zip(types, values, strict=True))
    ]
    outputs = tuple(View.contiguous(kind.shape, kind.dtype.name) for kind in context.avals_out)
    problem = op.problem([source and source.view for source in sources], outputs)
    offsets = tuple(source.offset if source else 0 for source in sources)
    place = _on_cpu if platform == "cpu" else gpu.request_for
    if problem is None or not (found := place(Request(problem, offsets, kernel=op.kernel))):
        return None
    (target, key, description), wholes = ffi.prepare(*found), [source.whole for source in sources if source]
    if scratch := found[0].scratch:
        context = context.replace(avals_out=[*context.avals_out, jax.core.ShapedArray((scratch,), np.uint8)])
    lower = jax.ffi.ffi_lowering(target, operand_layouts=[range(whole.type.rank)[::-1] for whole in wholes])
    return lower(context, *wholes, key=np.int64(key), problem=description)[: len(outputs)]


def _on_cpu(request: Request) -> tuple[Request, int] | None:
    return (request, 0) if request.solver(KERNELS) else None


def _as_it_is(value: Any, dtype: str) -> _Source:
    return _Source(value, 0, View.contiguous(tuple(value.type.shape), dtype))


def _best_source(value: Any, dtype: str, either_order: bool) -> _Source:
    """Kernels are fast along adjacent elements. Bytes may be tiles, whose last two axes must be adjacent."""
    source, plain = _source(value, dtype), _as_it_is(value, dtype)
    shape, strides = source.view.shape, source.view.strides
    long = [axis for axis, n in enumerate(shape) if n > 1]
    if either_order:
        suits = itemsize(dtype) in [strides[axis] for axis in long[-2:]]
    else:
        suits = all(
            strides[axis] == plain.view.strides[axis] for axis in long[-2 if dtype == "uint8" else -1 :]
        )
    tidy = tuple(strides[axis] if axis in long else step for axis, step in enumerate(plain.view.strides))
    return (
        source._replace(view=source.view._replace(strides=tidy, aligned=source.offset % VECTOR == 0))
        if suits
        else plain
    )


def _source(value: Any, dtype: str) -> _Source:
    shape, maker = tuple(value.type.shape), getattr(value.owner, "operation", None)
    name = maker.name.removeprefix("stablehlo.") if maker else None
    if maker is None or name not in ("transpose", "slice", "reshape", "broadcast_in_dim"):
        return _as_it_is(value, dtype)
    whole, offset, before = _source(maker.operands[0], dtype)
    if name == "transpose":
        strides = [before.strides[axis] for axis in maker.attributes["permutation"]]
    elif name == "slice":
        offset += sum(
            i * step for i, step in zip(maker.attributes["start_indices"], before.strides, strict=True)
        )
        strides = [n * step for n, step in zip(maker.attributes["strides"], before.strides, strict=True)]
    else:  # Only axes of size 1 may come or go.
        long = [(n, step) for n, step in zip(before.shape, before.strides, strict=True) if n > 1]
        places = list(maker.attributes["broadcast_dimensions"]) if name == "broadcast_in_dim" else []
        if [n for n, _ in long] != [n for n in shape if n > 1] or places != sorted(places):
            return _as_it_is(value, dtype)
        strides = [long.pop(0)[1] if n > 1 else 0 for n in shape]
    return _Source(whole, offset, View(shape, dtype, tuple(strides)))
