"""Reading a quantized matrix. Every CUDA kernel decodes through these functions.

The functions work element by element, on index tensors of any shape that broadcast together.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from arrayops.extend import CHUNK, TILE_ROWS
from arrayops_kernels.cuda.coding import Coding, Factor
from arrayops_kernels.cuda.conversion import converted, paired_fma, pick, twice, unpaired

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
def load_codes(
    weight: Weight, rows: tensor, groups: tensor, pairs: tensor, COUNT: constexpr, C: Coding
) -> tl.tuple:
    """Each plane's words, on a new last axis, for `COUNT` pairs from number `pairs` on.

    They start on a multiple of `COUNT`, in the chunk that `groups` starts. Past the row's end, codes are 0.
    """
    chunks = weight.codes + _row_offsets(rows, weight.codes_stride, weight.last_tile)
    chunks += groups // (2 * PAIRS // C.group) * (C.bits * TILE)
    planes = ()
    for i in tl.static_range(len(C.planes)):
        first = chunks + (C.planes[i].word + pairs * C.planes[i].width // PAIRS) * TILE
        places = tl.arange(0, (COUNT * C.planes[i].width + PAIRS - 1) // PAIRS) * TILE
        planes += (_load(weight, tl.expand_dims(first, -1) + places, tl.expand_dims(groups, -1), C),)
    return planes


@triton.jit
def levels(
    planes: tl.tuple,
    pairs: tensor,
    COUNT: constexpr,
    ZERO: constexpr,
    GAIN: constexpr,
    DTYPE: constexpr,
    PART: constexpr,
    C: Coding,
) -> tensor:
    """`converted`, for the codes that `load_codes` gave, with the `COUNT` pairs on the last axis."""
    pair = tl.expand_dims(pairs, -1) + tl.arange(0, COUNT)
    words = ()
    for i in tl.static_range(len(planes)):
        words += (_repeated(planes[i], COUNT // planes[i].shape[-1]),)
    return converted(words, pair >> 1, pair & 1, ZERO, GAIN, DTYPE, PART, C)


@triton.jit
def _position(groups: tensor, F: Factor, C: Coding) -> tensor:
    """In bits, from the start of the field's first unit."""
    return (groups & C.groups - 1) * F.step + F.first % C.unit


@triton.jit
def _load_field(
    weight: Weight, records: tensor, spans: tensor, groups: tensor, FIELD: tl.tuple, C: Coding
) -> tl.tuple:
    units = ()
    for i in tl.static_range(len(FIELD)):
        unit = spans // C.groups * C.units + FIELD[i].first // C.unit
        if FIELD[i].step > 0:
            unit += _position(groups, FIELD[i], C) // C.unit
        units += (_load(weight, records + unit * TILE, spans, C),)
    return units


@triton.jit
def load_factors(
    weight: Weight, rows: tensor, spans: tensor, groups: tensor, AHEAD: constexpr, C: Coding
) -> tl.tuple:
    """The units of the scales, zeros and offsets. `spans` has any group in the span of each of `groups`.

    Triton can load `AHEAD` only four bytes or more for each thread, so single bytes then come in words.
    """
    records = weight.scales + _row_offsets(rows, weight.scales_stride, weight.last_tile)
    if AHEAD and C.unit == 8:
        words = (
            records
            - rows % 4
            + spans // C.groups * C.units * TILE
            + _position(groups, C.scales[0], C) // 8 * TILE
        ).to(tl.pointer_type(tl.int32))
        units = (_load(weight, words, spans, C) >> rows % 4 * 8 & 0xFF,)
    else:
        units = _load_field(weight, records, spans, groups, C.scales, C)
    if len(C.zeros) > 0:
        units += _load_field(weight, records, spans, groups, C.zeros, C)
    if len(C.offsets) > 0:
        units += _load_field(weight, records, spans, groups, C.offsets, C)
    return units


@triton.jit
def _factor(
    units: tl.tuple, groups: tensor, AT: constexpr, GAIN: constexpr, FIELD: tl.tuple, C: Coding
) -> tensor:
    stored = units[AT].to(tl.int32)
    if len(FIELD) > 1:
        if len(FIELD) == 2:
            block = units[AT + 1].to(tl.float16, bitcast=True).to(tl.float32)
        else:
            block = (units[AT + 1].to(tl.int32) | units[AT + 2].to(tl.int32) << 16).to(
                tl.float32, bitcast=True
            )
        block, shift = block * GAIN, _position(groups, FIELD[0], C) % C.unit
        if C.dtype == "float8":  # Its bits are those of a float32 that is 2 ** 120 times smaller.
            if len(FIELD) == 2:  # Only GGUF's may be the code for NaN.
                stored = tl.where(stored >> shift & 0xFF == 0x7F, 0, stored)
            value = (stored << 20 - shift & 0x07F00000).to(tl.float32, bitcast=True) * 2.0**120 * block
        else:  # A byte in the mantissa of 2 ** 15 converts faster than by instruction. Nothing rounds.
            if FIELD[0].bits <= 4:  # A wider one has a byte to itself.
                stored = stored >> shift % 8 & 0x0F0F
            raised = pick(stored, 0x47000000, 0x7404 + shift // 8 * 16).to(tl.float32, bitcast=True)
            value = tl.fma(raised, block, block * -(32768.0 + FIELD[0].zero))
    elif C.dtype == "exponent8":  # 2 ** (n - 128), of which the lowest two are subnormal.
        value = tl.maximum(stored - 1 << 23, stored + 1 << 21).to(tl.float32, bitcast=True)
    elif C.dtype == "float16":
        value = units[AT].to(tl.float16, bitcast=True).to(tl.float32)
    else:
        value = (stored << 32 - C.unit).to(tl.float32, bitcast=True)
    return value if len(FIELD) > 1 else value * GAIN


@triton.jit
def _exact_factors(units: tl.tuple, groups: tensor, C: Coding) -> tl.tuple:
    """In float32, for `scales * (level - zeros) - offsets`."""
    scales = _factor(units, groups, 0, C.size, C.scales, C)
    zeros, offsets = tl.zeros_like(scales), tl.zeros_like(scales)
    if len(C.zeros) > 0:
        zeros = _factor(units, groups, len(C.scales), 1.0 / C.size, C.zeros, C)
    if len(C.offsets) > 0:
        offsets = _factor(units, groups, len(C.scales) + len(C.zeros), 1.0, C.offsets, C)
    return scales, zeros, offsets


@triton.jit
def factors(units: tl.tuple, groups: tensor, C: Coding) -> tl.tuple:
    """What `load_factors` gave, in float32, for `scales * level - offsets`."""
    scales, zeros, offsets = _exact_factors(units, groups, C)
    if len(C.zeros) + C.shift > 0:
        offsets = tl.fma(zeros - C.shift, scales, offsets)
    return scales, offsets


@triton.jit
def _rounded_twice(x: tensor, DTYPE: constexpr) -> tensor:
    """`twice` by one instruction, which is also four times as fast as the one for a single value."""
    code: constexpr = "cvt.rn.f16x2.f32 $0, $1, $1;" if DTYPE.is_fp16() else "cvt.rn.bf16x2.f32 $0, $1, $1;"
    return tl.inline_asm_elementwise(code, "=r,f", [x], tl.int32, True, 1)


@triton.jit
def _scaled(found: tensor, scales: tensor, offsets: tensor, DTYPE: constexpr, C: Coding) -> tensor:
    """Pairs of 16-bit values from pairs of levels around `C.centre`, with each group on the last axis.

    Such levels keep a rounded offset from cancelling against a rounded product.
    """
    added = twice(0.0, DTYPE)
    if C.shifted:
        added = tl.expand_dims(_rounded_twice((C.centre - C.zero) * scales - offsets, DTYPE), -1)
    if DTYPE.is_fp16():
        scales *= 1.0 / C.gain
    stored: constexpr = DTYPE.is_fp16() and C.dtype == "float16" and C.size == C.gain
    return paired_fma(
        found,
        tl.expand_dims(twice(scales, DTYPE) if stored else _rounded_twice(scales, DTYPE), -1),
        added,
        DTYPE,
    )


@triton.jit
def values(
    weight: Weight, rows: tensor, first: tensor, COLUMNS: constexpr, DTYPE: constexpr, C: Coding
) -> tensor:
    """`(len(rows), COLUMNS)`, from the group `first` on. float32 is exact, and the others round twice."""
    count: constexpr = rows.shape[0]
    # `first` starts a chunk, so where a group lies in its word or unit is known without it.
    chunks = 2 * PAIRS // C.group * tl.arange(0, COLUMNS // (2 * PAIRS))[None, :]
    groups, start = tl.arange(0, COLUMNS // C.group)[None, :], tl.zeros((1, 1), tl.int32)
    planes = load_codes(weight, rows[:, None], first + chunks, start, PAIRS, C)
    units = load_factors(weight, rows[:, None], first + groups, first + groups, not DTYPE.is_fp32(), C)
    if DTYPE.is_fp32():
        narrow: constexpr = tl.bfloat16 if len(C.bfloat16) > 0 else tl.float16
        found = -0.0
        for part in tl.static_range(max(1, len(C.bfloat16))):
            more = unpaired(levels(planes, start, PAIRS, C.zero, 1.0, narrow, part, C), narrow).to(DTYPE)
            found = more + found
        found = tl.reshape(found, count, COLUMNS // C.group, C.group)
        scales, zeros, offsets = _exact_factors(units, groups, C)
        if C.shift > 0:
            found += C.shift
        found = (found - zeros[:, :, None]) * scales[:, :, None] - offsets[:, :, None]
    else:
        found = levels(planes, start, PAIRS, C.centre, C.gain if DTYPE.is_fp16() else 1.0, DTYPE, 0, C)
        scales, offsets = factors(units, groups, C)
        found = tl.reshape(found, count, COLUMNS // C.group, C.group // 2)
        found = unpaired(_scaled(found, scales, offsets, DTYPE, C), DTYPE)
    return tl.reshape(found, count, COLUMNS)
