"""Forks, threads and the cache on disk."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import arrayops_kernels

needs_proc = pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="threads are counted in /proc")

PRODUCT = """
import os, time
os.environ["OPENBLAS_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"  # Any new thread is then ours.
import numpy as np
import arrayops as ao
from arrayops_conformance.weights import gguf_values, random_blocks

ao.set_num_threads(3)
rng = np.random.default_rng(0)
blocks, x = random_blocks(rng, "q4_0", (1024, 1024)), rng.standard_normal(1024, np.float32)
want = gguf_values(blocks, "q4_0") @ x

def check():
    q = ao.from_bytes(blocks, "q4_0", (1024, 1024))
    for _ in range(20):
        assert np.linalg.norm(x @ q.mT - want) <= 1e-5 * np.linalg.norm(want)

def threads():
    return set(os.listdir("/proc/self/task"))

def new_workers():
    before = threads()
    check()
    return threads() - before
"""

ONE_KERNEL = """
from arrayops_kernels.cpu import compiler, elements
import ctypes
address = compiler.compiled(elements.read_index, "int64")
call = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)(address)
print(call(ctypes.byref(ctypes.c_int64(-1)), 10), sum(f.cache_hits for f in compiler._compiled.values()))
"""


@needs_proc
def test_parent_and_child_of_a_fork_are_threaded(python):
    script = """
workers = new_workers()
child = os.fork()
if child == 0:
    os._exit(len(new_workers()))
check()
print(len(workers & threads()), os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
    assert python("-c", PRODUCT + script).split() == ["2", "2"]


@needs_proc
def test_a_fork_while_another_thread_has_the_pool(python):
    script = """
import threading
check()
stop = threading.Event()
def busy():
    while not stop.is_set():
        check()
thread = threading.Thread(target=busy)
thread.start()
for _ in range(5):
    child = os.fork()
    if child == 0:
        os._exit(len(new_workers()))
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
stop.set()
thread.join()
"""
    assert python("-c", PRODUCT + script).split() == ["2"] * 5


@needs_proc
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_multiprocessing(python, tmp_path, method):
    script = f"""
if __name__ == "__main__":
    import multiprocessing
    workers = new_workers()
    with multiprocessing.get_context({method!r}).Pool(1) as pool:
        print(len(pool.apply(new_workers)))
    check()
    print(len(workers & threads()))
"""
    (tmp_path / "main.py").write_text(PRODUCT + script)
    assert python(tmp_path / "main.py").split() == ["2", "2"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks and sets a timer")
def test_a_soak_of_callers_forks_interrupts_and_too_many_threads(python):
    """`ARRAYOPS_SOAK` is the number of rounds."""
    script = """
import signal, threading, warnings
warnings.simplefilter("ignore", DeprecationWarning)  # Of forking beside threads.
check()
rows, q = rng.standard_normal((256, 1024), np.float32), ao.from_bytes(blocks, "q4_0", (1024, 1024))
calls = [lambda: rows[:1] @ q.mT, lambda: rows @ q.mT, lambda: ao.softmax(rows), lambda: ao.dequantize(q)]
wants, wrong, stop = [call() for call in calls], [], threading.Event()

def right():
    return all(np.allclose(call(), want, 1e-4, 1e-5) for call, want in zip(calls, wants))

def busy():
    while not stop.is_set():
        wrong.append(True)
        if right():
            wrong.pop()

callers = [threading.Thread(target=busy) for _ in range(3)]
for caller in callers:
    caller.start()
signal.signal(signal.SIGALRM, signal.default_int_handler)
for turn in range(int(os.environ.get("ARRAYOPS_SOAK", 12))):
    ao.set_num_threads((2, 64, 7, 1)[turn % 4])
    try:
        signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 2e-2))
        while True:
            calls[turn % 4]()
    except KeyboardInterrupt:
        pass
    if (child := os.fork()) == 0:
        os._exit(not right())
    assert right() and os.waitpid(child, 0)[1] == 0
stop.set()
for caller in callers:
    caller.join()
print(len(wrong))
"""
    assert python("-c", PRODUCT + script).split() == ["0"]


def test_eight_threads_make_the_first_call_at_once(python, tmp_path):
    script = """
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
barrier = Barrier(8)
def call(_):
    barrier.wait()
    check()
print(len(list(ThreadPoolExecutor(8).map(call, range(8)))))
"""
    assert python("-c", PRODUCT + script, NUMBA_CACHE_DIR=tmp_path).split() == ["8"]


@needs_proc
def test_idle_workers_sleep_and_wake_again(python):
    """A sleeping thread's state is S, and it is never switched in, so its counts of switches stand still."""
    script = """
def status(worker):
    with open(f"/proc/self/task/{worker}/status") as file:
        return [line.split()[1] for line in file if line.startswith("State") or "ctxt_switches" in line]

def asleep():
    for _ in range(600):
        before = [status(worker) for worker in workers]
        time.sleep(0.1)
        if before == [status(worker) for worker in workers] and all(state == "S" for state, *_ in before):
            return before
    raise AssertionError("the workers never slept")

workers = new_workers()
asleep()
print(len(workers), len(new_workers()), len(asleep()))
"""
    assert python("-c", PRODUCT + script).split() == ["2", "0", "2"]


@pytest.fixture
def kernels_copy(tmp_path):
    """A copy of the kernel package, to put first on the path."""
    source = Path(arrayops_kernels.__file__).parent
    return shutil.copytree(
        source, tmp_path / "path" / source.name, ignore=shutil.ignore_patterns("__pycache__")
    )


def test_no_writable_cache_folder(python, tmp_path, kernels_copy):
    """A file where each folder should be stops root too."""
    blocked = kernels_copy / "cpu" / "__pycache__"
    blocked.touch()
    homes = dict.fromkeys(("NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "HOME"), blocked / "cache")
    assert python("-c", ONE_KERNEL, first_on_path=[kernels_copy.parent], **homes).split() == ["9", "0"]
    assert not list(tmp_path.rglob("*.nbi"))


def test_eight_cold_processes_share_a_cache(python, tmp_path):
    def run(_):
        return python("-c", ONE_KERNEL, NUMBA_CACHE_DIR=tmp_path).split()

    with ThreadPoolExecutor(8) as pool:
        assert [value for value, _ in pool.map(run, range(8))] == ["9"] * 8
    assert run(None) == ["9", "1"]


def test_an_edited_helper_or_another_cpu_recompiles(python, tmp_path, kernels_copy):
    def run(**variables):
        options = {"first_on_path": [kernels_copy.parent], "NUMBA_CACHE_DIR": tmp_path / "cache"}
        return python("-c", ONE_KERNEL, **options, **variables).split()

    assert [run(), run()] == [["9", "0"], ["9", "1"]]
    with (kernels_copy / "cpu" / "staging.py").open("a") as file:
        file.write("\n_select = select\nselect = lambda *args: _select(*args) - 1\n")
    assert run() == ["7", "0"]
    if os.environ.get("NUMBA_CPU_NAME") != "generic":
        assert run(NUMBA_CPU_NAME="generic") == ["7", "0"]
