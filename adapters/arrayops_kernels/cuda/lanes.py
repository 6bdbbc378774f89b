"""The exact inner loop over a quantized weight, in which a thread loads just what the tensor cores want.

The order of K within a product is free, and so is that of the channels. So a thread takes a quarter of a
group for a few neighbouring channels, which is one wide load, and nothing passes through shared memory. The
reshapes only tell Triton that this is the tensor cores' layout: a wrong one would cost speed, not values.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from arrayops_kernels.cuda.coding import Coding
from arrayops_kernels.cuda.common import locate, thirds
from arrayops_kernels.cuda.compiler import TRITON
from arrayops_kernels.cuda.conversion import unpaired
from arrayops_kernels.cuda.tiles import Rows, Tile, numbered
from arrayops_kernels.cuda.weights import (
    PAIRS,
    TILE,
    Weight,
    factors,
    levels,
    load_codes,
    load_factors,
)

LEAST_GROUP = 16  # The depth of the tensor cores' product.
# The neighbouring columns that Triton gives one thread in a product with decoded levels.
_ADJACENT = constexpr(4 if TRITON < (3, 8) else 2)


@triton.jit
def _row_starts(rows: Rows, places: tensor) -> tensor:
    """Where there is no row, another stands in, since a mask would cost more."""
    numbers, there = numbered(rows.routes, rows.first + places, rows.stop)
    return rows.x + locate(tl.where(there, numbers, 0), rows.extents, rows.strides)


@triton.jit
def _load(pointers: tensor, k: tensor, stop: tensor, T: Tile) -> tensor:
    return tl.load(pointers, k < stop, 0) if T.ragged else tl.load(pointers)


@triton.jit
def _exact_dot(a: tensor, b: tensor, sums: tensor) -> tensor:
    if b.dtype == tl.float32:
        high, middle, low = thirds(b)
        sums = tl.dot(a, high, tl.dot(a, middle, tl.dot(a, low, sums)))
    else:
        sums = tl.dot(a, b, sums)
    return sums


@triton.jit
def _lanes(COUNT: constexpr, T: Tile) -> tl.tuple:
    """A column with `COUNT` entries for each thread: which it is, the warp, and `divmod(lane, 4)`."""
    i = tl.arange(0, COUNT * 32 * T.warps)[:, None]
    return i // (32 * T.warps), i // 32 % T.warps, i // 4 % 8, i % 4


@triton.jit
def _channels(left: tensor, block: tensor, eighth: tensor, OWN: constexpr) -> tensor:
    return left + (block * 8 + eighth) * OWN + tl.arange(0, OWN)[None, :]


@triton.jit
def _spread(x: tensor, T: Tile) -> tensor:
    """From the factors of each thread's channels to those of its sums."""
    x = tl.reshape(x, T.channels // 8 // x.shape[1], T.warps, 8, 4, x.shape[1])
    x = tl.reshape(tl.permute(x, 1, 0, 4, 2, 3), T.warps, T.channels, 1, 4, 1)
    return tl.reshape(tl.broadcast_to(x, T.warps, T.channels, T.rows // 8, 4, 2), T.warps, T.channels, T.rows)


@triton.jit
def _by_row(x: tensor, ADJACENT: constexpr, T: Tile, C: Coding) -> tensor:
    """From each thread's activations to the right operand, in an order of K that moves none of them."""
    x = tl.reshape(
        x, T.rows // 8, C.group // 4 // x.shape[1], T.warps, 8, 4, x.shape[1] // ADJACENT, ADJACENT
    )
    return tl.reshape(tl.permute(x, 2, 1, 5, 4, 6, 0, 3), T.warps, C.group, T.rows)


@triton.jit
def _group_places(left: tensor, i: tensor, step: constexpr, COUNT: constexpr, T: Tile, C: Coding) -> tl.tuple:
    """For `COUNT` loads of each channel: the channels, the warp's first and present groups, the pairs."""
    steps: constexpr = T.depth // C.group // T.warps
    own: constexpr = 4 if T.channels > TILE else 2
    entry, warp, eighth, quarter = _lanes(T.channels // (8 * own) * COUNT, T)
    first = (i * T.warps + warp) * steps
    pairs = (quarter * COUNT + entry % COUNT) * (C.group // 8 // COUNT)
    return _channels(left, entry // COUNT, eighth, own), first, first + step, pairs


@triton.jit
def _load_groups(
    rows: Rows, weight: Weight, left: tensor, i: tensor, stop: tensor, T: Tile, C: Coding
) -> tl.tuple:
    """For each of a warp's groups in step `i`: the codes, the factors and the activations."""
    steps: constexpr = T.depth // C.group // T.warps
    words: constexpr = (C.group // 8 * C.planes[0].width + PAIRS - 1) // PAIRS
    loads: constexpr = C.group // 16 if rows.x.dtype.element_ty.is_fp32() else 1  # Of 16 bytes at most.
    entry, warp, eighth, quarter = _lanes(T.rows // 8 * loads, T)
    x = _row_starts(rows, entry // loads * 8 + eighth)
    columns = warp * (steps * C.group) + (quarter * loads + entry % loads) * (C.group // 4 // loads)
    columns += tl.arange(0, C.group // 4 // loads)[None, :]
    x += (i * T.depth + columns).to(tl.int64) * rows.step
    loaded = ()
    for step in tl.static_range(steps):
        channels, _, groups, pairs = _group_places(left, i, step, words, T, C)
        planes = load_codes(weight, channels, groups, pairs, C.group // 8 // words, C)
        channels, first, groups, _ = _group_places(left, i, step, 1, T, C)
        units = load_factors(weight, channels, first + step // C.groups * C.groups, groups, C)
        b = _load(x + step * C.group * rows.step, i * T.depth + step * C.group + columns, stop, T)
        loaded += ((planes, units, b),)
    return loaded


@triton.jit
def _by_channel(
    planes: tl.tuple, i: tensor, step: constexpr, DTYPE: constexpr, PART: constexpr, T: Tile, C: Coding
) -> tensor:
    """From each thread's codes to the left operand, in the order of K that `_by_row` has."""
    words: constexpr = (C.group // 8 * C.planes[0].width + PAIRS - 1) // PAIRS
    own: constexpr = 4 if T.channels > TILE else 2
    _, _, groups, pairs = _group_places(0, i, step, words, T, C)
    a = unpaired(levels(planes, groups, pairs, C.group // 8 // words, C.zero, 1.0, DTYPE, PART, C), DTYPE)
    a = tl.reshape(
        a, T.channels // (8 * own), words, T.warps, 8, 4, own, C.group // 4 // words // _ADJACENT, _ADJACENT
    )
    return tl.reshape(tl.permute(a, 2, 0, 5, 3, 1, 6, 4, 7), T.warps, T.channels, C.group)


@triton.jit
def _add_groups(total: tensor, loaded: tl.tuple, i: tensor, T: Tile, C: Coding) -> tensor:
    """Groups that share a scale are summed before it is applied."""
    given: constexpr = loaded[0][2].dtype
    # A table of real levels may be rounded only to the dtype of both `x` and the result.
    parts: constexpr = (
        len(C.bfloat16) if len(C.bfloat16) > 0 and (given.is_fp32() or given != T.operands) else 1
    )
    narrow: constexpr = tl.float16 if given.is_fp16() and parts == 1 else tl.bfloat16
    run: constexpr = min(len(loaded), C.sharing)
    for first in tl.static_range(0, len(loaded), run):
        sums, plain = tl.zeros_like(total), tl.zeros_like(total)
        for step in tl.static_range(first, first + run):
            planes, units, b = loaded[step]
            if given.is_fp16() and parts > 1:
                b = b.to(tl.float32)
            for part in tl.static_range(parts - 1, -1, -1):
                sums = _exact_dot(
                    _by_channel(planes, i, step, narrow, part, T, C), _by_row(b, _ADJACENT, T, C), sums
                )
            if C.shifted:
                plain = _exact_dot(
                    tl.full((T.warps, T.channels, C.group), 1.0, narrow), _by_row(b, 2, T, C), plain
                )
        scales, offsets = factors(units, _group_places(0, i, first, 1, T, C)[2], C)
        total += sums * _spread(scales, T)
        if C.shifted:
            total -= plain * _spread(offsets, T)
    return total


@triton.jit
def _fetch(weight: Weight, left: tensor, i: tensor, stop: tensor, T: Tile, C: Coding) -> None:
    """The codes and scales of step `i`, if all of it lies before `stop`. A thread asks for one tile's."""
    if T.fetches:
        thread = tl.arange(0, 32 * T.warps)
        tile = tl.minimum(left // TILE + thread // 2, weight.last_tile).to(tl.int64)
        codes: constexpr = T.depth // (2 * PAIRS) * C.bits * TILE
        units: constexpr = T.depth // (C.group * C.groups) * C.units * TILE
        address = tl.where(
            thread % 2 == 0,
            (weight.codes + tile * weight.codes_stride + i * codes).to(tl.int64),
            (weight.scales + tile * weight.scales_stride + i * units).to(tl.int64),
        )
        size = tl.where(thread % 2 == 0, 4 * codes, C.unit // 8 * units)
        size = tl.where((thread < T.channels // 8) & ((i + 1) * T.depth <= stop), size, 0)
        code: constexpr = (
            "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; }"
        )
        tl.inline_asm_elementwise(code, "=r,l,r", [address, size], tl.int32, False, 1)


@triton.jit
def by_groups(
    rows: Rows, weight: Weight, left: tensor, start: tensor, stop: tensor, T: Tile, C: Coding
) -> tensor:
    """Exact, for few rows: each group's levels meet `x`, and its scale multiplies the float32 sum.

    The warps share out K, so that few channels keep a multiprocessor busy.
    """
    own: constexpr = 4 if T.channels > TILE else 2
    total = tl.zeros((T.warps, T.channels, T.rows), tl.float32)
    first, last = start // T.depth, (stop - 1) // T.depth
    if T.stages > 1:  # The next step's loads are in flight, to registers, during this one.
        loaded = _load_groups(rows, weight, left, first, stop, T, C)
        for i in range(first, last):
            following = _load_groups(rows, weight, left, i + 1, stop, T, C)
            _fetch(weight, left, i + 2, stop, T, C)
            total = _add_groups(total, loaded, i, T, C)
            loaded = following
        total = _add_groups(total, loaded, last, T, C)
    else:
        for i in range(first, last + 1):
            loaded = _load_groups(rows, weight, left, i, stop, T, C)
            _fetch(weight, left, i + 1, stop, T, C)
            total = _add_groups(total, loaded, i, T, C)
    sums = tl.reshape(tl.sum(total, 0), T.channels // (8 * own), own, 8, T.rows)
    return tl.reshape(tl.permute(sums, 0, 2, 1, 3), T.channels, T.rows)
