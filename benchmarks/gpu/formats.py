"""The other formats, each against the nearest of the main ones."""

from argparse import Namespace
from functools import partial

import cupy

import arrayops as ao
from benchmarks.formats import NEAREST, SLOWEST
from benchmarks.gpu.quantized import product_error, rotated_weight
from benchmarks.gpu.timing import on_cupy, race
from benchmarks.report import Report, Table, dimensions, say
from benchmarks.weights import whole_blocks

_ROWS = (1, 16, 64, 512)


def run(options: Namespace, report: Report) -> None:
    say("## Other formats")
    table = Table(report, ["format", "N×K", "rows"])
    for format in [name for name in options.formats or NEAREST if name in NEAREST]:
        for asked in options.shapes or [(14336, 4096)]:
            shape = whole_blocks(asked, format, NEAREST[format])
            pair = {name: rotated_weight(name, shape) for name in (format, NEAREST[format])}
            for m in options.rows or _ROWS:
                x = cupy.random.standard_normal((m, shape[1]), cupy.float32).astype(options.dtype)
                timers = {
                    name: on_cupy([partial(ao.matmul, x, w.mT) for w in copies])
                    for name, (copies, _) in pair.items()
                }
                ours, nearest = race(timers, {name: product_error(x, pair[name][1]) for name in pair}, 1e-3)
                table.add([format, dimensions(shape), m], ours, nearest, 1 / SLOWEST)
    table.close()
