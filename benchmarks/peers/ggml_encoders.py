"""llama.cpp's encoders, called through the libraries that llama-cpp-python compiled for this CPU."""

import ctypes as c

import gguf
import llama_cpp
import numpy as np


def encode(x: np.ndarray, format: str, importance: np.ndarray | None = None) -> np.ndarray:
    """The blocks of a matrix, on the calling thread. This is the function that `llama-quantize` calls."""
    kind, (n, k) = gguf.GGMLQuantizationType[format.upper()], x.shape
    columns, size = gguf.GGML_QUANT_SIZES[kind]
    if k % columns:
        raise ValueError(f"rows of {format} are a multiple of {columns} long, not {k}")
    inputs = [None if a is None else np.ascontiguousarray(a, np.float32) for a in (x, importance)]
    blocks = np.empty((n, k // columns * size), np.uint8)
    source, weights, target = (c.c_void_p(None if a is None else a.ctypes.data) for a in (*inputs, blocks))
    extents = map(c.c_int64, (0, n, k))
    llama_cpp.llama_cpp._lib.ggml_quantize_chunk(int(kind), source, target, *extents, weights)
    return blocks


def decode(blocks: np.ndarray, format: str) -> np.ndarray:
    """By the gguf package, which shares no code with either encoder."""
    return gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[format.upper()])
