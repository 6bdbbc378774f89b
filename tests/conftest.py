import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import arrayops as ao

ROOT = Path(__file__).parents[1]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def cupy():
    cupy = pytest.importorskip("cupy", reason="CuPy is not installed")
    if not cupy.cuda.is_available():
        pytest.skip("there is no GPU")
    return cupy


@pytest.fixture
def threads():
    """`set_num_threads`, undone after the test."""
    before = ao.get_num_threads()
    yield ao.set_num_threads
    ao.set_num_threads(before)


@pytest.fixture
def python():
    """Run a fresh interpreter on this checkout and return what it prints. A variable set to None is unset."""

    def run(*arguments, first_on_path=(), **variables):
        folders = (*first_on_path, ROOT, ROOT / "adapters", ROOT / "conformance", ROOT / "tests" / "cuda")
        folders += tuple(filter(None, [os.environ.get("PYTHONPATH")]))
        variables = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, folders)), **variables}
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            env={name: str(value) for name, value in variables.items() if value is not None},
            cwd=ROOT,
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-8000:]
        return done.stdout

    return run
