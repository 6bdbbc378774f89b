"""The guard pages, which `conftest.py` puts around every kernel that these tests run."""

import signal
import sys

import numpy as np
import pytest

import arrayops as ao
from tests.kernels import guarded

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the guards are set by mprotect")


def test_the_kernel_tests_are_guarded():
    before = guarded.runs
    assert ao.relu(np.float32([-1, 2])).tolist() == [0, 2]
    assert guarded.runs == before + 1


def test_the_guards_catch_one_byte_too_many(python):
    script = """
import ctypes, os
from tests.kernels.guarded import _fenced
for at_end, place in ((True, 99), (True, 100), (False, 0), (False, -1)):
    block = _fenced(100, at_end)
    if (child := os.fork()) == 0:
        os._exit(ctypes.c_uint8.from_address(block.ctypes.data + place).value)
    print(-os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
    faults = [int(code) in (signal.SIGSEGV, signal.SIGBUS) for code in python("-c", script).split()]
    assert faults == [False, True, False, True]
