"""The exact inner loop over a quantized weight, in which a thread loads just what the tensor cores want.

The order of K within a product is free, and so is that of the channels. So a thread takes a quarter of a
chunk for a few neighbouring channels, which is one wide load, and nothing passes through shared memory. The
reshapes only tell Triton that this is the tensor cores' layout: a wrong one would cost speed, not values.

The tensor cores take eight rows of `x`. With fewer, the spare ones keep neighbouring groups apart: each is 0
outside one group. The groups then add into one accumulator, and a thread scales the sums of only one of them.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from arrayops.extend import CHUNK, TILE_ROWS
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

_COLUMNS = constexpr(CHUNK // 4)  # A thread's, in a chunk.
LEAST_GROUP = CHUNK // 2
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
def _terms(x: tensor, DTYPE: constexpr) -> tl.tuple:
    """Values of `DTYPE` that add up to `x`, the smallest first."""
    if x.dtype == DTYPE:
        terms = (x,)
    else:
        high, middle, low = thirds(x.to(tl.float32))
        terms = (low, middle, high)
    return terms


@triton.jit
def _lanes(COUNT: constexpr, T: Tile) -> tl.tuple:
    """A column with `COUNT` entries for each thread: which it is, the warp, and `divmod(lane, 4)`."""
    i = tl.arange(0, COUNT * 32 * T.warps)[:, None]
    return i // (32 * T.warps), i // 32 % T.warps, i // 4 % 8, i % 4


@triton.constexpr_function
def _own(channels: int) -> int:
    """The neighbouring channels that a thread has of a tile's."""
    return 4 if channels > TILE_ROWS else 2


@triton.jit
def _channels(left: tensor, block: tensor, eighth: tensor, OWN: constexpr) -> tensor:
    return left + (block * 8 + eighth) * OWN + tl.arange(0, OWN)[None, :]


@triton.jit
def _spread(x: tensor, T: Tile) -> tensor:
    """From the factors of each thread's channels to those of its sums."""
    x = tl.reshape(x, T.channels // 8 // x.shape[1], T.warps, 8, 4, x.shape[1])
    x = tl.reshape(tl.permute(x, 1, 0, 4, 2, 3), T.warps, T.channels, 1, 4, 1)
    width: constexpr = max(8, T.rows)
    return tl.reshape(tl.broadcast_to(x, T.warps, T.channels, width // 8, 4, 2), T.warps, T.channels, width)


@triton.jit
def _by_row(x: tensor, ADJACENT: constexpr, T: Tile) -> tensor:
    """From each thread's activations to the right operand, in an order of K that moves none of them."""
    width: constexpr = max(8, T.rows)
    x = tl.reshape(x, width // 8, _COLUMNS // x.shape[1], T.warps, 8, 4, x.shape[1] // ADJACENT, ADJACENT)
    return tl.reshape(tl.permute(x, 2, 1, 5, 4, 6, 0, 3), T.warps, 4 * _COLUMNS, width)


@triton.jit
def _places(left: tensor, i: tensor, COUNT: constexpr, T: Tile, C: Coding) -> tl.tuple:
    """For `COUNT` loads of each channel: the channels, the warp's first group in step `i`, and the pairs."""
    own: constexpr = _own(T.channels)
    entry, warp, eighth, quarter = _lanes(T.channels // (8 * own) * COUNT, T)
    first = (i * T.warps + warp) * (T.depth // C.group // T.warps)
    pairs = (quarter * COUNT + entry % COUNT) * (_COLUMNS // 2 // COUNT)
    return _channels(left, entry // COUNT, eighth, own), first, pairs


@triton.jit
def _scaled_groups(left: tensor, i: tensor, GROUP: constexpr, T: Tile, C: Coding) -> tl.tuple:
    """For `load_factors`: a thread's channels, and which group from `GROUP` on its sums belong to."""
    channels, first, _ = _places(left, i, 1, T, C)
    own = GROUP + _lanes(channels.shape[0] // (32 * T.warps), T)[3] * 2 // T.rows if T.rows < 8 else GROUP
    return channels, first + own // C.groups * C.groups, first + own


@triton.jit
def _only(terms: tl.tuple, kept: tensor) -> tl.tuple:
    """Zeros where not `kept`. Triton's `where` would take an instruction for each 16 bits."""
    code: constexpr = "and.b32 $0, $1, $2;"
    mask, masked = tl.where(kept, -1, 0).to(tl.int16), ()
    for i in tl.static_range(len(terms)):
        masked += (tl.inline_asm_elementwise(code, "=r,r,r", [terms[i], mask], terms[i].dtype, True, 2),)
    return masked


@triton.jit
def _load_groups(
    rows: Rows, weight: Weight, left: tensor, i: tensor, stop: tensor, T: Tile, C: Coding
) -> tl.tuple:
    """A warp's share of step `i`: each chunk's codes, and the factors and activations for each sum."""
    chunks: constexpr = T.depth // (4 * _COLUMNS) // T.warps
    apart: constexpr = max(1, 8 // T.rows)
    words: constexpr = (C.planes[0].width + 3) // 4
    loads: constexpr = 2 if rows.x.dtype.element_ty.is_fp32() else 1  # Of 16 bytes at most.
    entry, warp, eighth, quarter = _lanes(T.rows * apart // 8 * loads, T)
    x = _row_starts(rows, (entry // loads * 8 + eighth) % T.rows)
    columns = (warp * chunks + eighth // T.rows // C.split) * (4 * _COLUMNS)
    columns += (quarter * loads + entry % loads) * (_COLUMNS // loads) + tl.arange(0, _COLUMNS // loads)[
        None, :
    ]
    x += (i * T.depth + columns).to(tl.int64) * rows.step
    planes, operands = (), ()
    for group in tl.static_range(chunks * C.split):
        if group % C.split == 0:
            channels, first, pairs = _places(left, i, words, T, C)
            planes += (load_codes(weight, channels, first + group, pairs, _COLUMNS // 2 // words, C),)
        if group % apart == 0:
            if group % C.split == 0:
                b = _load(x + group * C.group * rows.step, i * T.depth + group * C.group + columns, stop, T)
            channels, spans, groups = _scaled_groups(left, i, group, T, C)
            operands += ((load_factors(weight, channels, spans, groups, False, C), b),)
    return planes, operands


@triton.jit
def _by_channel(planes: tl.tuple, DTYPE: constexpr, PART: constexpr, T: Tile, C: Coding) -> tensor:
    """From each thread's codes to the left operand, in the order of K that `_by_row` has."""
    words: constexpr = (C.planes[0].width + 3) // 4
    own: constexpr = _own(T.channels)
    a = levels(planes, _places(0, 0, words, T, C)[2], _COLUMNS // 2 // words, C.zero, 1.0, DTYPE, PART, C)
    a = tl.reshape(
        unpaired(a, DTYPE),
        T.channels // (8 * own),
        words,
        T.warps,
        8,
        4,
        own,
        _COLUMNS // words // _ADJACENT,
        _ADJACENT,
    )
    return tl.reshape(tl.permute(a, 2, 0, 5, 3, 1, 6, 4, 7), T.warps, T.channels, 4 * _COLUMNS)


@triton.jit
def _add_groups(total: tensor, loaded: tl.tuple, i: tensor, T: Tile, C: Coding) -> tensor:
    """Chunks that share a scale are summed before it is applied. One with two groups meets each in turn."""
    planes, operands = loaded
    given: constexpr = operands[0][1].dtype
    # A table of real levels may be rounded only to the dtype of both `x` and the result.
    parts: constexpr = max(1, len(C.bfloat16)) if given.is_fp32() or given != T.operands else 1
    narrow: constexpr = tl.float16 if given.is_fp16() and parts == 1 else tl.bfloat16
    apart: constexpr = max(1, 8 // T.rows)
    run: constexpr = min(len(operands), C.sharing) if apart == 1 else 1
    _, _, eighth, quarter = _lanes(operands[0][1].shape[0] // (32 * T.warps), T)
    for first in tl.static_range(0, len(operands), run):
        sums, plain = tl.zeros_like(total), tl.zeros_like(total)
        for turn in tl.static_range(first, first + run):
            units, x = operands[turn]
            terms = _terms(x, narrow)
            if C.split > 1:
                terms = _only(terms, (turn * apart + eighth // T.rows) % C.split == quarter * C.split // 4)
            for chunk in tl.static_range(max(1, apart // C.split)):
                own = _only(terms, eighth // T.rows // C.split == chunk) if apart > C.split else terms
                for part in tl.static_range(parts - 1, -1, -1):
                    a = _by_channel(planes[turn * apart // C.split + chunk], narrow, part, T, C)
                    for term in tl.static_range(min(part, len(own) - 1), len(own)):  # The rest is too small.
                        sums = tl.dot(a, _by_row(own[term], _ADJACENT, T), sums)
            for term in tl.static_range(len(terms) if C.shifted else 0):
                plain = tl.dot(tl.full(a.shape, 1.0, narrow), _by_row(terms[term], 2, T), plain)
        scales, offsets = factors(units, _scaled_groups(0, i, first * apart, T, C)[2], C)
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
    own: constexpr = _own(T.channels)
    total = tl.zeros((T.warps, T.channels, max(8, T.rows)), tl.float32)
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
    if T.rows < 8:
        total = tl.sum(tl.reshape(total, T.warps, T.channels, 8 // T.rows, T.rows), 2)
    sums = tl.reshape(tl.sum(total, 0), T.channels // (8 * own), own, 8, T.rows)
    return tl.reshape(tl.permute(sums, 0, 2, 1, 3), T.channels, T.rows)
