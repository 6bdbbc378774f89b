"""compressed-tensors: packed integers, int8, FP8 and FP4. Each module has its config group's settings."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayops._arrays import FLOATS, Shape
from arrayops._io.arrays import dense_view
from arrayops._io.checkpoints import groups, schemes
from arrayops._io.checkpoints.bits import ceil_div, column_codes, reordered
from arrayops._io.checkpoints.groups import Columns, Tiles
from arrayops._io.checkpoints.parts import SCALARS, SCALES, Checkpoint, Parts, raw
from arrayops._io.checkpoints.settings import Settings
from arrayops._io.checkpoints.targets import Targets
from arrayops._io.tensors import Module, Tensor
from arrayops._quantized import QuantizedArray

_BYTES = ("int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized")
_FP4 = ("nvfp4-pack-quantized", "mxfp4-pack-quantized")
_FORMATS = ("pack-quantized", *_BYTES, *_FP4)


def modules(checkpoint: Checkpoint, settings: Settings) -> Iterator[Module]:
    settings.forbid("transform_config")
    settings.section("sparsity_config").choice("format", ["dense"], "dense")
    if settings.get("config_groups") is None:  # Early releases nest the quantizer's settings.
        settings = settings.section("quantization_config")
    default = settings.choice("format", (*_FORMATS, "mixed-precision", "dense"), "dense")
    targets = Targets(settings.section("config_groups"))
    for parts in checkpoint.having("weight_packed", "weight_scale"):
        if parts.type_of("weight") in FLOATS and not parts.type_of("weight_packed"):
            continue  # It was calibrated, but saved dense.
        group = targets.group_of(parts)
        format = group.choice("format", _FORMATS, default if default in _FORMATS else None)
        read = _bytes if format in _BYTES else _fp4 if format in _FP4 else _packed
        yield read(parts, group.section("weights"), format)


def _tiles(weights: Settings, shape: Shape) -> Tiles:
    match weights.choice("strategy", ("tensor", "channel", "group", "block")):
        case "tensor":
            return Tiles(*shape[-2:])
        case "channel":
            return Tiles(1, shape[-1])
        case "group":
            return Tiles(1, weights.size("group_size"))
    return Tiles(*weights.sizes("block_structure"))


def _zero_points(
    parts: Parts, weights: Settings, types: Sequence[str] | None, *shapes: Shape
) -> Tensor | None:
    """Early releases store them for symmetric weights too."""
    symmetric = weights.choice("symmetric", (True, False), True)
    return (parts.optional if symmetric else parts.take)("weight_zero_point", types, *shapes)


def _index(parts: Parts, weights: Settings, k: int) -> Tensor | None:
    needed = weights.get("actorder") in (True, "group", "dynamic") and weights.get("strategy") == "group"
    return (parts.take if needed else parts.optional)("weight_g_idx", ("int32", "int64"), (k,))


def _columns(parts: Parts, index: Tensor | None, tiles: Tiles, k: int) -> Columns:
    if index is None or (dense_view(index) == -1).all():  # An index that was never filled in.
        return Columns(tiles.columns)
    return groups.indexed(parts, dense_view(index), ceil_div(k, tiles.columns))


def _packed(parts: Parts, weights: Settings, format: str) -> Module:
    weights.choice("type", ["int"], "int")
    bits = weights.choice("num_bits", range(1, 9))
    n, k = shape = parts.stated_shape("weight_shape")
    words, tiles = ceil_div(k * bits, 32), _tiles(weights, shape)
    codes = parts.take("weight_packed", ["int32"], (n, words))
    if 32 % bits and 1 < words == ceil_div(k, 32 // bits):
        raise parts.refusal(f"has rows too short to show whether its {bits}-bit codes cross words")
    scales = parts.take("weight_scale", SCALES, *tiles.shapes(shape))
    if in_words := parts.type_of("weight_zero_point") == "int32" and tiles.rows == 1:
        zeros = _zero_points(parts, weights, ["int32"], (ceil_div(n * bits, 32), tiles.grid(shape)[1]))
    else:
        zeros = _zero_points(parts, weights, ["int8"], *tiles.shapes(shape))
    index = _index(parts, weights, k)

    def zero_points() -> NDArray[Any] | None:
        if zeros and in_words:
            return column_codes(raw(zeros, "uint32"), bits)[:n]
        return _shifted(zeros, weights, tiles, shape, bits)

    def build(**options: Any) -> QuantizedArray:
        runs, points, stream = _columns(parts, index, tiles, k), zero_points(), raw(codes)
        if runs.order is not None:
            stream = reordered(raw(codes, "uint32"), bits, runs.order).view(np.uint8)
        return schemes.integers(
            stream,
            k,
            bits,
            groups.along_rows(runs.size, k),
            runs.pick(tiles.by_row(dense_view(scales), shape)),
            None if points is None else runs.pick(points),
            permutation=runs.order,
            **options,
        )

    return parts.module(f"int{bits}", shape, scales.form.type, build)


def _shifted(
    zeros: Tensor | None, weights: Settings, tiles: Tiles, shape: Shape, bits: int
) -> NDArray[Any] | None:
    """Signed zero points, as those of unsigned codes."""
    if zeros is None or (weights.get("symmetric", True) and not dense_view(zeros).any()):
        return None
    return tiles.by_row(dense_view(zeros).astype(np.int16) + (1 << bits - 1), shape)


def _bytes(parts: Parts, weights: Settings, format: str) -> Module:
    """A code has a byte, however few bits it uses."""
    floats, exponents = weights.choice("type", ("int", "float"), "int") == "float", format.startswith("mx")
    weights.choice("num_bits", [8] if floats else range(1, 9), 8)
    codes = parts.matrix("weight", [schemes.E4M3 if floats else "int8"], stacked=True)
    shape, k = codes.form.shape, codes.form.shape[-1]
    tiles = _tiles(weights, shape)
    scales = parts.take("weight_scale", ["uint8"] if exponents else SCALES, *tiles.shapes(shape))
    zeros = _zero_points(parts, weights, [codes.form.type], *tiles.shapes(shape))
    index = _index(parts, weights, k)
    parts.optional("weight_shape", None)

    def build(**options: Any) -> QuantizedArray:
        runs = _columns(parts, index, tiles, k)
        values = schemes.powers_of_two(parts, raw(scales)) if exponents else dense_view(scales)
        group, values = groups.along_rows(runs.size, k), runs.pick(tiles.by_row(values, shape))
        stream = raw(codes) if runs.order is None else raw(codes).take(runs.order, axis=-1)
        if floats:
            _refuse_zero_points(parts, zeros)
            return schemes.float8(parts, stream, group, values, permutation=runs.order, **options)
        points = _shifted(zeros, weights, tiles, shape, 8)
        points = None if points is None else runs.pick(points)
        return schemes.integers(
            schemes.unsigned(stream), k, 8, group, values, points, permutation=runs.order, **options
        )

    return parts.module("mxfp8" if exponents else "fp8" if floats else "int8", shape, scales.form.type, build)


def _fp4(parts: Parts, weights: Settings, format: str) -> Module:
    name = format.partition("-")[0]
    size = weights.choice("group_size", [16 if name == "nvfp4" else 32])
    weights.choice("num_bits", [4])
    weights.choice("type", ["float"])
    codes = parts.matrix("weight_packed", ["uint8"])
    n, k = shape = codes.form.shape[0], 2 * codes.form.shape[1]
    scales = parts.take(
        "weight_scale", [schemes.E4M3 if name == "nvfp4" else "uint8"], (n, ceil_div(k, size))
    )
    divisor = parts.take("weight_global_scale", SCALES, *SCALARS) if name == "nvfp4" else None
    zeros = _zero_points(parts, weights, None)
    if _index(parts, weights, k):
        raise parts.refusal(f"has a 'weight_g_idx', which is not supported for {name}")
    parts.optional("weight_shape", None)

    def build(**options: Any) -> QuantizedArray:
        _refuse_zero_points(parts, zeros)
        if divisor is None:
            return schemes.mxfp4(parts, raw(codes), raw(scales), **options)
        with np.errstate(all="ignore"):
            factor = (1 / dense_view(divisor).astype(np.float32)).item()
        if not 0 < factor < np.inf:
            raise parts.refusal("has a 'weight_global_scale' that is not a positive, finite number")
        return schemes.nvfp4(parts, raw(codes), raw(scales), factor, **options)

    return parts.module(name, shape, None, build)


def _refuse_zero_points(parts: Parts, zeros: Tensor | None) -> None:
    if zeros and np.frombuffer(zeros.view(), np.uint8).any():
        raise parts.refusal("has zero points for floating-point codes, which is not supported")
