"""Memory that a captured graph will use again on each replay.

CuPy's pool would hand a freed temporary to the next array, which a replay would then overwrite. So what an op
allocates for itself during a capture is kept until the graph is destroyed. All is on the current device.
"""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import cupy
import numpy as np

from arrayops.extend import Array
from arrayops_kernels.cuda.driver import driver

_ACTIVE = 1  # A status of capture.
_NO_DESTRUCTOR_SYNC, _MOVE = 1, 1  # Flags of a user object, and of a graph's taking one.

# The destructor runs on a thread of CUDA's, perhaps after Python has ended, so it only leaves a mark.
# The C library's `time` does that: it writes a word that is not 0.
_MARK = ctypes.cast(ctypes.CDLL(None).time, ctypes.c_void_p)


@dataclass
class _Kept:
    """What one graph holds on to.

    Attributes:
        scratch: The largest block for each stream, whose kernels run one after another.
    """

    destroyed: ctypes.c_int64 = field(default_factory=ctypes.c_int64)
    memory: list[Any] = field(default_factory=list)
    scratch: dict[int, Any] = field(default_factory=dict)


_kept: dict[int, _Kept] = {}
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_kept))  # Its marks may be written until the process ends.
_lock = threading.Lock()


def capturing() -> bool:
    stream = cupy.cuda.get_current_stream()
    return bool(stream.ptr and stream.is_capturing())


def _keeper() -> _Kept | None:
    """For the capture in progress. It first lets go of what destroyed graphs had."""
    for capture, kept in _kept.copy().items() if _kept else ():
        if kept.destroyed.value:
            _kept.pop(capture, None)
    if not capturing():
        return None
    cuda, status, identity, graph = driver(), ctypes.c_int(), ctypes.c_uint64(), ctypes.c_void_p()
    stream = cupy.cuda.get_current_stream().ptr
    cuda("cuStreamGetCaptureInfo_v2", stream, *map(ctypes.byref, (status, identity, graph)), 0, 0)
    with _lock:
        if status.value == _ACTIVE and identity.value not in _kept:
            kept = _kept[identity.value] = _Kept()
            owner = cuda.get(
                "cuUserObjectCreate", ctypes.byref(kept.destroyed), _MARK, 1, _NO_DESTRUCTOR_SYNC
            )
            cuda("cuGraphRetainUserObject", graph, owner, 1, _MOVE)
        return _kept.get(identity.value)


def scratch(size: int, stream: int) -> Any:
    """Memory for one program, which holds the result until it has launched."""
    if (kept := _keeper()) is None:
        return cupy.cuda.alloc(size)
    if stream not in kept.scratch or kept.scratch[stream][0] < size:
        kept.memory.append(cupy.cuda.alloc(size))
        kept.scratch[stream] = size, kept.memory[-1]
    return kept.scratch[stream][1]


@contextmanager
def keeping_allocations() -> Iterator[None]:
    if (kept := _keeper()) is None:
        yield
        return
    allocate = cupy.cuda.get_allocator()

    def keep(size: int) -> Any:
        kept.memory.append(memory := allocate(size))
        return memory

    with cupy.cuda.using_allocator(keep):
        yield


def uploaded(values: np.ndarray) -> Array:
    """During a capture, the values are copied now and not on each replay."""
    if (kept := _keeper()) is None:
        return cupy.asarray(values)
    with cupy.cuda.Stream(non_blocking=True) as side:
        kept.memory.append(copy := cupy.asarray(values))
        side.synchronize()
    return copy
