"""Quantized arrays whose values are known from `gguf.quants`, which shares no code with arrayops."""

from math import prod

import gguf
import numpy as np

import arrayops as ao
from arrayops_conformance.arrays import array

# The bytes at which a block holds a float16. Any bits are valid in the others.
_HALVES = {
    "q4_0": (0,),
    "q4_1": (0, 2),
    "q5_0": (0,),
    "q5_1": (0, 2),
    "q8_0": (0,),
    "q2_k": (80, 82),
    "q3_k": (108,),
    "q4_k": (0, 2),
    "q5_k": (0, 2),
    "q6_k": (208,),
    "iq4_nl": (0,),
    "iq4_xs": (0,),
    "mxfp4": (),
}
FORMATS = tuple(_HALVES)
_HALVES |= {"tq1_0": (52,), "tq2_0": (64,), "nvfp4": (), "iq1_m": ()}
_HALVES |= dict.fromkeys(("iq1_s", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"), (0,))
RARE_FORMATS = tuple(_HALVES)[len(FORMATS) :]
READ_ONLY = tuple(format for format in RARE_FORMATS if format.startswith("iq"))
ENCODED = ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "mxfp4")


def _type(format):
    return gguf.GGMLQuantizationType[format.upper()]


def block_columns(format):
    return gguf.GGML_QUANT_SIZES[_type(format)][0]


def random_blocks(rng, format, shape, *, fill=None):
    """Bytes `(..., N, bytes)` with random codes, and scales of either sign that keep products in float16.

    `fill` gives each row one byte in place of the random ones.
    """
    columns, size = gguf.GGML_QUANT_SIZES[_type(format)]
    count = prod(shape) // columns
    blocks = rng.integers(0, 256, (count, size), np.uint8)
    if fill is not None:
        blocks[...] = np.repeat(fill, shape[-1] // columns)[:, None]
    for at in _HALVES[format]:
        scales = rng.uniform(0.5, 1, (count, 1)) * rng.choice([-1, 1], (count, 1)) / 256
        blocks[:, at : at + 2] = scales.astype(np.float16).view(np.uint8)
    if format == "mxfp4":
        blocks[:, 0] = rng.integers(123, 127, count)
    elif format == "nvfp4":
        blocks[:, :4] = rng.integers(0, 48, (count, 4))
    elif format == "iq1_m":  # The top four bits of its float16.
        blocks[:, 55] = blocks[:, 55] & 0x8F | 0x10
    elif format == "tq1_0":  # Only some bytes are ever written.
        digits = gguf_blocks(rng.integers(-1, 2, (count, columns)), format) if count else blocks
        blocks[:, :52] = digits[:, :52]
    return blocks.reshape(*shape[:-1], shape[-1] // columns * size)


def gguf_values(blocks, format):
    return gguf.quants.dequantize(blocks, _type(format)).astype(np.float64)


def gguf_blocks(values, format):
    return gguf.quants.quantize(np.ascontiguousarray(values, np.float32), _type(format))


def rounded(values, format):
    """`values` after a round trip. Repeats of a row's last value fill its block and change no scale."""
    k = values.shape[-1]
    if values.size == 0:
        return np.zeros(values.shape)
    padded = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -k % block_columns(format))], "edge")
    return gguf_values(gguf_blocks(padded, format), format)[..., :k]


def weight(xp, rng, shape, format="q4_0"):
    """A quantized array and its float64 values. Rows that end inside a block need a format in `ENCODED`."""
    if shape[-1] % block_columns(format):
        values = rng.standard_normal(shape, np.float32)
        return ao.quantize(array(xp, values), format), rounded(values, format)
    blocks = random_blocks(rng, format, shape)
    values = gguf_values(blocks, format) if blocks.size else np.zeros(shape)
    return ao.from_bytes(array(xp, blocks), format, shape), values
