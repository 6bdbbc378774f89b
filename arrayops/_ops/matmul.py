"""Matrix products of dense and quantized arrays."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from arrayops import _dispatch
from arrayops._arrays import (
    FLOATS,
    INTEGERS,
    Array,
    DType,
    Namespace,
    Shape,
    accumulator,
    broadcasts_to,
    dtype_name,
    float_name,
    itemsize,
    promote,
)
from arrayops._dispatch import Call, portable
from arrayops._indices import check_indices
from arrayops._operands import namespace_for
from arrayops._ops import products
from arrayops._ops.chunked import is_chunked
from arrayops._ops.decoding import dequantize
from arrayops._ops.elementwise import activation_key, as_activation
from arrayops._ops.products import Product
from arrayops._problems import Matmul, View, find_kernel, operand_view, view_of
from arrayops._quantized import QuantizedArray

PRECISIONS = ("full", "float16", "int8")
_LONG = 32  # Terms of a sum that fill a few vectors.
_FEW = 8  # Columns of a result that are too few for the lanes of a vector.


def matmul(
    x1: Array,
    x2: Array,
    /,
    *,
    scale: Array | float | None = None,
    bias: Array | float | None = None,
    activation: Callable[[Array], Array] | None = None,
    index: Array | int | None = None,
    precision: str = "full",
    dtype: DType = None,
) -> Array:
    """`activation(scale * (x1 @ x2) + bias)`, accumulated in float32 or wider and rounded once.

    Either operand may be quantized. Shapes follow the Array API's `matmul`.

    Args:
        scale: A number or a 0-d array.
        bias: Broadcasts to the result.
        activation: One of our unary functions, such as `silu`, or a `functools.partial` of one.
        index: Selects on axis 0 of the quantized operand, or else of `x2`: `matmul(x, w, index=i)` is
            `matmul(x, w[i])` with no copy. To route T tokens to k experts each, pass
            `x[:, None, None, :]` and an index of shape (T, k), which gives (T, k, 1, N).
        precision: Permission to round the operands. "full" gives none, "float16" allows float16, and
            "int8" allows 8-bit activations with a scale for each block.
        dtype: The result's. By default the operands' promote, and a quantized one takes the other's.

    Example:
        >>> q = ao.quantize(np.ones((64, 32), np.float32), "q4_0")
        >>> ao.matmul(np.ones(32, np.float16), q.mT, scale=0.5)[:2]
        array([16., 16.], dtype=float16)
    """
    options = precision, dtype, None if activation is None else activation_key(activation)
    try:
        return _dispatch.run(_plan, options, x1, x2, scale, bias, index)
    except IndexError:
        if index is not None:
            check_indices(index, (x1 if _weight_is_first(x1, x2) else x2).shape[0])
        raise


def check_precision(precision: str) -> None:
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {PRECISIONS}, not {precision!r}")


def _weight_is_first(x1: Array, x2: Array) -> bool:
    return isinstance(x1, QuantizedArray) and not isinstance(x2, QuantizedArray)


def _plan(
    precision: str, dtype: DType, activation: Any, x1: Array, x2: Array, scale: Any, bias: Any, index: Any
) -> Call:
    check_precision(precision)
    namespace_for(x2)
    xp = namespace_for(x1, x2, scale, bias, index)
    weight_first = _weight_is_first(x1, x2)
    batch, shape = _shapes(x1, x2, index, weight_first)
    formula = None if activation is None else as_activation(activation)
    product = Product(weight_first, batch, shape, *_dtypes(xp, x1, x2, dtype), formula)
    _check_epilogue(product, xp, scale, bias)

    def again(x1: Array, x2: Array, scale: Any, bias: Any, index: Any) -> Array:
        """With one quantized operand at most."""
        if isinstance(x1, QuantizedArray) and isinstance(x2, QuantizedArray):
            if index is None and x2.size < x1.size:
                x2 = dequantize(x2, dtype=product.accumulator)
            else:
                x1 = dequantize(x1, dtype=product.accumulator)
        bias = dequantize(bias) if isinstance(bias, QuantizedArray) else bias
        return _dispatch.run(_plan, (precision, product.dtype, activation), x1, x2, scale, bias, index)

    if isinstance(bias, QuantizedArray) or all(isinstance(x, QuantizedArray) for x in (x1, x2)):
        return again
    x, weight = (x2, x1) if weight_first else (x1, x2)
    if isinstance(weight, QuantizedArray) and weight._order is not None:
        stored = partial(_with_options, precision, activation)
        definition = portable(partial(products.permuted, product, stored), x)
    elif launch := _kernel(product, x1, x2, scale, bias, index, precision):
        return launch
    elif is_chunked(x):
        definition = partial(products.in_chunks, product, partial(_with_options, precision, activation))
    else:
        definition = portable(partial(products.definition, product), x)

    def checked(x1: Array, x2: Array, scale: Any, bias: Any, index: Any) -> Array:
        check_indices(index, (x1 if weight_first else x2).shape[0])
        return definition(x1, x2, scale, bias, index)

    return definition if index is None else checked


def _with_options(precision: str, activation: Any, activated: bool, dtype: str, *operands: Any) -> Array:
    return _dispatch.run(_plan, (precision, dtype, activation if activated else None), *operands)


def _kernel(
    product: Product, x1: Array, x2: Array, scale: Any, bias: Any, index: Any, precision: str
) -> Call | None:
    dense = not any(isinstance(x, QuantizedArray) for x in (x1, x2))
    if dense and index is None and _suits_swapping(x1, x2):
        product = replace(product, weight_first=True)  # Kernels stream the weight past a few rows.
    x, weight = (x2, x1) if product.weight_first else (x1, x2)
    launch = find_kernel(_problem(product, x, weight, scale, bias, index, precision), x)
    if launch is None or (dense and not product.weight_first):
        return launch
    if dense:
        return lambda weight, x, scale, bias, index: launch(x, weight, scale, bias, index)
    if product.weight_first:
        return lambda q, x, scale, bias, index: launch(x, *q._buffers, scale, bias, index)
    return lambda x, q, scale, bias, index: launch(x, *q._buffers, scale, bias, index)


def _suits_swapping(x1: Array, x2: Array) -> bool:
    """Whether `x2` has few columns, and long ones that are not better read in place."""
    if x1.ndim < 2 or x1.shape[-1] < _LONG or (x2.ndim > 1 and x2.shape[-1] > _FEW):
        return False
    view = view_of(x2)
    return bool(x1.shape[-2] > _FEW or view.strides[-min(2, x2.ndim)] != itemsize(view.dtype))


def _shapes(x1: Array, x2: Array, index: Any, weight_first: bool) -> tuple[Shape, Shape]:
    """The batch axes and the result's shape."""
    shapes = [tuple(x1.shape), tuple(x2.shape)]
    if index is not None:
        stack = shapes[not weight_first]
        if not _is_index(index):
            raise TypeError(f"index must be an integer or an array of integers, not {_kind(index)}")
        if len(stack) < 3:
            raise ValueError(f"index selects from a stack of matrices, not from shape {stack}")
        shapes[not weight_first] = (*getattr(index, "shape", ()), *stack[1:])
    a, b = shapes
    if not a or not b:
        raise ValueError(f"matmul needs operands of at least 1 dimension, not shapes {a} and {b}")
    if a[-1] != b[-2:][0]:
        fits = [
            name for name, s, other in (("x2", b, a[-1:]), ("x1", a, b[-2:][:1])) if _fits(name, s, other)
        ]
        hint = f"; did you mean `{fits[0]}.mT`?" if fits else ""
        raise ValueError(f"the inner sizes of shapes {a} and {b} differ{hint}")
    try:
        batch = np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise ValueError(f"the batch axes of shapes {a} and {b} do not broadcast") from None
    return batch, (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def _fits(name: str, shape: Shape, inner: Shape) -> bool:
    """Whether the operand's transpose has the `inner` size."""
    return len(shape) > 1 and shape[-1 if name == "x2" else -2] == inner[0]


def _kind(x: Any) -> str:
    return dtype_name(x.dtype, namespace_for(x)) if hasattr(x, "dtype") else type(x).__name__


def _is_index(index: Any) -> bool:
    return _kind(index) in INTEGERS or (isinstance(index, Integral) and not isinstance(index, bool))


def _dtypes(xp: Namespace, x1: Array, x2: Array, dtype: DType) -> tuple[str, str]:
    """The result's dtype and the accumulator's."""
    dense = [x for x in (x1, x2) if not isinstance(x, QuantizedArray)]
    names = [_kind(x) for x in dense or (x1, x2)]
    if len(dense) < 2 or all(name in FLOATS for name in names):
        for name in names:
            float_name(name, xp, "the other operand of a quantized array")
        result = promote(*names) if dtype is None else float_name(dtype, xp, "dtype")
        return result, accumulator(result, *names)
    common = dtype_name(xp.result_type(x1.dtype, x2.dtype), xp)
    result = common if dtype is None else dtype_name(dtype, xp)
    if "bool" in names or not np.can_cast(_standard(common), _standard(result), "same_kind"):
        raise TypeError(f"cannot multiply matrices of {names[0]} and {names[1]} to give {result}")
    if result in FLOATS:
        return result, accumulator(result, common)
    return result, np.result_type(_standard(common), result).name


def _standard(name: str) -> str:
    return "float32" if name == "bfloat16" else name


def _check_epilogue(product: Product, xp: Namespace, scale: Any, bias: Any) -> None:
    if product.activation and product.dtype not in FLOATS:
        raise TypeError(f"an activation needs a floating-point result, not {product.dtype}: pass `dtype`")
    for name, value in (("scale", scale), ("bias", bias)):
        if value is None:
            continue
        kind = _kind(value)
        real = kind in (*FLOATS, "float") and product.accumulator not in INTEGERS
        if not (real or kind in (*INTEGERS, "int") or product.accumulator.startswith("complex")):
            raise TypeError(f"{name} of type {kind} does not suit a result of {product.dtype}")
    if shape := tuple(getattr(scale, "shape", ())):
        raise ValueError(f"scale must be a number or a 0-d array, not of shape {shape}")
    shape = tuple(getattr(bias, "shape", ()))
    if not broadcasts_to(shape, product.shape):
        raise ValueError(f"bias of shape {shape} does not broadcast to the result's shape {product.shape}")


def _problem(
    product: Product, x: Array, weight: Array, scale: Any, bias: Any, index: Any, precision: str
) -> Matmul:
    def as_matrix(view: View, *, transposed: bool) -> View:
        """An operand with its inner axis last."""
        return view.insert(0) if len(view.shape) == 1 else view.mT if transposed else view

    def like_result(view: View) -> View:
        """`weight @ x` is the transpose of `x.mT @ weight.mT`, and a vector is one row or one channel."""
        view = view.insert(len(view.shape)) if weight.ndim == 1 else view
        return view.insert(len(view.shape) - 1) if x.ndim == 1 else view.mT if product.weight_first else view

    def over_batch(view: View, inner: int) -> View:
        view = view if index is not None else view.insert(0)
        view = view.insert(1, (1,) * (1 + len(product.batch) + inner - len(view.shape)))
        return view.broadcast_to((view.shape[0], *product.batch, *view.shape[-inner:]))

    if isinstance(weight, QuantizedArray):
        layout, buffers = weight._layout, tuple(over_batch(view_of(buffer), 3) for buffer in weight.buffers)
    else:
        layout, buffers = (
            None,
            (over_batch(as_matrix(view_of(weight), transposed=not product.weight_first), 2),),
        )
    rows = as_matrix(view_of(x), transposed=product.weight_first)
    result = View.contiguous(product.shape, product.dtype)
    return Matmul(
        x=rows.broadcast_to((*product.batch, *rows.shape[-2:])),
        layout=layout,
        weight=buffers,
        flipped=layout is not None and weight._transposed == product.weight_first,
        scale=None if scale is None else operand_view(scale),
        bias=None if bias is None else like_result(operand_view(bias).broadcast_to(product.shape)),
        index=None
        if index is None
        else _over_index(operand_view(index, "int64"), weight.ndim, product.batch),
        activation=product.activation,
        precision=precision,
        out=like_result(result),
        outputs=(result,),
    )


def _over_index(index: View, ndim: int, batch: Shape) -> View:
    """The index's axes come before the weight's other batch axes."""
    return index.insert(len(index.shape), (1,) * (ndim - 3)).broadcast_to(batch)
