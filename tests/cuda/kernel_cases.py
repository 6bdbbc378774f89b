"""Cases that reach each CUDA kernel and each branch of the plans. `test_simulated.py` runs them, in either mode."""

import os
from functools import partial

import ml_dtypes
import numpy as np
import pytest
import simulator

import arrayops as ao
from arrayops_conformance.arrays import array, host, normal
from arrayops_conformance.bounds import MATMUL, assert_close, assert_dense, assert_product, assert_same
from arrayops_conformance.oracles import expected
from arrayops_conformance.weights import FORMATS, weight
from arrayops_kernels.cuda import matmul

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@pytest.fixture
def launched():
    with simulator.interpreted() as names:
        yield names


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("format", FORMATS)
def test_formats(launched, rng, format, dtype):
    q, values = weight(np, rng, (70, 1280), format)
    for m in (1, 12, 40, 150):
        x = normal(np, rng, (m, 1280), dtype)
        assert_product(x @ q.mT, host(x), values.mT, dtype=dtype)
