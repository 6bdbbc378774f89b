"""Triton functions that every kernel uses."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def wait_for_turn(OVERLAPS: constexpr) -> None:
    """A kernel may start before the last has ended, so it calls this before it touches any memory."""
    if OVERLAPS:
        code: constexpr = "griddepcontrol.wait; griddepcontrol.launch_dependents; mov.b32 $0, 0;"
        tl.inline_asm_elementwise(code, "=r", [], tl.int32, False, 1)


@triton.jit
def locate(position: tensor, extents: tl.tuple, strides: tl.tuple) -> tensor:
    """The offset of the element at `position` in C order. `extents` leaves out the outermost axis."""
    offset = tl.zeros_like(position).to(tl.int64)
    for axis in tl.static_range(len(extents), 0, -1):
        offset += (position % extents[axis - 1]).to(tl.int64) * strides[axis]
        position //= extents[axis - 1]
    return offset + position.to(tl.int64) * strides[0]


@triton.jit
def value_of(operand: tensor, offsets: tensor, mask: tensor) -> tensor:
    """Elements of an array, or a number that was passed in its place."""
    if operand.dtype.is_ptr():
        operand = tl.load(operand + offsets, mask)
    return operand


@triton.jit
def chosen(index: tensor, count: tensor) -> tl.tuple:
    """A caller's index as an int64 inside an axis of `count`, and whether it was within range."""
    wide = index.to(tl.int64)
    if index.dtype.is_int_signed():
        wide = tl.where(wide < 0, wide + count, wide)
    valid = (wide >= 0) & (wide < count)
    return tl.where(valid, wide, 0), valid


@triton.jit
def _upper_half(x: tensor) -> tl.tuple:
    """`x` cut short, so that it cannot overflow: as a bfloat16, and as a float32."""
    bits = x.to(tl.int32, bitcast=True)
    return (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True), (bits & -0x10000).to(
        tl.float32, bitcast=True
    )


@triton.jit
def thirds(x: tensor) -> tl.tuple:
    """Three bfloat16s whose sum is the float32 `x`, the largest first."""
    high, taken = _upper_half(x + 0.0)  # The addition marks any NaN in its upper half.
    rest = tl.where(x == taken, 0.0, x - taken)
    middle, taken = _upper_half(rest)
    return high, middle, _upper_half(rest - taken)[0]
