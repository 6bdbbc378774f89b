"""The table of size against quality as a picture."""

from collections.abc import Sequence
from math import inf
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.quality.sizes import COLUMNS, Point

_STYLES = {"arrayops": ("o", "#1f62b0"), "llama.cpp": ("x", "#d9541e")}
_LEADER = {"arrowstyle": "-", "color": "0.75", "linewidth": 0.5, "relpos": (0, 0.5)}
_LABEL_HEIGHT = 1.3  # The ratio of two divergences whose labels just clear each other.
_WIDEST = 9  # Bits. The labels stand in a column there.


def draw(points: Sequence[Point], title: str, path: Path) -> None:
    figure = Figure(figsize=(12, 6), layout="constrained")
    figure.suptitle(title)
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, columns, name in zip(panels, (COLUMNS[:2], COLUMNS[2:]), ("Without", "With"), strict=True):
        for column, (encoder, (marker, colour)) in zip(columns, _STYLES.items(), strict=True):
            if shown := [(p.bits, p.divergences[column]) for p in points if column in p.divergences]:
                axes.scatter(*zip(*shown, strict=True), s=24, marker=marker, color=colour, label=encoder)
        ours = [(p.divergences[columns[0]], p.bits, p.format) for p in points if columns[0] in p.divergences]
        height = inf
        for divergence, bits, format in sorted(ours, reverse=True):
            height = min(divergence * _LABEL_HEIGHT, height / _LABEL_HEIGHT)
            axes.annotate(
                format, (bits, divergence), (_WIDEST, height), size=8, va="center", arrowprops=_LEADER
            )
        axes.set(title=f"{name} importance", xlabel="bits a weight", yscale="log")
        axes.set(xlim=(2.2, _WIDEST + 3.7), xticks=range(3, _WIDEST))
    panels[0].set_ylabel("KL divergence, nats a token")
    panels[0].legend(loc="lower left")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "arrayops"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
