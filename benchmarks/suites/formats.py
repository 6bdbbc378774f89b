"""The other formats, each against the nearest of the four main ones."""

from benchmarks.formats import NEAREST, SLOWEST
from benchmarks.options import Options
from benchmarks.products import Weight
from benchmarks.report import Report, Table, dimensions, say
from benchmarks.timing import race
from benchmarks.weights import normal, whole_blocks

_ROWS = (1, 8, 128)


def run(options: Options, report: Report) -> None:
    say("## Other formats")
    say(f"Each may take {SLOWEST - 1:.0%} longer than the nearest main format does in arrayops.")
    table = Table(report, ["format", "weight", "rows", "precision"])
    counts = options.rows or _ROWS
    for format in [name for name in options.formats or NEAREST if name in NEAREST]:
        for asked in options.shapes or [(4096, 4096)]:
            shape = whole_blocks(asked, format, NEAREST[format])
            pair = [Weight(name, shape, counts) for name in (format, NEAREST[format])]
            for rows in counts:
                x, precision = normal((rows, shape[1])), "full" if rows == 1 else "int8"
                if precision in options.precisions:
                    ours, nearest = race([weight.contestant(x, precision) for weight in pair], options.passes)
                    report.wrong += bool(nearest.fault)
                    labels = [format, dimensions(shape), rows, precision]
                    table.add(labels, ours, nearest, 1 / SLOWEST, floor=pair[0].floor(rows, options.threads))
    table.close()
