"""The tile for each kind of product. The figures were fitted on an H100."""

from typing import NamedTuple

import triton.language as tl

from arrayops.extend import itemsize
from arrayops_kernels.cuda.coding import Coding
from arrayops_kernels.cuda.program import Card, ceil_div, power_of_two
from arrayops_kernels.cuda.tiles import Tile

FEW_ROWS = 16  # Up to here the exact product is also the fastest.

RUN = 512  # Terms that one chain of float32 additions sums within the error bound.
_LEAST_PART = 512  # Columns of K that are worth a program's partial sums.
_MOST_PARTS = 16
_SPARE_SHARED = 1 << 13  # Bytes for what Triton puts beside a step's operands.


class Blocking(NamedTuple):
    """A tile, and the parts into which to split K."""

    tile: Tile
    parts: int = 1


class Work(NamedTuple):
    matrices: int
    rows: int
    channels: int
    depth: int

    def programs(self, rows: int, channels: int) -> int:
        return self.matrices * ceil_div(self.rows, rows) * ceil_div(self.channels, channels)


def exact(work: Work, coding: Coding, dtype: str, card: Card) -> Blocking:
    """For `by_groups`, with `x` of `dtype`. What counts is to have many loads in flight.

    Many programs provide them if each keeps to few registers. Few programs need more warps and longer steps.
    """
    rows = max(8, min(32, power_of_two(work.rows)))
    scarce = work.programs(rows, 32) < 2 * card.processors
    plain = (
        coding.bits <= 4 and len(coding.factors) == 1 and not coding.table
    )  # It needs the fewest registers.
    channels, warps = 16 if scarce and work.rows <= 2 else 32, 8 if scarce else 4
    if rows == 32 or (rows == 16 and dtype == "float32"):
        channels, steps, stages, registers = 32 if scarce else 64, 2, 1, None
    elif rows == 16:
        steps, stages, registers = (4, 1, 168) if plain and not scarce else (4, 2, 255)
        warps = 4 if work.depth <= 4096 else warps
    elif dtype != "float32" and (plain or (coding.bits == 8 and channels == 16)):
        steps, stages, registers = 4, 2, 128
    elif scarce:
        steps, stages, registers = 8, 1, 128 if channels == 16 else 255
    else:
        steps, stages, registers = 8 if coding.table else 4, 1, 128
    steps = min(steps, power_of_two(ceil_div(work.depth, coding.group * warps)))
    return Blocking(
        Tile(rows, channels, coding.group * warps * steps, warps, stages=stages, registers=registers)
    )


def _shared(rows: int, channels: int, depth: int, stages: int, coding: Coding, item: int) -> float:
    """Triton keeps a buffer less of what passes through registers."""
    if not coding.bits:
        return stages * depth * (rows + channels) * item
    bits = coding.bits + 16 * len(coding.factors) / coding.group
    return depth * (stages * rows * item + (stages - 1) * channels * bits / 8)


def stepwise(work: Work, coding: Coding, dtype: str, widest: int, card: Card) -> Blocking:
    """For `by_values` and `by_columns`. Operands of up to `widest` bytes meet as `dtype`."""
    item, hopper = max(widest, itemsize(dtype)), card.architecture == 90
    rows = max(16, min(256 if hopper and item <= 2 else 128, power_of_two(work.rows)))
    if rows == 256 and work.programs(256, 128) < card.processors * 3 // 4:
        rows = 128
    programs = work.programs(rows, 128)
    one_wave = card.processors * 3 // 4 <= programs <= card.processors
    enough = card.processors if rows <= 64 else card.processors * 3 // 4  # Programs, once K is in long parts.
    channels = 128 if programs * ceil_div(work.depth, 2 * _LEAST_PART) >= enough else 64
    warps, depth = 8 if channels == 128 and rows > 64 else 4, 32 if item > 2 else 128 if coding.bits else 64
    if coding.bits and hopper and item <= 2 and rows <= 64 and channels == 128:
        warps, depth = (
            (8, 256) if one_wave else (4, 256 if rows <= 32 and programs > card.processors else 128)
        )
    stages = 3 if coding.bits or (item > 2 and rows > 16) else 4
    while _shared(rows, channels, depth, stages, coding, item) > card.shared - _SPARE_SHARED * (not hopper):
        stages, depth = (stages - 1, depth) if stages > 3 or depth == 32 else (stages, depth // 2)
    together = 2 if warps == 4 and rows <= 64 else 1  # Programs that fit a multiprocessor.
    parts = max(
        1,
        min(
            together * card.processors // work.programs(rows, channels),
            _MOST_PARTS,
            work.depth // _LEAST_PART,
        ),
    )
    if dtype == "float32":  # Triton adds each step's sum to the total in plain float32.
        parts = max(parts, ceil_div(work.depth, depth * RUN))
    return Blocking(Tile(rows, channels, depth, warps, operands=getattr(tl, dtype), stages=stages), parts)
