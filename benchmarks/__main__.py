"""Gives every library the same number of threads, then runs the command."""

import os
import sys

from benchmarks.command import main
from benchmarks.options import parse

_THREAD_VARIABLES = (
    "ARRAYOPS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "PJRT_NPROC",  # XLA's pool.
    "VECLIB_MAXIMUM_THREADS",
)

options = parse(sys.argv[1:])
wanted = dict.fromkeys(_THREAD_VARIABLES, str(options.threads))
if not wanted.items() <= os.environ.items():
    # BLAS reads its variable as NumPy loads, which was needed to find the default count.
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | wanted)
sys.exit(main(options))
