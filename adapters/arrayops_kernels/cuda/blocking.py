"""The tile for each kind of product. The figures were fitted on an H100."""

from typing import NamedTuple

import triton.language as tl

from arrayops.extend import CHUNK, itemsize
from arrayops_kernels.cuda.coding import Coding
from arrayops_kernels.cuda.program import Card, ceil_div, power_of_two
from arrayops_kernels.cuda.tiles import Tile

FEW_ROWS = 16  # Up to here the exact product is also the fastest.

RUN = 512  # Terms that one chain of float32 additions sums within the error bound.
_LEAST_PART = 512  # Columns of K that are worth a program's partial sums.
_SHORT = 4096  # Columns of K that are too few for eight warps with 16 rows each.
_MOST_PARTS = 16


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


def _units(coding: Coding) -> int:
    """Those that are loaded for a group's factors."""
    return len(coding.scales + coding.zeros + coding.offsets)


def _light(coding: Coding) -> bool:
    """Whether it needs the fewest registers."""
    return _simple(coding) and coding.bits <= 4


def _simple(coding: Coding) -> bool:
    """Whether little arithmetic stands between its loads."""
    return (_units(coding) == 1 or coding.sharing > 1) and not (coding.table or coding.float16)


def _spare_rows(work: Work, coding: Coding, dtype: str, scarce: bool) -> Tile:
    """For up to 4 rows, where the spare ones keep groups apart. Its depth is the chunks for each warp."""
    rows = max(2, power_of_two(work.rows))
    if dtype == "float32":  # Its three terms take registers.
        return Tile(rows, 32, 4, 8 if scarce else 4, registers=168 if coding.bfloat16 else 128)
    if scarce:
        long = rows == 2 and coding.bits == 4 and coding.split == 1 and not coding.table
        return Tile(rows, 16, 8 if long else 4, 8, stages=2, registers=128)
    if _light(coding):  # With 72 registers, a multiprocessor holds seven programs.
        return Tile(rows, 32, 4, 4, stages=2, registers=72 if rows == 2 else 128)
    return Tile(rows, 32, 8, 4, registers=128)


def _full_rows(work: Work, coding: Coding, dtype: str, scarce: bool, card: Card) -> Tile:
    """For any other number."""
    rows, simple = max(8, min(32, power_of_two(work.rows))), _simple(coding)
    thin = scarce and work.rows <= 2 and dtype != "float32"  # Each program splits all of a float32 `x`.
    channels, warps = 16 if thin else 32, 8 if scarce else 4
    steps, stages, registers, fetches = 4, 1, 128, False
    if rows == 32 or (rows == 16 and dtype == "float32"):
        channels, steps, registers = 32 if scarce else 64, 2, 255
    elif rows == 16 and scarce:
        stages, registers, (warps, fetches) = 2, 255, (4, True) if work.depth <= _SHORT else (8, False)
    elif rows == 16:
        if coding.shifted and not simple and coding.split == 1:
            registers, fetches = 168, True
    elif scarce and dtype != "float32" and (simple or channels == 32):
        stages, registers = 2, 128 if _light(coding) or channels == 16 else 255
    elif scarce:
        steps, registers = 8, 128 if thin else 255
    elif _light(coding) and dtype != "float32":
        stages = 2
    else:
        steps, fetches = (8, False) if coding.table or coding.float16 else (4, not simple)
    fetches = fetches and card.overlaps
    return Tile(
        rows, channels, steps // coding.split, warps, stages=stages, registers=registers, fetches=fetches
    )


def exact(work: Work, coding: Coding, dtype: str, routed: bool, card: Card) -> Tile:
    """For `by_groups`, with `x` of `dtype`. What counts is to have many loads in flight.

    Many programs provide them if each keeps to few registers. Few programs need more warps and longer steps.
    """
    scarce = work.programs(32, 32) < 2 * card.processors
    if work.rows <= 4 and (coding.sharing == 1 or dtype == "float32") and not routed:
        tile = _spare_rows(work, coding, dtype, scarce)
    else:
        tile = _full_rows(work, coding, dtype, scarce, card)
    steps = min(tile.depth, power_of_two(ceil_div(work.depth, CHUNK * tile.warps)))
    return tile._replace(rows=max(tile.rows, 8 // (steps * coding.split)), depth=CHUNK * tile.warps * steps)


def _shared(rows: int, channels: int, depth: int, stages: int, coding: Coding, item: int) -> float:
    """An estimate. Triton keeps a buffer less of what passes through registers."""
    if not coding.bits:
        return stages * depth * (rows + channels) * item
    bits = coding.bits + coding.unit * _units(coding) / coding.group
    return depth * (stages * rows * item + (stages - 1) * channels * bits / 8)


def _stepwise_tile(work: Work, coding: Coding, item: int, card: Card) -> Tile:
    """Decoding costs the same for any number of rows, so a tile has many if the card stays busy."""
    hopper, busy = card.architecture == 90, card.processors * 3 // 4
    rows = max(16, min(128, power_of_two(work.rows)))
    if hopper and item <= 2 and work.rows > 128 and work.programs(256, 128) >= busy:
        rows = 256
    programs, few = work.programs(rows, 128), rows <= 64
    wide = programs * ceil_div(work.depth, 2 * _LEAST_PART) >= (card.processors if few else busy)
    channels, warps = 128 if wide else 64, 8 if wide and not few else 4
    depth, stages = (32, 3) if item > 2 else (128, 3) if coding.bits else (64, 4)
    if hopper and coding.bits and item <= 2 and few and wide:
        if busy <= programs <= card.processors:  # Each has a multiprocessor to itself, or two halves do.
            channels, warps, depth = (128, 8, 256) if coding.split == 1 else (64, 4, 128)
        elif rows <= 32 and programs > card.processors:
            depth = 256
    while stages > 1 and _shared(rows, channels, depth, stages, coding, item) > card.shared:
        stages, depth = (stages - 1, depth) if stages > 3 or depth == 32 else (stages, depth // 2)
    return Tile(rows, channels, depth, warps, stages=stages)


def stepwise(work: Work, coding: Coding, dtype: str, widest: int, card: Card) -> Blocking:
    """For `by_values` and `by_columns`. Operands of up to `widest` bytes meet as `dtype`."""
    item = max(widest, itemsize(dtype))
    tile = _stepwise_tile(work, coding, item, card)._replace(operands=getattr(tl, dtype))
    # As many programs as fit the card at once.
    together = 1 if tile.warps > 4 or tile.rows > 64 else 4 if item > 2 and tile.rows == 16 else 2
    wanted = together * card.processors // work.programs(tile.rows, tile.channels)
    parts = max(1, min(wanted, _MOST_PARTS, work.depth // _LEAST_PART))
    if dtype == "float32":  # Triton adds each step's sum to the total in plain float32.
        parts = max(parts, ceil_div(work.depth, tile.depth * RUN))
    return Blocking(tile, parts)
