"""The tile for each kind of product. The figures were fitted on an H100."""

from typing import NamedTuple

import triton.language as tl

from arrayops.extend import CHUNK, itemsize
from arrayops_kernels.cuda.coding import Coding
from arrayops_kernels.cuda.dealing import ROUND
from arrayops_kernels.cuda.program import Card, ceil_div, power_of_two
from arrayops_kernels.cuda.tiles import Tile

_FEW_ROWS = 16  # Up to here the exact product is also the fastest.
_DEALT = 1 << 25  # Weights whose quicker decoding pays for a launch that deals `x`. Tables need a quarter.
RUN = 512  # Terms that one chain of float32 additions sums within the error bound.
_LEAST_PART = 512  # Columns of K that are worth a program's partial sums.
_SHORT = 4096  # Columns of K that are too few for eight warps with 16 rows each.
_MOST_PARTS = 16  # With more, adding them up costs what they save.
_LEAST_SIDE = 16  # Of the tensor cores' operands.
_SHALLOW = 64  # Columns of K under which a large tile has no loop to pay for its start and its end.


class _Small(NamedTuple):
    """How to cut up a dense product that leaves large tiles idle.

    Attributes:
        waves: The programs to aim at for each multiprocessor.
        least, most, warp: Sums in a tile, and for a warp.
        step: The bytes of a row that a small tile takes at once.
        part: The fewest columns of K in one.
    """

    waves: int
    least: int
    most: int
    warp: int
    step: int
    part: int


_SMALL_NARROW, _SMALL_WIDE = _Small(1, 256, 4096, 64, 512, 256), _Small(2, 512, 2048, 256, 128, 64)


class Blocking(NamedTuple):
    """A tile, and the parts into which to split K."""

    tile: Tile
    parts: int = 1


class Reading(NamedTuple):
    """How the operands can be loaded.

    Attributes:
        widest: The bytes of the widest dense element.
        wide: Whether dense ones come in whole vectors. A large tile has no registers for single loads.
        dealable: Whether `x` may be copied into the order of `dealing.py`.
    """

    widest: int
    wide: bool
    dealable: bool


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


def _decodes_much(work: Work, coding: Coding) -> bool:
    """Whether to deal `x`."""
    decoded = work.programs(256, 1) * work.depth
    return not _simple(coding) and decoded >= (_DEALT // 4 if coding.table or coding.float16 else _DEALT)


def few_rows(work: Work, coding: Coding) -> bool:
    """Whether `by_groups` is the faster. Short groups with offsets give it the most sums to scale."""
    dear = coding.shifted and coding.split > 1 and _decodes_much(work, coding)
    return work.rows <= _FEW_ROWS // (1 + dear)


def _scattered(work: Work, coding: Coding) -> bool:
    """Whether a row or two meet narrow codes in several planes, whose many loads need a step's lead."""
    return work.rows <= 2 and coding.bits < 4 and len(coding.planes) > 1 and coding.split == 1


def _tabled(work: Work, coding: Coding) -> bool:
    """Whether they meet codes of 4 bits with a table, and one plain scale for a chunk or more."""
    plain = coding.split == _units(coding) == 1
    return work.rows <= 2 and coding.bits == 4 and plain and not _simple(coding)


def _spare_rows(work: Work, coding: Coding, dtype: str, scarce: bool) -> Tile:
    """For up to 4 rows, where the spare ones keep groups apart. Its depth is the chunks for each warp."""
    rows = max(2, power_of_two(work.rows))
    if dtype == "float32":  # Its three terms take registers.
        return Tile(rows, 32, 4, 8 if scarce else 4, registers=168 if coding.bfloat16 else 128)
    if scarce:
        long = rows == 2 and coding.bits == 4 and coding.split == 1 and not coding.table
        return Tile(rows, 16, 8 if long else 4, 8, stages=2, registers=128)
    if _scattered(work, coding):
        return Tile(rows, 32, 4, 4, stages=2, registers=128)
    if _light(coding):  # With 72 registers, a multiprocessor holds seven programs.
        return Tile(rows, 32, 4, 4, stages=2, registers=72 if rows == 2 else 128)
    if _tabled(work, coding):
        return Tile(rows, 16, 4, 4, stages=2, registers=72)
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
    leads = not scarce and (_scattered(work, coding) or _tabled(work, coding))
    apart = coding.sharing == 1 or dtype == "float32" or leads
    if work.rows <= 4 and apart and not routed:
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


def _stepwise_tile(work: Work, coding: Coding, item: int, dealable: bool, card: Card) -> Tile:
    """Decoding costs the same for any number of rows, so a tile has many if the card stays busy."""
    hopper = card.architecture == 90
    rows = max(_LEAST_SIDE, min(128, power_of_two(work.rows)))
    if hopper and item <= 2 and work.rows > 128 and work.programs(256, 128) >= _busy(card):
        rows = 256
    programs, few = work.programs(rows, 128), rows <= 64
    wide = programs * ceil_div(work.depth, 2 * _LEAST_PART) >= (card.processors if few else _busy(card))
    channels, warps = 128 if wide else 64, 8 if wide and not few else 4
    depth, stages = (32, 3) if item > 2 else (128, 3) if coding.bits else (64, 4)
    decodes = hopper and coding.bits > 0 and item <= 2
    dealt = decodes and dealable and _decodes_much(work, coding) and (few or coding.unit > 8)
    if decodes and few and wide:
        if (
            _busy(card) <= programs <= card.processors
        ):  # Each has a multiprocessor to itself, or two halves do.
            whole = coding.split == 1 or (dealt and rows == 32)
            channels, warps, depth = (128, 8, 256) if whole else (64, 4, 256 if rows == 16 else 128)
            # After a brief launch, programs pile up on some multiprocessors unless shared memory is full.
            stages += dealt and rows == (32 if whole else 64)
        elif rows <= 32 and programs > card.processors:
            depth, warps = 256, 8 if dealt else warps
    while stages > 1 and _shared(rows, channels, depth, stages, coding, item) > card.shared:
        stages, depth = (stages - 1, depth) if stages > 3 or depth == 32 else (stages, depth // 2)
    return Tile(rows, channels, depth, warps, stages=stages, dealt=dealt and depth >= ROUND)


def _busy(card: Card) -> int:
    return card.processors * 3 // 4


def _small(work: Work, item: int, card: Card) -> Blocking:
    grain = _SMALL_WIDE if item > 2 else _SMALL_NARROW
    rows, channels = (max(_LEAST_SIDE, min(128, power_of_two(n))) for n in (work.rows, work.channels))
    while (sums := rows * channels) > grain.least and (
        sums > grain.most or work.programs(rows, channels) < grain.waves * card.processors
    ):
        rows, channels = (rows // 2, channels) if rows >= channels else (rows, channels // 2)
    step = grain.step if sums <= 4 * _SMALL_NARROW.least else _SMALL_WIDE.step
    depth = max(_LEAST_SIDE * (1 + (item == 1)), min(power_of_two(work.depth), step // max(2, item)))
    wanted = 2 * card.processors // work.programs(rows, channels)
    parts = max(1, min(wanted, 2 * _MOST_PARTS, work.depth // grain.part))
    stages = 3 if work.depth > 2 * depth * parts else 1
    return Blocking(Tile(rows, channels, depth, max(1, min(4, sums // grain.warp)), stages=stages), parts)


def stepwise(work: Work, coding: Coding, dtype: str, reading: Reading, card: Card) -> Blocking:
    """For `by_values` and `by_columns`, whose operands meet as `dtype`."""
    item = max(reading.widest, itemsize(dtype))
    tile = _stepwise_tile(work, coding, item, reading.dealable, card)
    # As many programs as fit the card at once.
    together = 1 if tile.warps > 4 or tile.rows > 64 else 4 if item > 2 and tile.rows == 16 else 2
    programs = work.programs(tile.rows, tile.channels)
    parts = max(1, min(together * card.processors // programs, _MOST_PARTS, work.depth // _LEAST_PART))
    if not coding.bits and (programs * parts < _busy(card) or work.depth < _SHALLOW or not reading.wide):
        tile, parts = _small(work, item, card)
    if dtype == "float32":  # Triton adds each step's sum to the total in plain float32.
        parts = max(parts, ceil_div(work.depth, tile.depth * RUN))
    return Blocking(tile._replace(operands=getattr(tl, dtype)), parts)
