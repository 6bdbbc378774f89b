"""Which kernels and layouts there are. A filter asks each kernel's own refusal about some typical calls."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np

from arrayops._adapters import Kernel
from arrayops._arrays import FLOATS, INTEGERS, Array, DType, Namespace, Shape, namespace_of
from arrayops._dispatch import Call
from arrayops._formats import FORMATS, PACKED, Format, Scheme, find_format
from arrayops._formats.format import label
from arrayops._formats.layout import Layout, tiled
from arrayops._libraries import adapter_for, adapters_in_use
from arrayops._ops.decoding import dequantize
from arrayops._ops.elementwise import lookup, multiply
from arrayops._ops.indexing import take
from arrayops._ops.matmul import PRECISIONS, check_precision, matmul
from arrayops._ops.rows import exp_sum
from arrayops._plans.choosing import PORTABLE
from arrayops._plans.sketching import OPS, known_op, outline, sketch
from arrayops._plans.specs import name_of
from arrayops._problems import Problem
from arrayops._quantized import QuantizedArray

_ROWS = (1, 4096)
_SIDE = 1024  # Of a weight,
_THIN = 16  # and of a small dense one.
_LONG = 1 << 16  # A row that is worth a kernel to any adapter.


def kernels(
    op: Call | None = None,
    /,
    *,
    format: str | Scheme | None = None,
    dtype: DType = None,
    precision: str | None = None,
    xp: Namespace = None,
) -> tuple[str, ...]:
    """The names that `plan` can force, in order of preference. The last is "portable", the op's definition.

    Args:
        op: Only those that run this function, such as `matmul`.
        format: Only those that read it.
        dtype: Only those for dense operands of this dtype, or that decode to it.
        precision: Only those that round no more than this allows.
        xp: Only this library's, on its default device. Otherwise those of each library that is imported.
    """
    if precision is not None:
        check_precision(precision)
    ops = (known_op(op),) if op is not None else OPS if format is None else (matmul, dequantize, take)
    chosen, name = None if format is None else _format(format), None if dtype is None else name_of(dtype)
    adapters = adapters_in_use() if xp is None else [adapter_for(xp)]
    found = [kernel for adapter in adapters for kernel in adapter.choices(None)]
    if any(condition is not None for condition in (op, format, dtype, precision)):
        problems = [problem for each in ops for problem in _problems(each, chosen, name, precision)]
        found = [kernel for kernel in found if _suits(kernel, problems)]
    return (*dict.fromkeys(kernel.name for kernel in found), PORTABLE)


def _suits(kernel: Kernel[Any, Any], problems: list[Problem]) -> bool:
    """A kernel that takes no typical call at all cannot be told apart, and so passes for its whole kind."""

    def takes_any(problems: Iterable[Problem]) -> bool:
        return any(isinstance(p, kernel.solves) and kernel.refusal(p) is None for p in problems)

    if not any(isinstance(problem, kernel.solves) for problem in problems):
        return False
    return takes_any(problems) or not takes_any(p for op in OPS for p in _problems(op, None, None, None))


def layouts(format: str | Scheme, /) -> tuple[str, ...]:
    """The names of the orders in memory that an array of this format can have."""
    return (_layout(_format(format)).name,)


def _format(format: str | Scheme) -> Format:
    """What `pack` makes has a dtype's name."""
    return (isinstance(format, str) and PACKED.get(format.lower())) or find_format(format)


def _layout(format: Format) -> Layout:
    return tiled(format.blocks.layout.scheme if format.blocks else format.scheme.stored(_SIDE))


def _dense(shape: Shape, dtype: str) -> Array:
    return outline(namespace_of(np.empty(0)), shape, dtype)


def _weight(format: Format, dtype: str) -> QuantizedArray:
    layout, shape = _layout(format), (_SIDE, _SIDE)
    buffers = [_dense(each, "uint8") for each in layout.shapes(shape)]
    return QuantizedArray(buffers, layout, shape, label=label(format.name, format.scheme), dtype=dtype)


@lru_cache(maxsize=256)
def _problems(op: Call, format: Format | None, dtype: str | None, precision: str | None) -> list[Problem]:
    found = []
    for name in (dtype,) if dtype else (*FLOATS, "int8", "uint8"):
        for args, options in _calls(op, format, name, precision):
            with suppress(TypeError):  # The op does not take this dtype.
                found.append(sketch(op, namespace_of(np.empty(0)), *args, **options).problem)
    return [problem for problem in found if problem]


def _calls(
    op: Call, format: Format | None, dtype: str, precision: str | None
) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    formats = [format] if format else [*FORMATS.values(), *PACKED.values()]
    weights = (_weight(each, dtype) for each in formats if dtype in FLOATS)
    if op is matmul:
        dense = [] if format else [_dense((side, side), dtype) for side in (_SIDE, _THIN)]
        operands = [*(q.mT for q in weights), *dense]
        result = "int32" if dtype in INTEGERS and dtype.endswith("8") else None
        for w, rows, each in product(operands, _ROWS, [precision] if precision else PRECISIONS):
            yield (_dense((rows, w.shape[0]), dtype), w), {"precision": each, "dtype": result}
    elif op is dequantize:
        yield from (((q,), {}) for q in weights)
    elif op is take:
        yield from (((q, _dense((rows,), "int32")), {"axis": 0}) for q, rows in product(weights, _ROWS))
    elif op is lookup:
        yield (_dense((256,), dtype), _dense((_LONG,), "uint8")), {}
    else:
        for shape in ((1, _SIDE), (_SIDE, _LONG)):
            yield (_dense(shape, dtype),) * (2 if op in (multiply, exp_sum) else 1), {}
