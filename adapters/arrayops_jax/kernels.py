"""From the core's problems to our primitive. Broadcast axes reach it with a size of 1."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from arrayops.extend import (
    FLOATS,
    Array,
    Call,
    Decode,
    Fused,
    Kernel,
    Lookup,
    Matmul,
    View,
    check_indices,
    itemsize,
)
from arrayops_jax.adapter import inlined
from arrayops_jax.decoding import Rows
from arrayops_jax.formulas import Formulated
from arrayops_jax.primitive import apply
from arrayops_jax.product import Product


def _long_axes(view: View) -> list[int]:
    """Those that the array under the view has too, in its order."""
    axes = [axis for axis, n in enumerate(view.shape) if n > 1 and view.strides[axis]]
    return sorted(axes, key=lambda axis: -view.strides[axis])


def _rearranged(x: Array, order: Any, ndim: int, long: list[int]) -> Array:
    """`x`'s axes that are longer than 1, permuted, as the axes `long` of `ndim`. Shardings survive this."""
    x = lax.transpose(jnp.squeeze(x), tuple(map(int, order)))
    return lax.expand_dims(x, [axis for axis in range(ndim) if axis not in long])


def _viewed(x: Array | None, view: View | None) -> Array | None:
    if view is None:
        return None
    axes = _long_axes(view)
    return _rearranged(x, np.argsort(axes), len(view.shape), axes)


def _stored(result: Array, view: View, output: View) -> Array:
    """The inverse of `_viewed`."""
    axes = _long_axes(view)
    return _rearranged(result, np.argsort(np.argsort(axes)), len(output.shape), _long_axes(output))


def _real(x: Any) -> Any:
    """JAX refuses an integer that is past int32."""
    return float(x) if type(x) is int else x


def _matmul(problem: Matmul, kernel: str | None = None) -> Call:
    layout, (k, n) = problem.layout, (problem.x.shape[-1], problem.out.shape[-1])
    rows, columns = (k, n) if problem.flipped else (n, k)
    padding = (-rows % layout.rows, -columns % layout.scheme.span) if layout else (0, 0)
    op = Product(
        layout,
        padding,
        problem.flipped,
        problem.activation,
        problem.precision,
        problem.out.dtype,
        kernel=kernel,
    )

    def staged(*operands: Any) -> Array:
        (result,) = apply(op, *map(_viewed, operands, problem.inputs))
        return _stored(result, problem.out, problem.outputs[0])

    run = inlined(staged)

    def call(*operands: Any) -> Array:
        *arrays, scale, bias, index = operands
        if index is not None:
            check_indices(index, problem.weight[0].shape[0])
        return run(*arrays, _real(scale), _real(bias), index)

    return call if problem.scale or problem.bias or problem.index else run


def _refuse_matmul(problem: Matmul) -> str | None:
    dtypes = [problem.x.dtype, *([] if problem.layout else [problem.weight[0].dtype])]
    if problem.out.dtype in FLOATS and all(dtype in FLOATS for dtype in dtypes):
        return None
    whole = (
        "int" in problem.out.dtype
        and itemsize(problem.out.dtype) <= 4
        and not (problem.scale or problem.bias)
    )
    return (
        None if whole and all(itemsize(dtype) == 1 for dtype in dtypes) else "it multiplies floats or bytes"
    )


def _fused(problem: Fused, kernel: str | None = None) -> Call:
    numbers = tuple(bool(view and view.number) for view in problem.inputs)
    kinds = tuple((view.dtype, all(view.strides[axis] for axis in problem.axes)) for view in problem.results)
    op = Formulated(problem.formula, numbers, problem.axes, problem.accumulator, problem.dtype, kinds, kernel)

    def staged(*operands: Any) -> Any:
        results = apply(op, *map(_viewed, operands, problem.inputs))
        outputs = tuple(map(_stored, results, problem.results, problem.outputs))
        return outputs if len(outputs) > 1 else outputs[0]

    run = inlined(staged)
    return (lambda *operands: run(*map(_real, operands))) if any(numbers) else run


def _decode(problem: Decode, kernel: str | None = None) -> Call:
    layout = problem.layout
    padding = -problem.n % layout.rows, -problem.out.shape[-1] % layout.scheme.span
    op = Rows(layout, padding, problem.out.dtype, kernel)
    run = inlined(lambda *operands: _stored(apply(op, *operands)[0], problem.out, problem.outputs[0]))

    def call(*operands: Any) -> Array:
        check_indices(operands[-1], problem.n)
        return run(*operands)

    return call if problem.rows else run


def _lookup(problem: Lookup, kernel: str | None = None) -> Call:
    """`jnp.take` would check each code, which XLA takes for enough work to wake its threads."""
    return inlined(lambda table, codes: table[codes])


# Each program may also be built for one `kernel`.
KERNELS: list[Kernel[Any, Call]] = [
    Kernel("xla-matmul", Matmul, _refuse_matmul, _matmul),
    Kernel("xla-fused", Fused, lambda _: None, _fused),
    Kernel("xla-decode", Decode, lambda _: None, _decode),
    Kernel("xla-lookup", Lookup, lambda _: None, _lookup),
]
