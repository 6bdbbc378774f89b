"""The number of threads."""

import os

import numpy as np
import pytest

import arrayops as ao
from arrayops import _threads
from arrayops_conformance.arrays import host, normal
from arrayops_conformance.bounds import assert_product
from arrayops_conformance.weights import weight


@pytest.fixture
def default(monkeypatch):
    """The first answer of a process with 8 CPUs, given its quotas and its environment."""

    def count(quotas=(), **variables):
        for name in ("ARRAYOPS_NUM_THREADS", "OMP_NUM_THREADS"):
            monkeypatch.setenv(name, variables.get(name, ""))
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
        monkeypatch.setattr(_threads, "cpu_quotas", lambda *_: list(quotas))
        monkeypatch.setattr(_threads, "_count", None)
        return ao.get_num_threads()

    return count


def test_the_least_limit_holds(default):
    assert default() == 8
    assert default([6, 3]) == 3
    assert default([6], OMP_NUM_THREADS="4,2") == 4
    assert [default(OMP_NUM_THREADS=value) for value in ("64", "0", "many")] == [8, 8, 8]


def test_our_variable_overrides_the_limits(default):
    assert default([2], ARRAYOPS_NUM_THREADS=" 12 ", OMP_NUM_THREADS="1") == 12


@pytest.mark.parametrize("value", ["0", "-1", "two", "1.5", "99999"])
def test_a_bad_variable_is_named(default, value):
    with pytest.raises(ValueError, match=f"ARRAYOPS_NUM_THREADS.*{value}"):
        default(ARRAYOPS_NUM_THREADS=value)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no CPU affinity")
def test_affinity(python):
    script = """
import os, arrayops
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
print(arrayops.get_num_threads())
"""
    assert python("-c", script, ARRAYOPS_NUM_THREADS=None, OMP_NUM_THREADS=None).strip() == "1"


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, [2]),
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/a/b", {"a/b/cpu.max": "400000 100000", "a/cpu.max": "5000 100000"}, [4, 1]),
        ("0::/outside/the/container", {"cpu.max": "300000 100000"}, [3]),
        (
            "2:cpuset:/\n1:cpu,cpuacct:/a",
            {"cpu,cpuacct/cpu.cfs_quota_us": "200000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            [2],
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
        ("0::/", {"cpu.max": ""}, []),
        (None, {}, []),
    ],
)
def test_quotas(tmp_path, membership, files, quotas):
    for name, text in (files | ({"cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert _threads.cpu_quotas(tmp_path, tmp_path / "cgroup") == quotas


def test_calls_alternate_with_numpys_blas(rng, threads):
    """Its threads spin after each product, and take the CPUs from our workers in the middle of a job."""
    threads(max(2, ao.get_num_threads()))
    (q, values), x, dense = weight(np, rng, (1024, 1024)), normal(np, rng, 1024), normal(np, rng, (256, 256))
    results = [(dense @ dense, x @ q.mT)[1] for _ in range(50)]
    assert_product(np.stack(results), np.tile(host(x), (50, 1)), values.mT)


def test_set_num_threads(threads):
    threads(5)
    for bad, error in ((0, ValueError), (10**6, ValueError), (2.0, TypeError)):
        with pytest.raises(error):
            threads(bad)
    assert ao.get_num_threads() == 5
