"""The axes that several strided arrays share, in the fewest loops."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

from arrayops.extend import Shape

_SHORT = 12  # An axis shorter than this wastes more on each run than gathering along another axis costs.
# Adjacent rows fill enough of a vector from here, and fewer do too unless a row is long enough to gather.
_FEW_LANES, _LONG = 4, 64
SHORT_ROW = 32  # Elements that cost less to gather, a row to each lane, than a row costs to start and finish.
MANY = 1 << 11  # Short rows, or elements in short runs, that are worth code of their own.


class Axis(NamedTuple):
    extent: int
    strides: Shape


def axes_of(shape: Shape, *strides: Sequence[int]) -> list[Axis]:
    """The axes that are longer than 1, given each array's strides."""
    return [Axis(extent, tuple(steps)) for extent, *steps in zip(shape, *strides, strict=True) if extent > 1]


def merged_axes(shape: Shape, strides: Sequence[Shape], chosen: Iterable[int]) -> list[Axis]:
    """The chosen axes from the longest strides to the shortest, with those that continue another joined."""
    axes = [Axis(shape[i], tuple(steps[i] for steps in strides)) for i in chosen if shape[i] > 1]
    merged: list[Axis] = []
    for axis in sorted(axes, key=_reach, reverse=True):
        if merged and merged[-1].strides == tuple(axis.extent * stride for stride in axis.strides):
            axis = Axis(merged.pop().extent * axis.extent, axis.strides)
        merged.append(axis)
    return merged


def take_lane_axis(kept: list[Axis], reduced: list[Axis], arrays: int) -> tuple[Axis, bool]:
    """Remove the axis that vectors should run along from its list, and say whether it is a reduced one."""
    choices = [(axis, axes) for axes in (kept, reduced) for axis in axes]
    if not choices:
        return Axis(1, (0,) * arrays), False
    axis, axes = min(choices, key=lambda choice: _reach(choice[0]))
    lines, rows = (prod(axis.extent for axis in some) for some in (reduced, kept))
    if axes is kept and reduced and (axis.extent >= _FEW_LANES or lines < _LONG):
        choices = [(axis, axes)]
    elif lines <= SHORT_ROW and rows >= MANY and max(axis.extent for axis in kept) >= _SHORT:
        choices = [(axis, kept) for axis in kept]
    axis, axes = min(choices, key=lambda choice: (-min(choice[0].extent, _SHORT), _reach(choice[0])))
    axes.remove(axis)
    return axis, axes is reduced


def _reach(axis: Axis) -> int:
    return max(map(abs, axis.strides))
