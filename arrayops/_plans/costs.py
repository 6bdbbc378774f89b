"""What a call costs, and how far off its result may be."""

from math import prod
from typing import Any

from arrayops._arrays import DTYPES, dtype_of, itemsize
from arrayops._plans.sketching import Sketch
from arrayops._plans.specs import form_of
from arrayops._problems import Fused, Matmul
from arrayops._quantized import QuantizedArray

_DENSE = {"float64": 1e-14, "float32": 2e-6, "float16": 1e-3, "bfloat16": 8e-3}
_MATMUL = {
    "full": _DENSE | {"float64": 1e-13, "float32": 1e-5},
    "float16": _DENSE | {"float64": 1e-3, "float32": 1e-3},
    "int8": dict.fromkeys(_DENSE, 1e-2) | {"bfloat16": 1.5e-2},
}
_ULP = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
_ULPS = {"float64": 8, "float32": 4, "float16": 1, "bfloat16": 1}
_PARTS = {"complex64": "float32", "complex128": "float64"}
_SELECTING = ("max", "min", "relu", "lookup", "take", "dequantize")


def flops(call: Sketch) -> int:
    """2·M·N·K for each product of matrices. Other ops count one for each element that they compute with."""
    problem = call.problem
    if isinstance(problem, Matmul):
        return 2 * prod(problem.out.shape) * problem.x.shape[-1]
    if isinstance(problem, Fused):
        return prod(problem.results[0].shape)
    name, x = call.op.__name__, call.operands[0]
    if name == "lookup" or (name in ("take", "dequantize") and not isinstance(x, QuantizedArray)):
        return 0
    return int(prod((x if name in ("sum", "mean", "max", "min") else call.results[0]).shape))


def nbytes(call: Sketch) -> int:
    """Each operand read once and each result written once. Of an indexed array, only what is chosen."""
    operands, problem = call.operands, call.problem
    sizes = [_size(x) for x in (*operands, *call.results)]
    if isinstance(problem, Matmul) and problem.index:
        at = int(isinstance(operands[1], QuantizedArray) or not isinstance(operands[0], QuantizedArray))
        count = operands[at].shape[0]
        sizes[at] = sizes[at] * min(count, prod(getattr(operands[-1], "shape", ()))) // max(1, count)
    elif call.op.__name__ == "take":
        count = prod(operands[0].shape)
        sizes[0] = sizes[0] * min(count, prod(call.results[0].shape)) // max(1, count)
    return sum(sizes)


def _size(x: Any) -> int:
    if isinstance(x, QuantizedArray):
        return x.nbytes
    if (name := form_of(x).dtype) is None:
        return 0
    return int(prod(x.shape) * (itemsize(name) if name in DTYPES else x.dtype.itemsize))


def error_bound(call: Sketch) -> float:
    """The relative error that the op promises, against float64 arithmetic on the decoded operands."""
    name, result, x = call.op.__name__, dtype_of(call.results[0]), call.operands[0]
    real = _PARTS.get(result, result)
    if real not in _DENSE:
        return 0.0
    if isinstance(call.problem, Matmul):
        return _MATMUL[call.problem.precision][real]
    if name in _SELECTING:
        decoded = isinstance(x, QuantizedArray)
        source = (x._layout.scheme.floats or "float32") if decoded else dtype_of(x)
        exact = result == source or (real in ("float32", "float64") and _ULP.get(source, 0) > _ULP[real])
        return 0.0 if exact else _ULP[real] / 2
    return _ULPS[real] * _ULP[real] if name in ("sigmoid", "tanh", "erf") and real == result else _DENSE[real]
