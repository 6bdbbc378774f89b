"""The command line."""

import argparse
import os
import sys
from importlib import import_module
from importlib.metadata import version

import cupy

from benchmarks.formats import NAMES
from benchmarks.options import add_draws, count, shape
from benchmarks.report import Report, say

SUITES = ("quantized", "formats", "products", "dense", "overheads", "corners")

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Three frameworks share the card.
parser = argparse.ArgumentParser("python -m benchmarks.gpu", description="Race arrayops on a CUDA GPU.")
add = parser.add_argument
add("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} (default: all)")
add(
    "--formats",
    nargs="+",
    default=(),
    type=str.lower,
    choices=NAMES,
    metavar="FORMAT",
)
add("--shapes", nargs="+", default=(), type=shape, help="a weight's NxK, or a dense op's shape")
add("--rows", nargs="+", default=(), type=count, help="rows of activations")
add(
    "--dtype",
    default="float16",
    choices=("float16", "float32"),
    help="of our activations. cuBLAS keeps float16",
)
add("--no-jax", dest="jax", action="store_false", help="leave out JAX, as an interface and as a peer")
add_draws(parser)
options = parser.parse_args()
if unknown := [suite for suite in options.suites if suite not in SUITES]:
    parser.error(f"the suites are {', '.join(SUITES)}, not {unknown[0]!r}")

options.card = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()
others = ", ".join(f"{name} {version(name)}" for name in ("triton", "torch", *["jax"] * options.jax))
say(f"# arrayops on an {options.card}")
say(f"CuPy {cupy.__version__}, {others}. A ratio above 1 means that arrayops is the faster.")
report = Report()
for suite in options.suites or SUITES:
    import_module(f"benchmarks.gpu.{suite}").run(options, report)
sys.exit(report.tally())
