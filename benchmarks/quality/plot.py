"""The table of size against quality as a picture."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.quality.sizes import COLUMNS, Point

_STYLES = {"arrayops": ("o", "#1f62b0"), "llama.cpp": ("x", "#d9541e")}
_LABEL_HEIGHT = 1.27  # The ratio of two divergences whose labels just clear each other.
_LABEL_WIDTH = 0.9  # Likewise, in bits.


def draw(points: Sequence[Point], title: str, path: Path) -> None:
    figure = Figure(figsize=(11, 6), layout="constrained")
    figure.suptitle(title)
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, columns, name in zip(panels, (COLUMNS[:2], COLUMNS[2:]), ("Without", "With"), strict=True):
        for column, (encoder, (marker, colour)) in zip(columns, _STYLES.items(), strict=True):
            if shown := [(p.bits, p.divergences[column]) for p in points if column in p.divergences]:
                axes.scatter(*zip(*shown, strict=True), s=24, marker=marker, color=colour, label=encoder)
        labels: list[tuple[float, float]] = []
        for point in sorted(
            (p for p in points if columns[0] in p.divergences), key=lambda p: -p.divergences[columns[0]]
        ):
            x, y = point.bits, point.divergences[columns[0]]
            height = min([y, *(above / _LABEL_HEIGHT for at, above in labels if abs(at - x) < _LABEL_WIDTH)])
            labels.append((x, height))
            line = {"arrowstyle": "-", "color": "0.7", "linewidth": 0.5, "relpos": (0, 0.5)}
            axes.annotate(point.format, (x, y), (x + 0.5, height), fontsize=8, va="center", arrowprops=line)
        axes.set(title=f"{name} importance", xlabel="bits a weight", yscale="log", xlim=(2.3, 9.7))
        axes.grid(color="0.92")
        axes.set_axisbelow(True)
    panels[0].set_ylabel("KL divergence, nats a token")
    panels[0].legend(loc="upper right")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "arrayops"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
