"""Reading a quantized matrix. Every CUDA kernel decodes through these functions.

Levels are small integers, which float16 and bfloat16 hold exactly, so they are made two to a register.
The functions work element by element, on index tensors of any shape that broadcast together.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from arrayops.extend import CHUNK, TILE_ROWS
from arrayops_kernels.cuda.coding import Coding, Factor

TILE = constexpr(TILE_ROWS)
PAIRS = constexpr(CHUNK // 2)  # Of neighbouring columns, in a chunk.


class Weight(NamedTuple):
    """One matrix. Its strides go from a tile to the one below, and `groups` is the number in a row."""

    codes: Any
    scales: Any
    codes_stride: Any
    scales_stride: Any
    groups: Any
    last_tile: Any


@triton.jit
def _pick(low: tensor, high: tensor, selector: tensor) -> tensor:
    """Each of the selector's low four nibbles, which must be below 8, picks a byte of two words."""
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], tl.int32, True, 1
    )


@triton.jit
def _row_offsets(rows: tensor, stride: tensor, last_tile: tensor) -> tensor:
    """Rows past the last tile repeat it."""
    return tl.minimum(rows // TILE, last_tile).to(tl.int64) * stride + rows % TILE


@triton.jit
def _load(weight: Weight, pointers: tensor, groups: tensor, C: Coding) -> tensor:
    return tl.load(pointers, groups < weight.groups, 0) if C.ragged else tl.load(pointers)


@triton.jit
def _repeated(x: tensor, TIMES: constexpr) -> tensor:
    """Each entry of the last axis several times over."""
    if TIMES > 1:
        shape: constexpr = x.shape[:-1] + (x.shape[-1] * TIMES,)  # noqa: RUF005
        x = tl.reshape(tl.broadcast_to(tl.expand_dims(x, -1), x.shape + (TIMES,)), shape)  # noqa: RUF005
    return x


@triton.jit
def _looked_up(nibbles: tensor, C: Coding) -> tensor:
    """The table's bytes for the low four nibbles."""
    within = nibbles & 0x7777
    halves = nibbles >> 1 & 0x4444 | 0x3210
    return _pick(_pick(C.table[0], C.table[1], within), _pick(C.table[2], C.table[3], within), halves)


@triton.jit
def _fma(a: tensor, b: tensor, c: tensor, DTYPE: constexpr) -> tensor:
    """On both halves of each word."""
    code: constexpr = "fma.rn.f16x2 $0, $1, $2, $3;" if DTYPE.is_fp16() else "fma.rn.bf16x2 $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(code, "=r,r,r,r", [a, b, c], tl.int32, True, 1)


@triton.jit
def _twice(x: tensor, DTYPE: constexpr) -> tensor:
    """A word with `x` in both halves."""
    return tl.cast(x, DTYPE).to(tl.uint16, bitcast=True).to(tl.int32) * 0x10001


@triton.jit
def unpaired(words: tensor, DTYPE: constexpr) -> tensor:
    """The halves of each word, on a new last axis."""
    return tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(DTYPE, bitcast=True)


@triton.jit
def _as_floats(bytes: tensor, selector: tensor, ZERO: constexpr, WIDE: constexpr, DTYPE: constexpr) -> tensor:
    """Two bytes, less `ZERO`. Each becomes the low bits of a float whose last place is worth 1."""
    if DTYPE.is_fp16():
        both, start = _pick(bytes, 0x64, selector), _twice(-1024.0 - ZERO, DTYPE)
    else:
        both, start = _pick(bytes, 0x43, selector), _twice(-128.0 - ZERO, DTYPE)
        if WIDE:  # bfloat16 has room for seven bits. The eighth says whether to subtract 256 or 128.
            tl.static_assert(ZERO == 128)
            both, start = both & 0x7F7F7F7F, both & 0x00800080 ^ start
    return _fma(both, _twice(1.0, DTYPE), start, DTYPE)


@triton.jit
def levels(
    weight: Weight,
    rows: tensor,
    groups: tensor,
    pairs: tensor,
    COUNT: constexpr,
    ZERO: constexpr,
    DTYPE: constexpr,
    C: Coding,
) -> tensor:
    """`(*shape, COUNT)`: the codes less `ZERO` of `COUNT` pairs, from number `pairs` of `groups` on.

    The pairs start on a multiple of `COUNT` and lie in one chunk. Groups past the row's end have codes of 0.
    """
    per_chunk: constexpr = 2 * PAIRS // C.group
    pairs += groups % per_chunk * (C.group // 2) if per_chunk > 1 else 0
    chunks = weight.codes + _row_offsets(rows, weight.codes_stride, weight.last_tile)
    chunks += groups // per_chunk * (C.bits * TILE)
    pair = tl.expand_dims(pairs, -1) + tl.arange(0, COUNT)
    quad, second = pair >> 1, pair & 1
    for i in tl.static_range(len(C.planes)):
        first = chunks + (C.planes[i].word + pairs * C.planes[i].width // PAIRS) * TILE
        places = tl.arange(0, (COUNT * C.planes[i].width + PAIRS - 1) // PAIRS) * TILE
        words = _load(weight, tl.expand_dims(first, -1) + places, tl.expand_dims(groups, -1), C)
        words = _repeated(words, COUNT // words.shape[-1])
        if len(C.table) > 0:  # Half a word is two columns of each of two quads.
            bytes = _looked_up(words >> 16 * second, C)
            selector = (quad & 1) * 0x0101 + 0x4240
        else:
            if C.planes[i].width < 8:
                words = words >> quad * C.planes[i].width % 8 & (0x01010101 << C.planes[i].width) - 0x01010101
            bytes = words if i == 0 else bytes | words << C.planes[i].low
            selector = second * 0x0202 + 0x4140
    return _as_floats(bytes, selector, ZERO, C.bits == 8 or len(C.table) > 0, DTYPE)


@triton.jit
def _field(weight: Weight, records: tensor, spans: tensor, groups: tensor, F: Factor, C: Coding) -> tl.tuple:
    """The units that hold a field's elements, and the bit of each at which its element starts."""
    position = groups % C.groups * F.step + F.first % C.unit
    unit = spans // C.groups * C.units + position // C.unit + F.first // C.unit
    return _load(weight, records + unit * TILE, spans, C), position % C.unit


@triton.jit
def _factor(
    weight: Weight, records: tensor, spans: tensor, groups: tensor, F: Factor, BLOCK: Factor, C: Coding
) -> tensor:
    stored, shift = _field(weight, records, spans if C.groups > 1 else groups, groups, F, C)
    if F.kind == "float":
        value = stored.to(tl.float16, bitcast=True).to(tl.float32)
    elif F.kind == "exponent":  # 2 ** (n - 128), of which the lowest two are subnormal.
        stored = stored.to(tl.int32)
        value = tl.where(stored < 2, 0x00200000 << stored % 2, stored - 1 << 23).to(tl.float32, bitcast=True)
    else:  # A byte in the mantissa of 2 ** 15 converts faster than by instruction. Nothing rounds.
        block = _field(weight, records, spans, spans, BLOCK, C)[0].to(tl.float16, bitcast=True).to(tl.float32)
        stored = stored.to(tl.int32)
        if F.bits <= 4:  # A wider one has a byte to itself.
            stored = stored >> shift % 8 & 0x0F0F
        raised = _pick(stored, 0x47000000, 0x7404 + shift // 8 * 16).to(tl.float32, bitcast=True)
        value = tl.fma(raised, block, block * -(32768.0 + F.zero))
    return value


@triton.jit
def factors(weight: Weight, rows: tensor, spans: tensor, groups: tensor, C: Coding) -> tl.tuple:
    """The float32 scales and offsets of `groups`. `spans` has any group of the same span as each."""
    records = weight.scales + _row_offsets(rows, weight.scales_stride, weight.last_tile)
    scales = _factor(weight, records, spans, groups, C.scales, C.block_scales, C)
    if C.offsets.bits == 0:
        offsets = tl.zeros_like(scales)
    else:
        offsets = _factor(weight, records, spans, groups, C.offsets, C.block_offsets, C)
    return scales, offsets


@triton.jit
def values(
    weight: Weight, rows: tensor, first: tensor, COLUMNS: constexpr, DTYPE: constexpr, C: Coding
) -> tensor:
    """`(len(rows), COLUMNS)`, from the group `first` on. float32 is exact, and the others round twice."""
    per_chunk: constexpr = 2 * PAIRS // C.group
    count: constexpr = rows.shape[0]
    narrow: constexpr = tl.float32 != DTYPE
    # Levels around 0 keep a rounded offset from cancelling against a rounded product.
    zero: constexpr = (1 << C.bits - 1) if narrow and C.offsets.bits > 0 else C.zero
    chunks = first + per_chunk * tl.arange(0, COLUMNS // (2 * PAIRS))[None, :]
    start = tl.zeros((1, 1), tl.int32)
    paired: constexpr = DTYPE if narrow else tl.float16
    found = levels(weight, rows[:, None], chunks, start, PAIRS, zero, paired, C)
    found = tl.reshape(found, count, COLUMNS // C.group, C.group // 2)
    groups = first + tl.arange(0, COLUMNS // C.group)[None, :]
    scales, offsets = factors(weight, rows[:, None], groups, groups, C)
    if narrow:
        added = _twice(0.0, DTYPE)
        if C.offsets.bits > 0:
            added = _twice((zero - C.zero) * scales - offsets, DTYPE)[:, :, None]
        found = unpaired(_fma(found, _twice(scales, DTYPE)[:, :, None], added, DTYPE), DTYPE)
    else:
        found = unpaired(found, paired).to(DTYPE) * scales[:, :, None, None]
        if C.offsets.bits > 0:
            found -= offsets[:, :, None, None]
    return tl.reshape(found, count, COLUMNS)
