"""What the benchmark runs on, and what that machine can do at most."""

import platform
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import numba
import numpy as np

from arrayops_kernels.cpu.isa import target
from benchmarks.checks import Expected, relative
from benchmarks.timing import Contestant, Result, race

STREAMED_ROWS = 32  # With more rows, arithmetic hides where the weight comes from.
BANDWIDTH_SHARE = 0.9  # No target asks for more of the read bandwidth.

_STREAMS = (1, 2, 4, 8)  # CPUs differ in how many runs of addresses keep their prefetchers busiest.
_PACKAGES = ("arrayops-xp", "numpy", "numba", "llama-cpp-python", "onnxruntime", "torch", "jax", "scipy")


def describe(threads: int) -> str:
    versions = [f"Python {platform.python_version()}"]
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return (
        f"- CPU: {_cpu_name()}, with {cache_bytes() >> 20} MiB of last-level cache\n"
        f"- Instruction set: {target().name}\n"
        f"- Threads: {threads}\n"
        f"- Versions: {', '.join(versions)}"
    )


@cache
def cache_bytes() -> int:
    """All the last-level caches together, or a generous guess where the system does not say."""
    caches = {
        (index / "shared_cpu_list").read_text(): int((index / "size").read_text().strip("K\n")) << 10
        for index in Path("/sys/devices/system/cpu").glob("cpu[0-9]*/cache/index3")
        if (index / "size").exists()
    }
    return sum(caches.values()) or 64 << 20


def copies(nbytes: int) -> int:
    """How many copies of a weight to take in turn, so that each has left the cache when its turn comes.

    A cache may keep part of a cycle that is too long for it, so the cycle is many times longer.
    """
    total = min(max(16 * cache_bytes(), 256 << 20), 3 << 29)  # An ONNX model holds at most 2 GiB.
    return min(-(-total // nbytes), 8192)  # Only toy weights reach this limit, and they stay in cache.


@cache
def byte_times(threads: int) -> dict[int, Result]:
    """Seconds for a byte from memory, by the number of streams that each thread reads."""
    results = race([_reader(1, threads, n)._replace(name=str(n)) for n in _STREAMS], 3)
    assert not any(result.fault for result in results), results
    return dict(zip(_STREAMS, results, strict=True))


def reader(nbytes: int, threads: int) -> Contestant:
    """A rival that only reads `nbytes` from memory. It joins each race, since shared machines vary."""
    times = byte_times(threads)
    return _reader(nbytes, threads, min(times, key=lambda streams: times[streams].seconds))


def reading_seconds(nbytes: int, threads: int) -> float:
    return nbytes * min(result.seconds for result in byte_times(threads).values())


def _reader(nbytes: int, threads: int, streams: int) -> Contestant:
    data, pool = _memory(threads)

    def read() -> np.ndarray:
        return np.sum([*pool.map(_summer(streams), data.reshape(threads, streams, -1))], keepdims=True)

    expected = Expected((np.array([data.size], np.float64),), "int64", relative(0))
    return Contestant("read bandwidth", read, expected, ours=True, calls=data.nbytes / nbytes)


@cache
def _memory(threads: int) -> tuple[np.ndarray, ThreadPoolExecutor]:
    # An odd count of cache lines keeps the streams out of each other's cache sets.
    lines = max(8 * cache_bytes(), 1 << 30) // (64 * threads * max(_STREAMS)) | 1
    return np.ones((threads, max(_STREAMS) * lines * 8), np.int64), ThreadPoolExecutor(threads)


@cache
def _summer(streams: int) -> Callable[[np.ndarray], int]:
    def total(data: np.ndarray) -> int:
        result = 0
        for i in range(data.shape[1]):
            for stream in range(streams):  # A constant, so LLVM unrolls this loop and vectorises the outer.
                result += data[stream, i]
        return result

    compiled: Callable[[np.ndarray], int] = numba.njit(nogil=True)(total)
    return compiled


def _cpu_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
