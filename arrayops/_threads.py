"""How many threads the CPU kernels use."""

import math
import operator
import os
from contextlib import suppress
from pathlib import Path

from arrayops._dispatch import forget_plans

MAX_THREADS = 1024

_count: int | None = None


def get_num_threads() -> int:
    """The most threads that one call uses on the CPU, the caller's included.

    It starts as `ARRAYOPS_NUM_THREADS`, or else as the least of `OMP_NUM_THREADS`, the CPUs that the
    process may run on and its container's CPU quota.
    """
    global _count
    if _count is None:
        _count = _default()
    return _count


def set_num_threads(n: int) -> None:
    """Use at most `n` threads for each later call on the CPU."""
    global _count
    if not 1 <= operator.index(n) <= MAX_THREADS:
        raise ValueError(f"the number of threads must be from 1 to {MAX_THREADS}, not {n}")
    _count = operator.index(n)
    forget_plans()


def _default() -> int:
    if ours := os.environ.get("ARRAYOPS_NUM_THREADS", "").strip():
        if not (ours.isdecimal() and 1 <= int(ours) <= MAX_THREADS):
            raise ValueError(f"ARRAYOPS_NUM_THREADS must be from 1 to {MAX_THREADS}, not {ours!r}")
        return int(ours)
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limits = [MAX_THREADS, cpus, *cpu_quotas(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup"))]
    # It has one entry for each nesting level.
    openmp = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if openmp.isdecimal() and int(openmp) > 0:
        limits.append(int(openmp))
    return min(limits)


def cpu_quotas(root: Path, membership: Path) -> list[int]:
    """The quotas, in whole CPUs, of the process's control groups and of the groups above them."""
    quotas = []
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        version_1 = "cpu" in controllers.split(",")
        if controllers and not version_1:
            continue
        group = Path(path.lstrip("/"))
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if version_1 else ("cpu.max",)
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # Sandboxes may leave these files out, or empty.
                quota, period = " ".join((root / controllers / folder / f).read_text() for f in files).split()
                if quota.isdecimal():  # No limit is "max", or -1.
                    quotas.append(math.ceil(int(quota) / int(period)))
    return quotas
