"""The tile for each kind of product. The figures were fitted on an H100."""

from typing import Any, NamedTuple

import triton.language as tl

from arrayops.extend import itemsize
from arrayops_kernels.cuda.coding import Coding
from arrayops_kernels.cuda.program import Card, ceil_div, power_of_two
from arrayops_kernels.cuda.tiles import Tile

FEW_ROWS = 32  # Up to here the exact product is also the fastest.
TUNE: dict[str, Any] = {}


class Blocking(NamedTuple):
    """
    Attributes:
        parts: Into which to split K.
        stages: Steps whose loads are in flight at once.
        ahead: Columns of the weight to fetch while the kernel before drains.
    """

    tile: Tile
    parts: int = 1
    stages: int = 1
    ahead: int = 0


class Work(NamedTuple):
    matrices: int
    rows: int
    channels: int
    depth: int

    def programs(self, rows: int, channels: int) -> int:
        return self.matrices * ceil_div(self.rows, rows) * ceil_div(self.channels, channels)


def exact(work: Work, coding: Coding, dtype: str, card: Card) -> Blocking:
    """For `by_groups`, with `x` of `dtype`."""
    if "exact" in TUNE:
        return TUNE["exact"]
    rows = max(8, min(32, power_of_two(work.rows)))
    channels = 64 if work.programs(rows, 64) >= 2 * card.processors and rows > 8 else 32
    warps = 8
    return Blocking(Tile(rows, channels, coding.group * warps * (4 if rows <= 16 else 2), warps))


def stepwise(work: Work, coding: Coding, dtype: str, precision: str, card: Card) -> Blocking:
    """For `by_values` and `by_columns`, with operands of `dtype`."""
    if "stepwise" in TUNE:
        return TUNE["stepwise"]
    wide = itemsize(dtype) > 2
    rows = max(16, min(64 if wide else 128, power_of_two(work.rows)))
    channels = 64 if wide or work.channels <= 64 else 128
    depth = 32 if wide else 128 if coding.bits and card.shared > 160_000 else 64
    parts = max(1, min(16, card.processors // work.programs(rows, channels), work.depth // 512))
    warps = 8 if channels == 128 and rows >= 64 else 4
    return Blocking(Tile(rows, channels, depth, warps, operands=getattr(tl, dtype), precision=precision), parts, 3)
