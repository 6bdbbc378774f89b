"""Moving values between lanes, four vectors at a time."""

from collections.abc import Callable, Sequence
from operator import add

from arrayops_kernels.cpu.staging import Value, fold


def _join(parts: Sequence[Value]) -> Value:
    if len(parts) == 1:
        return parts[0]
    low, high = _join(parts[: len(parts) // 2]), _join(parts[len(parts) // 2 :])
    return low.shuffle(range(2 * low.type.lanes), high)


def _mix(a: Value, b: Value, pattern: str) -> Value:
    """In each group of four lanes, those that `pattern` names: "a0 b0 a1 b1"."""
    n = a.type.lanes
    return a.shuffle(
        [g + int(name[1]) + n * (name[0] == "b") for g in range(0, n, 4) for name in pattern.split()], b
    )


def turned(quads: Sequence[Value], words: Callable[[Value], Value] = lambda x: x) -> list[Value]:
    """From four words for each lane to a vector for each word. `words` makes them from what was loaded."""
    rows = [words(_join(quads[i::4])) for i in range(4)]
    halves = ("a0 b0 a1 b1", "a2 b2 a3 b3")
    pairs = [(_mix(rows[0], rows[1], half), _mix(rows[2], rows[3], half)) for half in halves]
    return [_mix(a, b, half) for a, b in pairs for half in ("a0 a1 b0 b1", "a2 a3 b2 b3")]


def sum_each(four: Sequence[Value]) -> Value:
    """The sums of four vectors, as one of four lanes."""

    def pairs(a: Value, b: Value) -> Value:
        return _mix(a, b, "a0 a2 b0 b2") + _mix(a, b, "a1 a3 b1 b3")

    return fold(add, pairs(pairs(four[0], four[1]), pairs(four[2], four[3])), 4)
