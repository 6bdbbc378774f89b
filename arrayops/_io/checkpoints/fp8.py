"""FP8 weights with a scale for each block, row or tensor. The scale multiplies, even if it is named `inv`."""

from collections.abc import Iterator
from typing import Any

from arrayops._arrays import FLOATS
from arrayops._io.arrays import dense_view
from arrayops._io.checkpoints import schemes
from arrayops._io.checkpoints.groups import Tiles, along_rows
from arrayops._io.checkpoints.parts import SCALES, Checkpoint, Parts, raw
from arrayops._io.checkpoints.settings import Settings
from arrayops._io.tensors import Module
from arrayops._quantized import QuantizedArray


def modules(checkpoint: Checkpoint, settings: Settings) -> Iterator[Module]:
    settings.choice("fmt", ["e4m3"], "e4m3")
    settings.choice("expert_dtype", ["fp8"], "fp8")
    blocks = Tiles(*settings.sizes("weight_block_size")) if settings.get("weight_block_size") else None
    types: tuple[str, ...] = (*SCALES, "float8_e8m0fnu")
    if settings.get("scale_fmt") == "ue8m0":
        types += ("uint8",)
    # Stacked experts are not called `weight`.
    for parts in checkpoint.having("_scale_inv"):
        yield _module(parts, "", "_scale_inv", types, blocks)
    for scale in ("weight_scale", "qscale_weight"):
        for parts in checkpoint.having(scale):
            yield _module(parts, "weight", scale, types, blocks)
    for parts in checkpoint.having("scale"):
        if parts.type_of("weight") not in (None, *FLOATS):  # A norm may have a `scale` too.
            yield _module(parts, "weight", "scale", types, blocks)


def _module(parts: Parts, weight: str, scale: str, types: tuple[str, ...], blocks: Tiles | None) -> Module:
    codes = parts.matrix(weight, [schemes.E4M3], stacked=True)
    *_, n, k = shape = codes.form.shape
    allowed = blocks or Tiles(1, k), Tiles(n, k)
    layouts = {grid: tiles for tiles in allowed for grid in tiles.shapes(shape)}
    scales = parts.take(scale, types, *layouts)
    tiles = layouts[scales.form.shape]

    def build(**options: Any) -> QuantizedArray:
        plain = scales.form.type in SCALES
        grid = dense_view(scales) if plain else schemes.powers_of_two(parts, raw(scales))
        values = tiles.by_row(grid, shape)
        return schemes.float8(parts, raw(codes), along_rows(tiles.columns, k), values, **options)

    return parts.module("fp8", shape, scales.form.type, build, part=weight)
