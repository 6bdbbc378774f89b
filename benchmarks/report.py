"""Markdown tables that print a row at a time, and the tally of targets."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from statistics import geometric_mean

from benchmarks.options import Options
from benchmarks.timing import Result

CROWDED = "†"


@dataclass
class Report:
    met: int = 0
    missed: int = 0
    wrong: int = 0
    crowded: int = 0

    def tally(self) -> int:
        """It gives the exit status: 1 if any output of ours was wrong. A missed target is only marked."""
        say(f"In all: {self.met} targets met, {self.missed} missed, {self.wrong} wrong outputs.")
        if self.crowded:
            say(f"Rows marked {CROWDED}: {self.crowded}. Run them again on an idle machine.")
        return int(self.wrong > 0)

    def judge(self, ratio: float, target: float) -> str:
        met = ratio >= target
        self.met += met
        self.missed += not met
        return "ok" if met else "**MISS**"


def duration(seconds: float) -> str:
    micros = seconds * 1e6
    return f"{micros:,.{2 if micros < 10 else 1 if micros < 100 else 0}f} µs"


class Table:
    """Each row sets arrayops against one rival. The heading waits for the first row."""

    def __init__(
        self, report: Report, labels: Sequence[str], show: Callable[[float], str] = duration
    ) -> None:
        self.ratios: list[tuple[float, str]] = []
        self._report, self._show = report, show
        self._heading = [*labels, "arrayops", "against", "its figure", "ratio", "target", "verdict", "others"]

    def add(
        self,
        labels: Sequence[object],
        ours: Result,
        rival: Result | None,
        target: float | None,
        others: Sequence[Result] = (),
        *,
        floor: float = 0.0,
        allowance: float = 0.0,
    ) -> None:
        """The goal is `rival / target + allowance` seconds, but never less than `floor`."""
        if self._heading:
            heading(self._heading)
            self._heading = []
        ratio = goal = verdict = ""
        if ours.fault:
            self._report.wrong += 1
            verdict = "**WRONG**"
        elif rival and not rival.fault:
            speed = rival.seconds / ours.seconds
            ratio = f"{speed:.2f}×"
            self.ratios.append((speed, f"{' '.join(filter(None, map(str, labels)))} against {rival.name}"))
            if target:
                seconds = rival.seconds / target + allowance
                needed = rival.seconds / max(seconds, floor)
                goal = f"{needed:.2f}×" + (" (bandwidth)" if floor > seconds else "")
                verdict = self._report.judge(speed, needed)
            if any(result.crowded for result in (ours, rival, *others)):
                self._report.crowded += 1
                verdict += CROWDED
        against = (rival.name, self._figure(rival)) if rival else ("", "")
        rest = ", ".join(self._beside(ours, other) for other in others if other is not rival)
        row([*labels, self._figure(ours), *against, ratio, goal, verdict, rest])

    def close(self) -> None:
        if not self._heading:
            print(flush=True)

    def summarize(self, target: float) -> None:
        if self.ratios:
            mean = geometric_mean(ratio for ratio, _ in self.ratios)
            verdict = self._report.judge(mean, target)
            say(f"Geometric mean of {len(self.ratios)} cases: {mean:.2f}×, target {target}×: {verdict}.")
            say("The worst cases:")
            say("\n".join(f"- {ratio:.2f}×: {case}" for ratio, case in sorted(self.ratios)[:10]))

    def _figure(self, result: Result) -> str:
        if result.fault:
            return f"wrong ({result.fault})"
        return self._show(result.seconds) + CROWDED * result.crowded

    def _beside(self, ours: Result, other: Result) -> str:
        ratio = "" if ours.fault or other.fault else f" ({other.seconds / ours.seconds:.2f}×)"
        return f"{other.name} {self._figure(other)}{ratio}"


def say(paragraph: str) -> None:
    print(paragraph, end="\n\n", flush=True)


def heading(columns: Sequence[str]) -> None:
    row(columns)
    row(["---"] * len(columns))


def row(cells: Iterable[object]) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def dimensions(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape))


def racing(options: Options, peer: str) -> bool:
    """Whether a peer takes part. If not, a line says why."""
    if peer in options.peers and find_spec(peer):
        return True
    say(f"Skipped {peer}: it is {'not installed' if peer in options.peers else 'not in `--peers`'}.")
    return False
