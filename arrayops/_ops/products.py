"""Products with no kernel of their own: the portable definition, and weights with permuted columns."""

from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

from arrayops._arrays import INTEGERS, Array, Shape, along, cast, is_number, known, namespace_of, runs_of
from arrayops._dispatch import Call
from arrayops._formulas import Activation
from arrayops._indices import blank, gather, in_range
from arrayops._ops import chunked, reductions
from arrayops._ops.decoding import dequantize, slabs
from arrayops._ops.fusing import ArrayMaths
from arrayops._ops.permuting import in_order, inverse
from arrayops._quantized import QuantizedArray

_THIN = 64  # Rows or columns below which BLAS may not block a product.
_SHORT_SUM = 2048  # Terms that BLAS's few chains of float32 additions sum within the error bound.


@dataclass(frozen=True)
class Product:
    """A checked call. The weight is the operand that `index` selects from."""

    weight_first: bool
    batch: Shape
    shape: Shape
    dtype: str
    accumulator: str
    activation: Activation | None


def definition(product: Product, x1: Array, x2: Array, scale: Any, bias: Any, index: Any) -> Array:
    x, weight = (x2, x1) if product.weight_first else (x1, x2)
    xp, wide = namespace_of(x), product.accumulator
    valid = None
    if index is not None and known(index) is None:
        index, valid = in_range(index, weight.shape[0])
    if isinstance(weight, QuantizedArray):
        result = _by_slabs(cast(x, wide), weight, index, product)
    else:
        result = _in_short_sums(cast(x, wide), cast(_select(weight, index), wide))
    result = _finished(product, result, scale, bias)
    if valid is not None:
        result = blank(result, valid, weight.ndim - 2 + (x.ndim > 1))
    return cast(xp.asarray(result), product.dtype)


def in_chunks(
    product: Product, matmul: Call, x1: Array, x2: Array, scale: Any, bias: Any, index: Any
) -> Array:
    """For lazy arrays in chunks, each of which gets the `matmul` that `permuted` describes."""
    (x, weight), valid = (x2, x1) if product.weight_first else (x1, x2), None
    if is_number(index):
        weight, index = weight[int(index), ...], None
    elif index is not None:
        index, valid = in_range(index, weight.shape[0])
    form, wide = (product.weight_first, product.shape), product.accumulator
    if chunked.sums_across_chunks(x1, x2):
        terms = chunked.product(
            partial(matmul, False, wide), *form, wide, x, weight, None, None, index, terms=True
        )
        y = cast(_finished(product, reductions.sum(terms, axis=-1, dtype=wide), scale, bias), product.dtype)
    else:
        y = chunked.product(
            partial(matmul, True, product.dtype), *form, product.dtype, x, weight, scale, bias, index
        )
    return y if valid is None else blank(y, valid, weight.ndim - 2 + (x.ndim > 1))


def _finished(product: Product, y: Array, scale: Any, bias: Any) -> Array:
    if scale is not None:
        y = y * _widen(scale, product.accumulator)
    if bias is not None:
        y = y + _widen(bias, product.accumulator)
    return product.activation(ArrayMaths(y, product.dtype), y) if product.activation else y


def _in_short_sums(a: Array, b: Array) -> Array:
    """`a @ b`. BLAS cuts the sums of a large product into blocks, but adds a thin one's terms one by one."""
    k, inner = a.shape[-1], max(0, b.ndim - 2)
    thin = min(a.ndim, b.ndim) == 1 or min(a.shape[-2], b.shape[-1]) < _THIN
    step = _SHORT_SUM if thin and a.dtype == namespace_of(a).float32 else k
    if k <= step:
        return a @ b
    return sum(a[..., part] @ b[along(inner, part)] for part in runs_of(k, step))


def _select(stack: Array, index: Any) -> Array:
    if index is None:
        return stack
    return stack[int(index), ...] if is_number(index) else gather(stack, index, 0)


def _widen(x: Any, dtype: str) -> Any:
    if is_number(x):
        return int(x) if dtype in INTEGERS else float(x)
    return cast(x, dtype)


def _by_slabs(x: Array, q: QuantizedArray, index: Any, product: Product) -> Array:
    """Decode and multiply a few stored rows at a time, so that the dense weight never exists."""
    xp, vector = namespace_of(x), x.ndim == 1
    if vector:
        x = x[None, :]
    elif product.weight_first:
        x = xp.matrix_transpose(x)
    if is_number(index):
        q, index = q._with([_select(buffer, index) for buffer in q.buffers]), None
    copies = 1 if index is None else -(-prod(index.shape) // max(1, len(q)))
    pieces = (
        (rows, dequantize(slab._with([_select(b, index) for b in slab.buffers]), dtype=product.accumulator))
        for rows, slab in slabs(q, copies)
    )
    if q._transposed != product.weight_first:
        result = xp.concat([_in_short_sums(x, xp.matrix_transpose(values)) for _, values in pieces], axis=-1)
    else:
        result = sum(_in_short_sums(x[..., rows], values) for rows, values in pieces)
    if vector:
        return result[..., 0, :]
    return xp.matrix_transpose(result) if product.weight_first else result


def permuted(
    product: Product, matmul: Call, x1: Array, x2: Array, scale: Any, bias: Any, index: Any
) -> Array:
    """By `matmul` of the stored columns, after rearranging `x` or before rearranging the result.

    `matmul` takes whether to activate, the result's dtype, and the operands.
    """
    x, q = (x2, x1) if product.weight_first else (x1, x2)
    inner, order = min(2, x.ndim), q._order
    if index is not None:
        order = _select(order, index if is_number(index) else in_range(index, len(q))[0])
    axis = -inner if product.weight_first else -1

    def stored(x: Array, finished: bool = False) -> Array:
        operands = (q._ordered(None), x) if product.weight_first else (x, q._ordered(None))
        if finished:
            return matmul(True, product.dtype, *operands, scale, bias, index)
        return matmul(False, product.accumulator, *operands, None, None, index)

    if q._transposed == product.weight_first:
        y = in_order(stored(x), inverse(order), axis, inner)
    elif inner == 1 < order.ndim:  # The vector becomes a row of its own for each matrix.
        unit = -1 if product.weight_first else -2
        y = stored(in_order(x, order, -1, 1)[along(unit, None)])[along(unit, 0)]
    else:
        return stored(in_order(x, order, axis, inner), finished=True)
    return cast(_finished(product, y, scale, bias), product.dtype)
