"""Inference ops for any Array API library, with fast products of quantized weights: `x @ q.mT`."""

from arrayops._formats import formats
from arrayops._io import FormatError, load
from arrayops._ops.decoding import dequantize
from arrayops._ops.elementwise import silu
from arrayops._ops.indexing import take
from arrayops._ops.joining import assign, concat
from arrayops._ops.matmul import matmul
from arrayops._ops.quantization import from_bytes, quantize
from arrayops._ops.rows import rms_norm, softmax
from arrayops._quantized import QuantizedArray
from arrayops._threads import get_num_threads, set_num_threads

__all__ = [
    "FormatError",
    "QuantizedArray",
    "assign",
    "concat",
    "dequantize",
    "formats",
    "from_bytes",
    "get_num_threads",
    "load",
    "matmul",
    "quantize",
    "rms_norm",
    "set_num_threads",
    "silu",
    "softmax",
    "take",
]
