"""From words of codes to levels, which are made as 16-bit floats, two to a register."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from arrayops_kernels.cuda.coding import Coding, Halves


@triton.jit
def pick(low: tensor, high: tensor, selector: tensor) -> tensor:
    """Each of the selector's low four nibbles picks a byte of two words, or from 8 up that byte's sign."""
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], tl.int32, True, 1
    )


@triton.jit
def _and_or(x: tensor, mask: tensor, other: tensor) -> tensor:
    """`x & mask | other` as one instruction. The compiler would move masks past shifts, and need more."""
    return tl.inline_asm_elementwise(
        "lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", [x, mask, other], tl.int32, True, 1
    )


@triton.jit
def paired_fma(a: tensor, b: tensor, c: tensor, DTYPE: constexpr) -> tensor:
    """On both halves of each word."""
    code: constexpr = "fma.rn.f16x2 $0, $1, $2, $3;" if DTYPE.is_fp16() else "fma.rn.bf16x2 $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(code, "=r,r,r,r", [a, b, c], tl.int32, True, 1)


@triton.jit
def twice(x: tensor, DTYPE: constexpr) -> tensor:
    """A word with `x` in both halves."""
    return tl.cast(x, DTYPE).to(tl.uint16, bitcast=True).to(tl.int32) * 0x10001


@triton.jit
def unpaired(words: tensor, DTYPE: constexpr) -> tensor:
    """The halves of each word, on a new last axis."""
    return tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(DTYPE, bitcast=True)


@triton.jit
def _as_floats(
    bytes: tensor, selector: tensor, ZERO: constexpr, GAIN: constexpr, WIDE: constexpr, DTYPE: constexpr
) -> tensor:
    """Two bytes, less `ZERO`. Each becomes the low bits of a float whose last place is worth 1."""
    if DTYPE.is_fp16():
        both, start = pick(bytes, 0x64, selector), twice((-1024.0 - ZERO) * GAIN, DTYPE)
    else:
        tl.static_assert(GAIN == 1.0)
        both, start = pick(bytes, 0x43, selector), twice(-128.0 - ZERO, DTYPE)
        if WIDE:  # bfloat16 has room for seven bits. The eighth says whether to subtract 256 or 128.
            tl.static_assert(ZERO == 128)
            both, start = both & 0x7F7F7F7F, both & 0x00800080 ^ start
    return paired_fma(both, twice(GAIN, DTYPE), start, DTYPE)


@triton.jit
def _in_place(words: tensor, shift: tensor, second: tensor, ZERO: constexpr, C: Coding) -> tensor:
    """`_as_floats` for codes that lie `shift` bits up in their bytes. float16 can leave them there."""
    both = pick(words, 0x64, second * 0x0202 + 0x4140) & (((1 << C.bits) - 1 << shift) * 0x10001 | 0x64006400)
    start = -(1024 >> shift) - ZERO
    return paired_fma(both, (15 - shift << 10) * 0x10001, twice(start.to(tl.float32), tl.float16), tl.float16)


@triton.jit
def _held(WORD: constexpr) -> tensor:
    """A constant that stays in a register. The assembler would set a plain one anew for each use."""
    code: constexpr = "{ .reg .b32 m; mov.b32 m, %lanemask_eq; popc.b32 m, m; mul.lo.s32 $0, m, $1; }"
    return tl.inline_asm_elementwise(code, "=r,r", [tl.full((), WORD, tl.int32)], tl.int32, True, 1)


@triton.jit
def _looked_up(words: tensor, half: tensor, TABLE: tl.tuple) -> tensor:
    """A table's bytes for the four nibbles in one `half` of each word."""
    if len(TABLE) == 2:
        found = pick(_held(TABLE[0]), TABLE[1], words >> 16 * half)
    else:
        within, upper = _and_or(words, 0x77777777, 0), _and_or(words >> 1, 0x44444444, 0x32103210)
        within, upper = within >> 16 * half, upper >> 16 * half
        found = pick(pick(_held(TABLE[0]), TABLE[1], within), pick(_held(TABLE[2]), TABLE[3], within), upper)
    return found


@triton.jit
def _from_halves(words: tensor, half: tensor, odd: tensor, H: Halves) -> tensor:
    """The entries for the even or the `odd` two of those nibbles."""
    low = 0
    if H.mirrored:
        within, signs = _and_or(words, 0x77777777, 0), pick(words << 4, words, half * 0x2222 + 0x5140)
        high = _looked_up(within, half, (H.high[0], H.high[1])) | signs & -0x7F7F7F80
        if len(H.low) > 0:
            low = _looked_up(within, half, (H.low[0], H.low[1]))
    else:
        high = _looked_up(words, half, H.high)
        if len(H.low) > 0:
            low = _looked_up(words, half, H.low)
    return pick(low, high, odd * 0x1111 + 0x6240)


@triton.jit
def _from_float8(words: tensor, second: tensor, DTYPE: constexpr) -> tensor:
    """Two bytes, each with its sign spread over the byte above, are shifted into place."""
    both = pick(words, 0, second * 0x2222 + 0x9180)
    if DTYPE.is_fp16():
        both = both << 7 & -0x407F4080
    else:
        both = paired_fma(both << 4 & -0x780F7810, twice(2.0**112, DTYPE), twice(0.0, DTYPE), DTYPE)
    return both


@triton.jit
def _as_bytes(planes: tl.tuple, quad: tensor, C: Coding) -> tensor:
    """Words with a byte for each code of a quad."""
    bytes = 0
    for i in tl.static_range(len(C.planes)):
        words = planes[i]
        if C.planes[i].width < 8:
            words = words >> quad * C.planes[i].width % 8 & (0x01010101 << C.planes[i].width) - 0x01010101
        bytes = words << C.planes[i].low | bytes
    return bytes


@triton.jit
def _as_nibbles(planes: tl.tuple, quad: tensor, C: Coding) -> tensor:
    """Words with an even quad's codes in the low nibbles, and the next quad's in the high ones."""
    nibbles = 0
    for i in tl.static_range(len(C.planes)):
        words = planes[i] >> (quad & -2) * C.planes[i].width % 8
        for odd in tl.static_range(2):
            mask = (
                tl.full((), (0x01010101 << C.planes[i].width) - 0x01010101, tl.int32)
                << C.planes[i].low + 4 * odd
            )
            nibbles = _and_or(words << C.planes[i].low + odd * (4 - C.planes[i].width), mask, nibbles)
    return nibbles


@triton.jit
def converted(
    planes: tl.tuple,
    quad: tensor,
    second: tensor,
    ZERO: constexpr,
    GAIN: constexpr,
    DTYPE: constexpr,
    PART: constexpr,
    C: Coding,
) -> tensor:
    """The first or `second` pair of a quad of columns, from the word of each plane that has it.

    A code becomes `(code - ZERO) * GAIN`, by way of any table. Real levels come in parts that add up.
    """
    if C.float8:
        found = _from_float8(planes[0], second, DTYPE)
    elif len(C.table) + len(C.float16) > 0:
        # Half a word of nibbles is two columns of each of two quads.
        words, half, odd = planes[0] if C.bits == 4 else _as_nibbles(planes, quad, C), second, quad & 1
        if DTYPE.is_fp16() and len(C.float16) > 0:
            found = _from_halves(words, half, odd, C.float16[PART])
        elif len(C.table) == 0:
            found = _from_halves(words, half, odd, C.bfloat16[PART])
        else:
            found = _as_floats(
                _looked_up(words, half, C.table), odd * 0x0101 + 0x4240, ZERO, GAIN, True, DTYPE
            )
    elif DTYPE.is_fp16() and len(C.planes) == 1 and C.bits < 8:
        found = _in_place(planes[0], quad * C.bits % 8, second, ZERO, C)
    else:
        found = _as_floats(
            _as_bytes(planes, quad, C), second * 0x0202 + 0x4140, ZERO, GAIN, C.bits == 8, DTYPE
        )
    return found
