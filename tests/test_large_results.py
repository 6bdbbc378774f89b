"""The memory of large results, which is used again if another follows at once."""

import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy._core.multiarray import get_handler_name

import arrayops as ao
from arrayops_numpy import abi

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only on Linux is the memory ours")

SIZE = 12 << 20  # Past the largest block that `malloc` keeps for itself.


def resident():
    return int(re.search(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def test_a_result_is_an_ordinary_array():
    y = ao.relu(np.ones((4096, 1024), np.float32).T)
    assert (y.flags.owndata, y.flags.f_contiguous, get_handler_name(y)) == (True, True, "arrayops")
    assert get_handler_name(np.ones(SIZE)) == "default_allocator"
    y = ao.relu(np.ones(SIZE, np.float32))
    y.resize(SIZE + 1, refcheck=False)
    assert y.sum(dtype=np.float64) == SIZE


def test_dropped_results_go_back_to_the_system():
    x = np.ones(SIZE, np.float32)
    results = [ao.relu(x) for _ in range(6)]
    goal = resident() - 5.5 * x.nbytes
    del results
    for _ in range(3000):
        if resident() < goal:
            break
        time.sleep(0.01)
    assert resident() < goal


def test_no_two_live_results_share_a_block():
    x = np.ones(SIZE // 4, np.float32)

    def work(factor):
        results = (ao.multiply(x[i % 3 // 2 :], factor) for i in range(30))
        return all(y.min() == y.max() == factor for y in results)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(1, 9)))


def test_the_places_in_numpys_table_are_those_of_its_header():
    header = Path(np.get_include(), "numpy", "__multiarray_api.h").read_text()
    for name, place in abi._API.items():
        assert re.search(rf"#define {name} [^#]*?PyArray_API\[(\d+)\]", header)[1] == str(place)
