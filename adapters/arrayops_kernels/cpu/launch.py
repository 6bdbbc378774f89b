"""Calling a program from compiled code, with the scratch that it needs."""

from typing import NamedTuple

from arrayops_kernels.cpu.program import FOREVER, Program
from arrayops_kernels.cpu.staging import (
    CACHE_LINE,
    I64,
    Value,
    Variable,
    Word,
    atomic,
    call,
    intrinsic,
    load,
    read,
    select,
    stack,
    store,
    when,
)

NO_MEMORY = -1  # A status.
MOST_BUFFERS = 16

_SMALL_SCRATCH = 1 << 13  # Bytes that any thread's stack can spare.
_KEPT_SCRATCH = 1 << 24  # Bytes that may stay allocated between calls.
_SPARE = FOREVER.add([0])


class _Handle(NamedTuple):
    entry: Word
    plan: Word
    scratch: Word
    spare: Word


def handle(program: Program) -> int:
    """What `run` takes. It lasts as long as the program."""
    return program.tables.add(_Handle(program.entry, program.plan, program.scratch, _SPARE))


def run(handle: Word, buffers: Value) -> Value:
    """The program's status, or `NO_MEMORY`. It needs no GIL."""
    program, heap, status = read(_Handle, handle), Variable(0), Variable(NO_MEMORY)
    small = program.scratch <= _SMALL_SCRATCH
    with when(~small):
        heap.value = _take_scratch(program)
    with when(small | (heap.value != 0)):
        scratch = select(small, stack(_SMALL_SCRATCH), heap.value + 8 + CACHE_LINE - 1 & -CACHE_LINE)
        status.value = call(program.entry, program.plan, buffers, scratch)
    with when(heap.value != 0):
        _keep_scratch(program, heap.value)
    return status.value


def _take_scratch(program: _Handle) -> Value:
    """A block that starts with its size. Fresh pages can cost more than the product, so one block is kept."""
    block = Variable(atomic("xchg", program.spare, 0))
    with when(block.value != 0), when(load(I64, block.value) < program.scratch):
        intrinsic("free", None, block.value)
        block.value = 0
    with when(block.value == 0):
        block.value = intrinsic("malloc", I64, program.scratch + 2 * CACHE_LINE)
        with when(block.value != 0):
            store(program.scratch, block.value)
    return block.value


def _keep_scratch(program: _Handle, block: Value) -> None:
    spare = Variable(block)
    with when(load(I64, block) <= _KEPT_SCRATCH):
        spare.value = atomic("xchg", program.spare, block)
    intrinsic("free", None, spare.value)
