"""MLX. `weight` holds a stream along each row, and may be a stack of experts."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from arrayops._formats import Scheme
from arrayops._io.arrays import dense_view
from arrayops._io.checkpoints import schemes
from arrayops._io.checkpoints.groups import along_rows
from arrayops._io.checkpoints.parts import SCALES, Checkpoint, Parts, raw
from arrayops._io.checkpoints.settings import Settings
from arrayops._io.tensors import Module
from arrayops._ops.parts import from_stream
from arrayops._quantized import QuantizedArray

_AFFINE_WIDTHS = (2, 3, 4, 5, 6, 8)
# Each mode's bits and group size. Only "affine" may have others.
_DEFAULTS = {"affine": (4, 64), "mxfp4": (4, 32), "nvfp4": (4, 16), "mxfp8": (8, 32)}
_MODES = tuple(_DEFAULTS)


def modules(checkpoint: Checkpoint, settings: Settings) -> Iterator[Module]:
    settings.choice("mode", _MODES, "affine")
    for parts in checkpoint.having("scales"):
        # A dense module may have float `scales` of its own.
        if (
            parts.type_of("weight") == "uint32"
            or parts.type_of("scales") == "uint8"
            or parts.type_of("biases")
        ):
            # An override stands alone: what it leaves out is MLX's default, and not the model's setting.
            overridden = isinstance(settings.get(parts.name), dict)
            yield _module(parts, settings.section(parts.name) if overridden else settings)


def _module(parts: Parts, settings: Settings) -> Module:
    mode = settings.choice("mode", _MODES, "affine")
    bits, group = _DEFAULTS[mode]
    if mode == "affine":
        bits, group = settings.choice("bits", _AFFINE_WIDTHS, bits), settings.size("group_size", group)
    else:
        settings.choice("bits", [bits], bits)
        settings.choice("group_size", [group], group)
    if parts.type_of("global_scale"):
        raise parts.refusal("has a 'global_scale', which is not supported")

    codes = parts.matrix("weight", ["uint32"], stacked=True)
    *rows, words = codes.form.shape
    count, rest = divmod(32 * words, bits * group)
    if rest:
        raise parts.refusal(
            f"has rows of {words} words, which are not whole groups of {group} {bits}-bit codes"
        )
    k = count * group
    scales = parts.take("scales", SCALES if mode == "affine" else ["uint8"], (*rows, count))
    biases = parts.take("biases", SCALES, (*rows, count)) if mode == "affine" else None

    def build(**options: Any) -> QuantizedArray:
        stream, values = raw(codes), dense_view(scales)
        if biases:
            scheme = Scheme(bits, along_rows(group, k), symmetric=False)
            return from_stream(stream, k, values, scheme, offsets=_negated(dense_view(biases)), **options)
        if mode == "mxfp8":
            return schemes.float8(parts, stream, group, schemes.powers_of_two(parts, values), **options)
        return (schemes.mxfp4 if mode == "mxfp4" else schemes.nvfp4)(parts, stream, values, **options)

    return parts.module("mlx" if biases else mode, (*rows, k), scales.form.type, build)


def _negated(values: Any) -> Any:
    """By the sign bit, since NumPy's arithmetic on 16-bit floats is slow."""
    bits = values.view(f"uint{8 * values.itemsize}")
    return np.bitwise_xor(bits, 1 << 8 * values.itemsize - 1).view(values.dtype)
