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
        shape: constexpr = x.shape[:-1] + (x.shape[-1] * TIMES,)
        x = tl.reshape(tl.broadcast_to(tl.expand_dims(x, -1), x.shape + (TIMES,)), shape)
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
def _in_place(words: tensor, shift: tensor, second: tensor, ZERO: constexpr, C: Coding) -> tensor:
    """`_as_floats` for codes that lie `shift` bits up in their bytes. float16 can leave them there."""
    both = _pick(words, 0x64, second * 0x0202 + 0x4140) & (
        ((1 << C.bits) - 1 << shift) * 0x10001 | 0x64006400
    )
    start = -(1024 >> shift) - ZERO
    return _fma(both, (15 - shift << 10) * 0x10001, _twice(start.to(tl.float32), tl.float16), tl.float16)


@triton.jit
def _in_chunk(groups: tensor, pairs: tensor, C: Coding) -> tensor:
    if C.group < 2 * PAIRS:
        pairs += (groups & 1) * (C.group // 2)
    return pairs


@triton.jit
def load_codes(
    weight: Weight, rows: tensor, groups: tensor, pairs: tensor, COUNT: constexpr, C: Coding
) -> tl.tuple:
    """Each plane's words, on a new last axis, for `COUNT` pairs from number `pairs` of `groups` on.

    The pairs start on a multiple of `COUNT` and lie in one chunk. Groups past the row's end have codes of 0.
    """
    chunks = weight.codes + _row_offsets(rows, weight.codes_stride, weight.last_tile)
    chunks += groups // (2 * PAIRS // C.group) * (C.bits * TILE)
    planes = ()
    for i in tl.static_range(len(C.planes)):
        first = chunks + (C.planes[i].word + _in_chunk(groups, pairs, C) * C.planes[i].width // PAIRS) * TILE
        places = tl.arange(0, (COUNT * C.planes[i].width + PAIRS - 1) // PAIRS) * TILE
        planes += (_load(weight, tl.expand_dims(first, -1) + places, tl.expand_dims(groups, -1), C),)
    return planes


@triton.jit
def levels(
    planes: tl.tuple,
    groups: tensor,
    pairs: tensor,
    COUNT: constexpr,
    ZERO: constexpr,
    DTYPE: constexpr,
    C: Coding,
) -> tensor:
    """The codes that `load_codes` gave, less `ZERO`, with the `COUNT` pairs on the last axis."""
    pair = tl.expand_dims(_in_chunk(groups, pairs, C), -1) + tl.arange(0, COUNT)
    quad, second = pair >> 1, pair & 1
    if DTYPE.is_fp16() and len(C.planes) == 1 and C.bits < 8 and len(C.table) == 0:
        found = _in_place(
            _repeated(planes[0], COUNT // planes[0].shape[-1]), quad * C.bits % 8, second, ZERO, C
        )
    else:
        bytes, selector = _as_bytes(planes, quad, second, COUNT, C)
        found = _as_floats(bytes, selector, ZERO, C.bits == 8 or len(C.table) > 0, DTYPE)
    return found


@triton.jit
def _as_bytes(planes: tl.tuple, quad: tensor, second: tensor, COUNT: constexpr, C: Coding) -> tl.tuple:
    """Words with a byte for each code or its entry in the table, and the selectors of each pair's two."""
    for i in tl.static_range(len(C.planes)):
        words = _repeated(planes[i], COUNT // planes[i].shape[-1])
        if len(C.table) > 0:  # Half a word is two columns of each of two quads.
            bytes = _looked_up(words >> 16 * second, C)
            selector = (quad & 1) * 0x0101 + 0x4240
        else:
            if C.planes[i].width < 8:
                words = words >> quad * C.planes[i].width % 8 & (0x01010101 << C.planes[i].width) - 0x01010101
            bytes = words if i == 0 else bytes | words << C.planes[i].low
            selector = second * 0x0202 + 0x4140
    return bytes, selector


@triton.jit
def _position(groups: tensor, F: Factor, C: Coding) -> tensor:
    """In bits, from the start of the field's first unit."""
    return (groups & C.groups - 1) * F.step + F.first % C.unit


@triton.jit
def load_factors(weight: Weight, rows: tensor, spans: tensor, groups: tensor, C: Coding) -> tl.tuple:
    """The units that hold each of `C.factors`. `spans` has any group of the same span as each of `groups`."""
    records = weight.scales + _row_offsets(rows, weight.scales_stride, weight.last_tile)
    if C.groups == 1:
        spans = groups
    units = ()
    for i in tl.static_range(len(C.factors)):
        unit = spans // C.groups * C.units + C.factors[i].first // C.unit
        if C.factors[i].step > 0:
            unit += _position(groups, C.factors[i], C) // C.unit
        units += (_load(weight, records + unit * TILE, spans, C),)
    return units


@triton.jit
def _factor(units: tl.tuple, groups: tensor, AT: constexpr, C: Coding) -> tensor:
    stored = units[AT].to(tl.int32)
    if C.groups > 1:  # A byte in the mantissa of 2 ** 15 converts faster than by instruction. Nothing rounds.
        block, shift = (
            units[AT + 1].to(tl.float16, bitcast=True).to(tl.float32),
            _position(groups, C.factors[AT], C) % C.unit,
        )
        if C.factors[AT].bits <= 4:  # A wider one has a byte to itself.
            stored = stored >> shift % 8 & 0x0F0F
        raised = _pick(stored, 0x47000000, 0x7404 + shift // 8 * 16).to(tl.float32, bitcast=True)
        value = tl.fma(raised, block, block * -(32768.0 + C.factors[AT].zero))
    elif C.exponents:  # 2 ** (n - 128), of which the lowest two are subnormal.
        value = tl.where(stored < 2, 0x00200000 << stored % 2, stored - 1 << 23).to(tl.float32, bitcast=True)
    else:
        value = units[AT].to(tl.float16, bitcast=True).to(tl.float32)
    return value


@triton.jit
def factors(units: tl.tuple, groups: tensor, C: Coding) -> tl.tuple:
    """The float32 scales and offsets that `load_factors` gave."""
    scales = _factor(units, groups, 0, C)
    return scales, _factor(units, groups, len(units) // 2, C) if C.offsets else tl.zeros_like(scales)


@triton.jit
def _rounded_twice(x: tensor, DTYPE: constexpr) -> tensor:
    """`_twice` by one instruction, which is also four times as fast as the one for a single value."""
    code: constexpr = "cvt.rn.f16x2.f32 $0, $1, $1;" if DTYPE.is_fp16() else "cvt.rn.bf16x2.f32 $0, $1, $1;"
    return tl.inline_asm_elementwise(code, "=r,f", [x], tl.int32, True, 1)


@triton.jit
def _scaled(found: tensor, scales: tensor, offsets: tensor, DTYPE: constexpr, C: Coding) -> tensor:
    """Pairs of 16-bit values from pairs of levels around `C.centre`, with each group on the last axis.

    Such levels keep a rounded offset from cancelling against a rounded product.
    """
    added = _twice(0.0, DTYPE)
    if C.offsets:
        added = tl.expand_dims(_rounded_twice((C.centre - C.zero) * scales - offsets, DTYPE), -1)
    stored: constexpr = DTYPE.is_fp16() and C.groups == 1 and not C.exponents
    return _fma(
        found,
        tl.expand_dims(_twice(scales, DTYPE) if stored else _rounded_twice(scales, DTYPE), -1),
        added,
        DTYPE,
    )


@triton.jit
def values(
    weight: Weight, rows: tensor, first: tensor, COLUMNS: constexpr, DTYPE: constexpr, C: Coding
) -> tensor:
    """`(len(rows), COLUMNS)`, from the group `first` on. float32 is exact, and the others round twice."""
    count: constexpr = rows.shape[0]
    wide: constexpr = DTYPE.is_fp32()
    paired: constexpr = tl.float16 if wide else DTYPE
    # `first` starts a chunk, so where a group lies in its word or unit is known without it.
    chunks = 2 * PAIRS // C.group * tl.arange(0, COLUMNS // (2 * PAIRS))[None, :]
    groups, start = tl.arange(0, COLUMNS // C.group)[None, :], tl.zeros((1, 1), tl.int32)
    planes = load_codes(weight, rows[:, None], first + chunks, start, PAIRS, C)
    found = levels(planes, start, start, PAIRS, C.zero if wide else C.centre, paired, C)
    found = tl.reshape(found, count, COLUMNS // C.group, C.group // 2)
    units = load_factors(weight, rows[:, None], first + groups, first + groups, C)
    scales, offsets = factors(units, groups, C)
    if wide:
        found = unpaired(found, paired).to(DTYPE) * scales[:, :, None, None]
        if C.offsets:
            found -= offsets[:, :, None, None]
    else:
        found = unpaired(_scaled(found, scales, offsets, DTYPE, C), DTYPE)
    return tl.reshape(found, count, COLUMNS)
