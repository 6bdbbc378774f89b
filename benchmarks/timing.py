"""The one way in which every contestant is checked and timed."""

import gc
import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import repeat
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from benchmarks.checks import Expected

_WARM_UP = 0.005  # Seconds in which a pool wakes and the caches fill.
_ROUND = 0.002  # Seconds that hide the cost of reading the clock.
_TURN = 0.015  # Seconds of rounds in each turn.
_LONG = 0.1  # A call of this many seconds dwarfs any warm-up, so it is a round by itself.
_NAP = 0.01  # The system counts other threads' CPU time at its clock ticks, at most this far apart.
_MOST_NAPS = 100
_CROWDED = 0.25  # The share of a turn that threads may spend waiting for a CPU.
_ATTEMPTS = 3
_HOPELESS = 3  # Times slower than the fastest peer.


class Contestant(NamedTuple):
    """`run` does the work `calls` times. `read` turns its result into arrays, outside the timing."""

    name: str
    run: Callable[[], Any]
    expected: Expected
    ours: bool = False
    calls: float = 1
    read: Callable[[Any], Any] = lambda output: output

    def fault(self) -> str | None:
        return self.expected.fault(self.read(self.run()), ours=self.ours)


class Result(NamedTuple):
    """Seconds for one call, or the reason that the output does not count."""

    name: str
    seconds: float
    fault: str | None = None
    crowded: bool = False  # In most of its turns.


def race(contestants: Sequence[Contestant], passes: int, *, fastest_peer: bool = False) -> list[Result]:
    """The median of each contestant's rounds. They take turns, so a slow spell of the machine hits them all.

    If only the `fastest_peer` matters, one that is far behind it gets no more turns.
    """
    faults = {c.name: c.fault() for c in contestants}
    rounds: dict[str, list[float]] = {c.name: [] for c in contestants}
    crowding = dict.fromkeys(faults, 0)
    running = [c for c in contestants if not faults[c.name]]
    for _ in range(passes):
        for c in running:
            times, crowded = _turn(c.run)
            rounds[c.name] += [seconds / c.calls for seconds in times]
            crowding[c.name] += 1 if crowded else -1
        if fastest_peer:
            limit = _HOPELESS * min((median(rounds[c.name]) for c in running if not c.ours), default=math.inf)
            running = [c for c in running if c.ours or crowding[c.name] > 0 or min(rounds[c.name]) < limit]
    # A first call makes a plan and later ones reuse it, so both kinds are checked.
    faults |= {c.name: c.fault() for c in running if c.ours}
    return [
        Result(name, math.nan if fault else median(rounds[name]), fault, crowding[name] > 0)
        for name, fault in faults.items()
    ]


def fastest(results: Iterable[Result]) -> Result | None:
    return min((result for result in results if not result.fault), key=lambda r: r.seconds, default=None)


def settle() -> None:
    """Wait until the process is idle: a pool spins after a call, on the cores that the next one needs."""
    for _ in range(_MOST_NAPS):
        before = time.process_time()
        time.sleep(_NAP)
        if time.process_time() - before < _NAP / 10:
            return


def _turn(run: Callable[[], Any]) -> tuple[list[float], bool]:
    """Some rounds, and whether they were crowded. Crowded ones are tried again.

    A pool that spins at a barrier is many times slower while two of its threads share a core, or one shares
    with another program. Ours suffers less, so such rounds would flatter it.
    """
    settle()
    gc.disable()
    try:
        for _ in range(_ATTEMPTS):
            queued, start = _seconds_queued(), time.perf_counter()
            rounds = _rounds(run)
            seconds = time.perf_counter() - start
            crowded = _seconds_queued() - queued > _CROWDED * seconds
            if not crowded:
                break
        return rounds, crowded
    finally:
        gc.enable()


def _seconds_queued() -> float:
    """How long this process's threads have waited for a CPU. Only Linux says."""
    total = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # A thread may have ended.
            total += int(path.read_text().split()[1])
    return total / 1e9


def _rounds(run: Callable[[], Any]) -> list[float]:
    spent = last = _round(run, 1)
    if last > _LONG:
        return [last]
    while spent < _WARM_UP:
        last = _round(run, 1)
        spent += last
    calls = math.ceil(_ROUND / max(last, 1e-7))
    rounds: list[float] = []
    while len(rounds) < 2 or sum(rounds) * calls < _TURN:
        rounds.append(_round(run, calls))
    return rounds


def _round(run: Callable[[], Any], calls: int) -> float:
    start = time.perf_counter()
    for _ in repeat(None, calls):
        run()
    return (time.perf_counter() - start) / calls
