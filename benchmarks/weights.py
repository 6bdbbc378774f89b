"""Random operands, quantized and dense."""

from typing import NamedTuple

import numpy as np

import arrayops as ao
from benchmarks.formats import CHECKPOINTS
from benchmarks.options import Shape


class Block(NamedTuple):
    """A GGUF block's elements and bytes, and the offsets of its float16 scales."""

    length: int
    nbytes: int
    scales: tuple[int, ...]


BLOCKS = {
    "q4_0": Block(32, 18, (0,)),
    "q4_1": Block(32, 20, (0, 2)),
    "q5_0": Block(32, 22, (0,)),
    "q5_1": Block(32, 24, (0, 2)),
    "q8_0": Block(32, 34, (0,)),
    "q2_k": Block(256, 84, (80, 82)),
    "q3_k": Block(256, 110, (108,)),
    "q4_k": Block(256, 144, (0, 2)),
    "q5_k": Block(256, 176, (0, 2)),
    "q6_k": Block(256, 210, (208,)),
    "iq4_nl": Block(32, 18, (0,)),
    "iq4_xs": Block(256, 136, (0,)),
    "mxfp4": Block(32, 17, ()),
    "nvfp4": Block(64, 36, ()),
    "tq1_0": Block(256, 54, (52,)),
    "tq2_0": Block(256, 66, (64,)),
    "iq1_s": Block(256, 50, (0,)),
    "iq1_m": Block(256, 56, ()),
    "iq2_xxs": Block(256, 66, (0,)),
    "iq2_xs": Block(256, 74, (0,)),
    "iq2_s": Block(256, 82, (0,)),
    "iq3_xxs": Block(256, 98, (0,)),
    "iq3_s": Block(256, 110, (0,)),
}


def whole_blocks(shape: Shape, *formats: str) -> Shape:
    """`shape` with K rounded up to what all the formats can hold."""
    length = max(BLOCKS[format].length if format in BLOCKS else 1 for format in formats)
    return shape[0], -(-shape[1] // length) * length


def random_blocks(format: str, shape: Shape) -> np.ndarray:
    """Random codes under ordinary scales. Speed does not depend on the values, and this needs no encoder."""
    block, random = BLOCKS[format], np.random.default_rng(0)
    count = shape[0] * shape[1] // block.length
    data = random.integers(0, 256, (count, block.nbytes), np.uint8)
    for offset in block.scales:
        data[:, offset : offset + 2] = random.uniform(1e-3, 2e-3, (count, 1)).astype("<f2").view(np.uint8)
    if format == "mxfp4":
        data[:, 0] = random.integers(118, 122, count)  # Its scale is a biased exponent.
    elif format == "nvfp4":
        data[:, :4] = random.integers(8, 24, (count, 4))
    elif format == "iq1_m":
        data[:, 55] = data[:, 55] & 0x0F | 0x10  # The top four bits of its scale.
    return data.reshape(shape[0], -1)


def random_weight(format: str, shape: Shape) -> ao.QuantizedArray:
    """Of any of the `NAMES`."""
    if format in BLOCKS:
        return ao.from_bytes(random_blocks(format, shape), format, shape)
    if format not in CHECKPOINTS:
        return ao.quantize(normal(shape) / 50, format)
    (bits, group, others), random = CHECKPOINTS[format], np.random.default_rng(0)
    groups = shape[0], -(-shape[1] // group)
    scales = random.uniform(0.1, 0.2, groups).astype(np.float16) / 2**bits
    parts = {
        "zeros": random.integers(2 ** (bits - 1) - 1, 2 ** (bits - 1) + 1, groups, np.uint8),
        "offsets": scales * 2 ** (bits - 1),
        "permutation": random.permutation(shape[1]),
    }
    codes, scheme = random.integers(0, 2**bits, shape, np.uint8), ao.Scheme(bits, group, symmetric=not others)
    return ao.from_parts(codes, scales, scheme, **{name: parts[name] for name in others})


def normal(shape: Shape, dtype: str = "float32", seed: int = 1) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype, copy=False)
