"""Memory for large results. The system clears fresh pages more slowly than an op fills them.

A large result is an ordinary array that owns its data, from a NumPy memory handler of ours. Once it is
dropped, its block waits a few milliseconds for the next result of the same size, and is then freed. Asking
for another size frees the waiting blocks first, so they never raise the peak that results reach.
"""

import ctypes
import mmap
import os
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from arrayops.extend import View
from arrayops_kernels.cpu.compiler import compiled
from arrayops_kernels.cpu.program import FOREVER
from arrayops_kernels.cpu.staging import (
    CACHE_LINE,
    I32,
    I64,
    Value,
    Variable,
    Word,
    atomic,
    atomic_load,
    intrinsic,
    leave,
    load,
    loop,
    read,
    store,
    swap_if,
    when,
    while_,
)
from arrayops_numpy import abi
from arrayops_numpy.abi import python

_LARGE = 1 << 23  # Bytes. `malloc` reuses smaller blocks well enough by itself.
_SLOTS = 4  # Enough for the temporaries of an expression.
_TICK = 5_000  # Microseconds. A block waits for one or two.
_SIZE, _SEEN = 0, 8  # The words at the start of a waiting block.


class _Shelf(NamedTuple):
    """The handler's context. `slots` is followed by a word that says whether the sweeper is running."""

    slots: Word
    sweep: Word
    huge_pages: Word

    @property
    def sweeping(self) -> Word:
        return self.slots + 8 * _SLOTS

    def each_slot(self) -> Iterator[Value]:
        return loop(self.slots, self.sweeping, 8)


def allocator(view: View, dtype: np.dtype[Any]) -> Callable[[], np.ndarray] | None:
    """What should make a result, if not NumPy's usual way."""
    if sys.platform != "linux" or prod(view.shape) * dtype.itemsize < _LARGE:
        return None
    return partial(_allocate, _handler(), view, dtype)


def _allocate(handler: object, view: View, dtype: np.dtype[Any]) -> np.ndarray:
    previous = abi.get_handler()
    try:
        abi.set_handler(handler if previous is abi.DEFAULT_HANDLER else previous)
        return np.ndarray(view.shape, dtype, strides=view.strides)
    finally:
        abi.set_handler(previous)


@cache
def _handler() -> object:
    huge_pages = np._core.multiarray._get_madvise_hugepage()  # type: ignore[attr-defined]
    shelf = _Shelf(FOREVER.add([0] * (_SLOTS + 1)), compiled(_sweep), huge_pages)
    context, clear = FOREVER.add(shelf), ctypes.CFUNCTYPE(None, ctypes.c_int64)(compiled(_clear))

    def reset() -> None:
        clear(context)
        ctypes.memset(shelf.sweeping, 0, 8)

    os.register_at_fork(after_in_child=reset)
    return abi.memory_handler(
        context, compiled(_malloc), compiled(_calloc), compiled(_realloc), compiled(_free)
    )


def _release(block: Value) -> None:
    intrinsic("free", None, block)


def _swap_and_free(slot: Value, block: Word) -> None:
    _release(atomic("xchg", slot, block))


def _clear(context: Value) -> None:
    for slot in read(_Shelf, context).each_slot():
        _swap_and_free(slot, 0)


def _malloc(context: Value, size: Value) -> Value:
    shelf = read(_Shelf, context)
    for slot in shelf.each_slot():
        block = atomic("xchg", slot, 0)
        with when(block != 0):
            with when(load(I64, block, _SIZE) == size):
                leave(block)
            _swap_and_free(slot, block)
    _clear(context)
    block = python("aligned_alloc", CACHE_LINE, size + CACHE_LINE - 1 & -CACHE_LINE)
    with when((block != 0) & (shelf.huge_pages != 0)):
        first = block & -mmap.PAGESIZE
        intrinsic("madvise", I32, first, block + size - first, I32(getattr(mmap, "MADV_HUGEPAGE", 0)))
    return block


def _calloc(context: Value, count: Value, size: Value) -> Value:
    return python("calloc", count, size)


def _realloc(context: Value, block: Value, size: Value) -> Value:
    return python("realloc", block, size)


def _free(context: Value, block: Value, size: Value) -> None:
    shelf = read(_Shelf, context)
    with when((block != 0) & (size >= _LARGE)):
        store(size, block, _SIZE)
        store(I64(0), block, _SEEN)
        for slot in shelf.each_slot():
            with when(swap_if(slot, 0, block)):
                with when(swap_if(shelf.sweeping, 0, 1)):
                    refused = python("PyThread_start_new_thread", shelf.sweep, context) == -1
                    with when(refused):
                        atomic("xchg", shelf.sweeping, 0)
                        _clear(context)
                leave(0)
    _release(block)


def _sweep(context: Value) -> None:
    """A thread that frees each block on meeting it for the second time, and ends when none is left."""
    shelf, running = read(_Shelf, context), Variable(1)
    with while_(lambda: running.value != 0):
        intrinsic("usleep", I32, I32(_TICK))
        for slot in shelf.each_slot():
            block = atomic("xchg", slot, 0)
            with when(block != 0):
                seen = atomic("xchg", block + _SEEN, 1) != 0
                with when(seen):
                    _release(block)
                with when(~seen):
                    _swap_and_free(slot, block)
        # `_free` fills a slot and then looks for a sweeper, and this does the reverse, so one sees the other.
        atomic("xchg", shelf.sweeping, 0)
        running.value = 0
        for slot in shelf.each_slot():
            with when(atomic_load(slot) != 0), when(swap_if(shelf.sweeping, 0, 1)):
                running.value = 1
