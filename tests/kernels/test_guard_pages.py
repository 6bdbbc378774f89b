"""No tail of a kernel reads or writes outside its buffers."""

import re
import signal
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the guards are set by mprotect")


def test_the_kernels_stay_inside_their_buffers(python):
    files = (f"tests/kernels/{name}.py" for name in ("test_kernels", "test_dense_kernels"))
    printed = python("-m", "pytest", "-p", "tests.kernels.guarded", "-q", *files)
    assert int(re.search(r"(\d+) guarded runs", printed)[1]) > 1000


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
