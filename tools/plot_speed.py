"""Draws docs/speed.svg from the tables in docs/benchmarks.md: `python tools/plot_speed.py`."""

from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).parents[1] / "docs"
FORMATS = ("q4_0", "q4_k", "q8_0")
# The heading of each table of ratios to llama.cpp, and the row that has the weight of 14336 × 4096.
PANELS = {
    '2 Zen 5 cores, precision="int8"': ("| Format | N | 2 |", "14336"),
    "NVIDIA H100, float16": ("| Format | N × K | 1 | 4 |", "14336 × 4096"),
}


def table(heading: str) -> list[list[str]]:
    text = (DOCS / "benchmarks.md").read_text(encoding="utf-8")
    lines = text[text.index(heading) :].partition("\n\n")[0].splitlines()
    return [[cell.strip(" *") for cell in line.split("|")[1:-1]] for line in lines]


pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "speed"}
figure, panels = pyplot.subplots(1, 2, figsize=(8, 3), sharey=True, layout="constrained")
for axes, (title, (heading, shape)) in zip(panels, PANELS.items(), strict=True):
    (_, _, *counts), _, *rows = table(heading)
    for format, size, *ratios in rows:
        if format in FORMATS and size == shape:
            axes.plot(counts, list(map(float, ratios)), marker="o", label=format)
    axes.axhline(1, color="grey", linewidth=1)
    axes.set(title=title, xlabel="rows of x, times a 14336 × 4096 weight")
panels[0].set(ylabel="times as fast as llama.cpp", ylim=0)
panels[1].legend()
figure.savefig(DOCS / "speed.svg", metadata={"Date": None})
