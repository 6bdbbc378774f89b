"""HQQ. Each module repeats its settings as small tensors, so it needs no config.

The flattened matrix is cut into groups, and the groups into as many runs as an item of `W_q` has fields. The
first run is in the highest field of every item.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayops._io.arrays import dense_view
from arrayops._io.checkpoints import groups, schemes
from arrayops._io.checkpoints.bits import Bytes, ceil_div, packed, slabs, stream_as_rows
from arrayops._io.checkpoints.parts import SCALES, Checkpoint, Parts
from arrayops._io.checkpoints.settings import Settings, float_named
from arrayops._io.tensors import Module
from arrayops._quantized import QuantizedArray

# The width of a field, the fields in an item, and its dtype. Widths with no packing use the next one up.
_PACKINGS = {
    "8bit_u8": (8, 1, "uint8"),
    "4bit_u8": (4, 2, "uint8"),
    "3bit_32": (3, 10, "int32"),
    "2bit_u8": (2, 4, "uint8"),
    "1bit_u8": (1, 8, "uint8"),
}
_TEXTS = ("packing", "compute_dtype", "unpack_view_dtype")
_NUMBERS = (
    *("axis", "channel_wise", "encoded_state_dict", "group_size", "nbits", "offload_meta", "optimize"),
    *("quant_scale", "quant_zero", "round_zero", "stores_quant_config", "view_as_float"),
)
_LONGEST_TEXT = 64


def modules(checkpoint: Checkpoint, settings: Settings) -> Iterator[Module]:
    for parts in checkpoint.having("W_q", "packing"):
        # With no config, either name alone may be something else, such as attention's query matrix.
        if settings.values or (parts.type_of("W_q") and parts.type_of("packing")):
            yield _module(parts)


def _settings(parts: Parts) -> Settings:
    values: dict[str, Any] = {}
    for key in _TEXTS:
        if tensor := parts.optional(key, ["uint8"]):
            values[key] = bytes(tensor.view()[:_LONGEST_TEXT]).decode("latin-1")
    for key in _NUMBERS:
        if tensor := parts.optional(key, ("bool", "uint8", "int32", "int64", "float32"), (), (1,)):
            value = dense_view(tensor).item()
            values[key] = int(value) if isinstance(value, bool) else value
    return Settings(parts.checkpoint.path, f"the HQQ module {parts.name!r}", values)


def _module(parts: Parts) -> Module:
    settings = _settings(parts)
    bits, fields, item = _PACKINGS[settings.choice("packing", list(_PACKINGS))]
    settings.choice("axis", [1])
    settings.choice("channel_wise", [1], 1)
    settings.forbid("quant_scale", "quant_zero")
    n, k = parts.stated_shape("shape")
    size = settings.size("group_size")
    count, rest = divmod(n * k, size)
    if rest or (bits != 3 and count % fields):
        raise parts.refusal(f"has the shape {(n, k)}, which is not {fields} equal runs of groups of {size}")
    scales, zeros = (parts.take(part, SCALES, (count, 1)) for part in ("scale", "zero"))
    codes = parts.matrix("W_q", SCALES if settings.get("view_as_float") else [item])
    rows = ceil_div(count, fields)
    if (codes.form.shape[0], codes.nbytes) != (rows, rows * size * np.dtype(item).itemsize):
        raise parts.refusal(
            f"has {codes.name!r} of shape {codes.form.shape}, and needs {(rows, size)} of {item}"
        )

    def build(**options: Any) -> QuantizedArray:
        stream = stream_as_rows(_stream(np.frombuffer(codes.view(), item), bits, fields), bits, (n, k))
        group, by_row = groups.flat(dense_view(scales), size, (n, k))
        _, points = groups.flat(dense_view(zeros), size, (n, k))
        return schemes.integers(stream, k, bits, group, by_row, points, **options)

    return parts.module("hqq", (n, k), float_named(settings.get("compute_dtype")) or scales.form.type, build)


def _stream(items: NDArray[Any], bits: int, fields: int) -> Bytes:
    if fields == 1:
        return items

    def codes(run: int, slab: slice) -> Bytes:
        field: Bytes = (items[slab] >> bits * (fields - 1 - run)).astype(np.uint8, copy=False)
        field &= (1 << bits) - 1
        return field

    if len(items) % 8:  # A run may end inside a byte.
        return packed(np.concatenate([codes(run, slice(None)) for run in range(fields)]), bits)
    out = np.empty((fields, len(items) // 8, bits), np.uint8)
    for slab in slabs(len(items), items.itemsize, 8):
        for run in range(fields):
            target = out[run, slab.start // 8 : slab.stop // 8].reshape(-1)
            target[:] = packed(codes(run, slab), bits)[: len(target)]
    return out.reshape(-1)
