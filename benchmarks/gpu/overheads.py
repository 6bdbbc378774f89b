"""What an eager call on CuPy costs the host."""

from argparse import Namespace
from collections.abc import Callable
from typing import Any

import cupy

import arrayops as ao
from benchmarks.gpu.timing import distance, on_host, race
from benchmarks.report import Report, Table, say
from benchmarks.timing import Result

_BUDGET = 12e-6  # Seconds for each launch.


def run(options: Namespace, report: Report) -> None:
    say("## Time on the host")
    w = cupy.random.standard_normal((1024, 1024), cupy.float32).astype(cupy.float16)
    q, row, rows, bias, chosen = ao.quantize(w, "q4_0"), w[:1], w[:64], w[1], cupy.arange(3)
    cases: dict[str, tuple[int, Callable[[], Any]]] = {
        "one row times q4_0": (1, lambda: row @ q.mT),
        "with a bias and silu": (1, lambda: ao.matmul(row, q.mT, bias=bias, activation=ao.silu)),
        "64 rows times q4_0": (3, lambda: rows @ q.mT),
        "64 rows, by cuBLAS": (1, lambda: ao.matmul(rows, w.mT)),
        "take": (1, lambda: ao.take(q, chosen, axis=0)),
        "silu": (1, lambda: ao.silu(row)),
        "rms_norm": (1, lambda: ao.rms_norm(row, bias)),
    }
    table = Table(report, ["call", "launches"])
    for name, (launches, call) in cases.items():
        first = call().astype(float)  # The other suites check the values.
        (ours,) = race({"arrayops": on_host(call)}, lambda got: distance(got, first), 0)  # noqa: B023
        table.add([name, launches], ours, Result("the budget", launches * _BUDGET), 1.0)
    table.close()
