"""bitsandbytes. Its tensors describe themselves, so it needs no config.

Four-bit codes follow the flattened matrix, high nibble first, and so do the blocks that share a scale.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayops._formats import Scheme
from arrayops._io.arrays import dense_view
from arrayops._io.checkpoints import groups, schemes
from arrayops._io.checkpoints.bits import Bytes, ceil_div, slabs, stream_as_rows
from arrayops._io.checkpoints.parts import SCALARS, Checkpoint, Parts
from arrayops._io.checkpoints.settings import Settings, float_named, is_size
from arrayops._io.errors import check_limit, refusal
from arrayops._io.json_object import parse_object
from arrayops._io.tensors import Module, check_shape
from arrayops._ops.parts import from_stream
from arrayops._quantized import QuantizedArray

MAX_STATE_BYTES = 65_536

_STATES = {format: f".quant_state.bitsandbytes__{format}" for format in ("nf4", "fp4")}
_FLOAT32 = ("float32",)


def modules(checkpoint: Checkpoint, settings: Settings) -> Iterator[Module]:
    # Other tensors may be called `absmax`, but not beside a table.
    markers = (*_STATES.values(), ".quant_map", ".nested_absmax") if settings.values else _STATES.values()
    found = [*map(_four_bit, checkpoint.having(*markers)), *map(_int8, checkpoint.having("SCB"))]
    # Codes may be stored under a float dtype. Parted from their state, they would pass for weights.
    storage, names = float_named(settings.get("bnb_4bit_quant_storage")), {module.name for module in found}
    for name, tensor in checkpoint.tensors.items():
        if (tensor.form.type, tensor.form.shape[1:]) == (storage, (1,)) and name not in names:
            raise refusal(
                checkpoint.path, f"tensor {name!r} holds the codes of bitsandbytes, without a state"
            )
    return iter(found)


def _int8(parts: Parts) -> Module:
    codes = parts.matrix("weight", ["int8"])
    n, k = codes.form.shape
    maxima = parts.take("SCB", _FLOAT32, (n,))
    layout = parts.optional("weight_format", ["uint8"], *SCALARS)
    if layout and (number := dense_view(layout).item()):
        raise parts.refusal(f"has the tiled 'weight_format' {number}, which is not supported")

    def build(**options: Any) -> QuantizedArray:
        with np.errstate(all="ignore"):
            scales = dense_view(maxima)[:, None] / np.float32(127)
        return schemes.integers(schemes.unsigned(dense_view(codes)), k, 8, "row", scales, None, **options)

    return parts.module("int8", (n, k), "float16", build)


def _four_bit(parts: Parts) -> Module:
    format = "fp4" if parts.type_of(_STATES["fp4"]) else "nf4"
    state = _state(parts, _STATES[format])
    state.choice("quant_type", [format])
    sizes, block = state.get("shape"), state.size("blocksize")
    if not isinstance(sizes, list) or len(sizes) < 2 or not all(map(is_size, sizes)):
        raise state.unsupported("shape", "two or more positive integers")
    check_shape(state.path, parts.name, shape := tuple(sizes))
    codes, table = parts.take("", None), parts.take(".quant_map", _FLOAT32, (16,))
    if codes.nbytes != (needed := ceil_div(math.prod(shape), 2)):
        raise parts.refusal(f"has {codes.nbytes} bytes of codes, and the shape {shape} takes {needed}")
    block_scales = _scales(parts, state, ceil_div(math.prod(shape), block))

    def build(**options: Any) -> QuantizedArray:
        levels = dense_view(table)
        if not np.isfinite(levels).all() or levels.min() == levels.max():
            raise parts.refusal("has a 'quant_map' that is not finite, or has one value")
        group, scales = groups.flat(block_scales(), block, shape)
        stream = stream_as_rows(_low_nibble_first(np.frombuffer(codes.view(), np.uint8)), 4, shape)
        return from_stream(stream, shape[-1], scales, Scheme(4, group, tuple(levels.tolist())), **options)

    return parts.module(format, shape, float_named(state.get("dtype")), build, part="")


def _state(parts: Parts, part: str) -> Settings:
    path, tensor = parts.checkpoint.path, parts.take(part, ["uint8"])
    where = f"tensor {tensor.name!r}"
    check_limit(path, f"the size in bytes of {where}", tensor.nbytes, MAX_STATE_BYTES)
    return Settings(path, where, parse_object(path, where, bytes(tensor.view())))


def _scales(parts: Parts, state: Settings, count: int) -> Callable[[], NDArray[Any]]:
    """With double quantization, the scales are themselves codes into a table, in blocks."""
    if state.get("nested_blocksize") is None:
        plain = parts.take(".absmax", _FLOAT32, (count,))
        return lambda: dense_view(plain)
    block, offset = min(state.size("nested_blocksize"), count), state.get("nested_offset")
    if type(offset) not in (int, float) or not abs(offset) <= float(np.finfo(np.float32).max):
        raise state.unsupported("nested_offset", "a finite number")
    codes = parts.take(".absmax", ["uint8"], (count,))
    table = parts.take(".nested_quant_map", _FLOAT32, (256,))
    outer = parts.take(".nested_absmax", _FLOAT32, (ceil_div(count, block),))

    def decode() -> NDArray[Any]:
        scales: NDArray[Any] = dense_view(table).take(dense_view(codes))
        with np.errstate(all="ignore"):
            scales *= np.repeat(dense_view(outer), block)[:count]
            scales += np.float32(offset)
        return scales

    return decode


def _low_nibble_first(codes: Bytes) -> Bytes:
    out = np.empty_like(codes)
    for slab in slabs(len(codes)):
        np.bitwise_or(codes[slab] >> 4, codes[slab] * 16, out=out[slab])
    return out
