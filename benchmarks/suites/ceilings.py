"""What the machine can do at most."""

from benchmarks import checks, machine
from benchmarks.options import Options
from benchmarks.products import numpy_product
from benchmarks.report import CROWDED, Report, heading, row, say
from benchmarks.timing import Result, race
from benchmarks.weights import normal

_SIDE = 2048  # Large enough for BLAS to reach its peak.


def run(options: Options, report: Report) -> None:
    say("## Ceilings")
    heading(["ceiling", "rate", "how"])
    times = machine.byte_times(options.threads)
    best = min(times.values(), key=lambda result: result.seconds)
    variants = ", ".join(f"{streams}: {_rate(1, result, 'GB/s')}" for streams, result in times.items())
    row(["read bandwidth", _rate(1, best, "GB/s"), f"the best by streams a thread ({variants})"])
    a, b = normal((2, _SIDE, _SIDE))
    (blas,) = race([numpy_product("BLAS", a, [b], checks.product(a, b, "float32"))], options.passes)
    row(["float32 BLAS", _rate(2 * _SIDE**3, blas, "GFLOP/s"), f"NumPy on square matrices of {_SIDE}"])
    print()


def _rate(work: int, result: Result, unit: str) -> str:
    return result.fault or f"{work / result.seconds / 1e9:.1f} {unit}{CROWDED * result.crowded}"
