"""The other formats, each against the nearest of the four main ones."""

from benchmarks.options import Options
from benchmarks.report import Report, Table, dimensions, say
from benchmarks.timing import race
from benchmarks.weights import Weight, normal, whole_blocks

# By the width of the codes, and then by whether there are offsets or a second level of scales.
_NEAREST = {
    "iq4_nl": "q4_0",
    "mxfp4": "q4_0",
    "q4_1": "q4_k",
    "iq4_xs": "q4_k",
    "q2_k": "q4_k",
    "q3_k": "q4_k",
    "q5_0": "q6_k",
    "q5_1": "q6_k",
    "q5_k": "q6_k",
}
_ROWS = (1, 8, 128)
_SLOWEST = 1.25


def run(options: Options, report: Report) -> None:
    say("## Other formats")
    say(f"Each may take {_SLOWEST - 1:.0%} longer than the nearest main format does in arrayops.")
    table = Table(report, ["format", "weight", "rows", "precision"])
    counts = options.rows or _ROWS
    for format in [name for name in options.formats or _NEAREST if name in _NEAREST]:
        for asked in options.shapes or [(4096, 4096)]:
            shape = whole_blocks(asked, format, _NEAREST[format])
            pair = [Weight(name, shape, counts) for name in (format, _NEAREST[format])]
            for rows in counts:
                x, precision = normal((rows, shape[1])), "full" if rows == 1 else "int8"
                if precision in options.precisions:
                    ours, nearest = race([weight.contestant(x, precision) for weight in pair], options.passes)
                    report.wrong += bool(nearest.fault)
                    labels = [format, dimensions(shape), rows, precision]
                    table.add(labels, ours, nearest, 1 / _SLOWEST, floor=pair[0].floor(rows, options.threads))
    table.close()
