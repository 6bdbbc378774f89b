"""The CUDA driver, by the names and numbers of `cuda.h`."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from arrayops_kernels.cuda.program import Card

_PROCESSORS, _MAJOR, _MINOR, _SHARED = 16, 75, 76, 97  # A device's attributes.
_DYNAMIC_SHARED = 8  # A function's.
_RELAXED = 2  # A mode of stream capture.


class Library:
    """C functions that take words, and return a status that is 0 for success."""

    def __init__(self, functions: Any) -> None:
        self._functions = functions

    def address(self, name: str) -> int:
        return ctypes.cast(getattr(self._functions, name), ctypes.c_void_p).value or 0

    def __call__(self, name: str, *arguments: Any) -> None:
        words = (ctypes.c_void_p(a) if isinstance(a, int) else a for a in arguments)
        if status := getattr(self._functions, name)(*words):
            raise RuntimeError(f"{name} failed with status {status}")

    def get(self, name: str, *arguments: Any) -> int:
        """What the function writes through its first argument."""
        result = ctypes.c_uint64()
        self(name, ctypes.byref(result), *arguments)
        return result.value


@cache
def driver() -> Library:
    cuda = Library(ctypes.CDLL("libcuda.so.1"))
    cuda("cuInit", 0)
    return cuda


@cache
def card_of(ordinal: int) -> Card:
    device = driver().get("cuDeviceGet", ordinal)
    major, minor, processors, shared = (
        driver().get("cuDeviceGetAttribute", name, device) for name in (_MAJOR, _MINOR, _PROCESSORS, _SHARED)
    )
    return Card(10 * major + minor, processors, shared)


@cache
def context_of(ordinal: int) -> int:
    """The primary context, which the frameworks use too."""
    return driver().get("cuDevicePrimaryCtxRetain", driver().get("cuDeviceGet", ordinal))


@contextmanager
def setting_up(context: int) -> Iterator[None]:
    """For loading code and making handles, even while this thread captures a graph."""
    cuda, mode = driver(), ctypes.c_int(_RELAXED)
    cuda("cuCtxPushCurrent_v2", context)
    cuda("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
    try:
        yield
    finally:
        cuda("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
        cuda.get("cuCtxPopCurrent_v2")


@cache
def loaded(cubin: bytes, name: str, shared: int, context: int) -> int:
    """A function in the current `context`. It stays loaded, since a graph may hold it."""
    cuda = driver()
    function = cuda.get("cuModuleGetFunction", cuda.get("cuModuleLoadData", cubin), name.encode())
    cuda("cuFuncSetAttribute", function, _DYNAMIC_SHARED, shared)
    return function
