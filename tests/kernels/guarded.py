"""Runs each CPU program between pages that cannot be touched. As a pytest plugin, it does so in any test.

A program runs twice: with every buffer ending at such a page, and with each starting just after one.
Inputs are read-only too. A stray access kills the process, and pytest's fault handler names the test.
"""

import ctypes
import mmap

import ml_dtypes
import numpy as np
from numpy.lib.array_utils import byte_bounds

from arrayops_numpy import ADAPTER

_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_Entry = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 3)
_bind, _LARGEST = ADAPTER.bind, 1 << 26

runs = 0


def _fenced(size, at_end, source=None):
    """Bytes, which are a read-only copy of those at `source` if that is given."""
    page, inside = mmap.PAGESIZE, size + -size % mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, inside + 2 * page), np.uint8)
    block, start = memory[page + (inside - size) * at_end :][:size], memory.ctypes.data
    if source:
        ctypes.memmove(block.ctypes.data, source, size)
        assert _protect(start + page, inside, mmap.PROT_READ) == 0
    assert _protect(start, page, 0) == _protect(start + page + inside, page, 0) == 0
    return block


def _run(problem, program, inputs, at_end):
    blocks, addresses = [], []
    for view, x in zip(problem.inputs, [*inputs, *[None] * len(problem.inputs)], strict=False):
        if view and view.number:
            x = np.array(x if view.dtype == "float64" else max(-(2**63), min(int(x), 2**63 - 1)), view.dtype)
        low, high = byte_bounds(x) if view else (0, 0)
        blocks.append(_fenced(high - low, at_end, low))
        addresses.append(blocks[-1].ctypes.data + x.ctypes.data - low if view else 0)
    for view in problem.outputs:
        item = np.dtype(ml_dtypes.bfloat16 if view.dtype == "bfloat16" else view.dtype).itemsize
        blocks.append(_fenced(item * int(np.prod(view.shape)), at_end))
        addresses.append(blocks[-1].ctypes.data)
    scratch, table = _fenced(program.scratch + -program.scratch % 64, at_end), np.array(addresses, np.uint64)
    _Entry(program.entry)(program.plan, table.ctypes.data, scratch.ctypes.data)


def bind(problem, program, like):
    launch = _bind(problem, program, like)

    def call(*inputs):
        global runs
        result = launch(*inputs)
        if all(np.ptp(byte_bounds(x)) < _LARGEST for x in inputs if isinstance(x, np.ndarray)):
            _run(problem, program, inputs, True), _run(problem, program, inputs, False)
            runs += 1
        return result

    return call


def pytest_configure():
    ADAPTER.bind = bind


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"{runs} guarded runs")
