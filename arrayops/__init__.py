"""Inference ops for any Array API library, with fast products of quantized weights: `x @ q.mT`."""

from arrayops._formats import Scheme, formats
from arrayops._io import FormatError, load, save
from arrayops._namespace import array_namespace
from arrayops._ops.assigning import assign
from arrayops._ops.decoding import dequantize
from arrayops._ops.elementwise import erf, gelu, leaky_relu, lookup, multiply, relu, sigmoid, silu, tanh
from arrayops._ops.encoding import quantize
from arrayops._ops.indexing import take
from arrayops._ops.joining import concat, split, stack, tile
from arrayops._ops.matmul import matmul
from arrayops._ops.moving import to_device
from arrayops._ops.packing import from_bytes, pack
from arrayops._ops.parts import from_parts
from arrayops._ops.reductions import logsumexp, max, mean, min, sum
from arrayops._ops.rows import exp_sum, layer_norm, log_softmax, rms_norm, softmax
from arrayops._plans import Plan, Spec, kernels, layouts, plan
from arrayops._quantized import QuantizedArray
from arrayops._threads import get_num_threads, set_num_threads

__all__ = [
    "FormatError",
    "Plan",
    "QuantizedArray",
    "Scheme",
    "Spec",
    "array_namespace",
    "assign",
    "concat",
    "dequantize",
    "erf",
    "exp_sum",
    "formats",
    "from_bytes",
    "from_parts",
    "gelu",
    "get_num_threads",
    "kernels",
    "layer_norm",
    "layouts",
    "leaky_relu",
    "load",
    "log_softmax",
    "logsumexp",
    "lookup",
    "matmul",
    "max",
    "mean",
    "min",
    "multiply",
    "pack",
    "plan",
    "quantize",
    "relu",
    "rms_norm",
    "save",
    "set_num_threads",
    "sigmoid",
    "silu",
    "softmax",
    "split",
    "stack",
    "sum",
    "take",
    "tanh",
    "tile",
    "to_device",
]
