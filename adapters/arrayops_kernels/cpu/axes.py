"""Walking several strided arrays together."""

from collections.abc import Sequence

from arrayops_kernels.axes import Axis
from arrayops_kernels.cpu.program import Tables, word
from arrayops_kernels.cpu.staging import Value, Variable, Word, loop, when


def axes_table(tables: Tables, axes: Sequence[Axis]) -> int:
    """The address of a table for `locate`."""
    return tables.add(
        [len(axes), *(number for axis in reversed(axes) for number in (axis.extent, *axis.strides))]
    )


def locate(table: Word, position: Value, arrays: int) -> list[Value]:
    """The offset, in each array, of the element at `position` in C order."""
    rest, offsets = Variable(position), [Variable(0) for _ in range(arrays)]
    for axis in loop(0, word(table, 0)):
        entry, coordinate = table + 8 + axis * (8 + 8 * arrays), Variable(rest.value)
        rest.value = 0
        with when(coordinate.value >= word(entry, 0)):  # The outermost axis never needs the division.
            rest.value, coordinate.value = (
                coordinate.value // word(entry, 0),
                coordinate.value % word(entry, 0),
            )
        for i, offset in enumerate(offsets):
            offset.value = offset.value + coordinate.value * word(entry, 1 + i)
    return [offset.value for offset in offsets]
