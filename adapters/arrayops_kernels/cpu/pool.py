"""A thread pool that needs no GIL, and that survives fork and concurrent callers.

A job's tasks are dealt out as one run for each thread, so that a thread streams through neighbouring
memory and meets the same part of it on the next call. A thread that finishes takes tasks from the ends of
the others' runs. The caller works too, so a worker that is asleep, busy or lost in a fork only costs speed.
"""

import ctypes
import os
import sys
from functools import cache
from typing import NamedTuple

from arrayops.extend import MAX_THREADS, get_num_threads
from arrayops_kernels.cpu.compiler import compiled
from arrayops_kernels.cpu.isa import target
from arrayops_kernels.cpu.program import Tables
from arrayops_kernels.cpu.staging import (
    CACHE_LINE,
    I32,
    I64,
    Value,
    Variable,
    Word,
    atomic,
    atomic_load,
    branches,
    call,
    intrinsic,
    leave,
    load,
    loop,
    minimum,
    read,
    select,
    store,
    swap_if,
    when,
    while_,
    write,
)
from arrayops_kernels.cpu.subnormals import subnormals_kept

WORKSPACE = 1 << 19  # Bytes that a task may use for itself.

_SPINS = 256  # Polls before a thread first offers its CPU to others, such as BLAS's spinning threads.
_YIELDS = 400  # Offers before a worker sleeps: about a millisecond, which spans a model's Python code.

# CPUs fetch lines in pairs, so words that different threads write stay this far apart.
_STRIDE = 2 * CACHE_LINE
_OWNER, _DONE, _JOB, _SEATS = range(0, 4 * _STRIDE, _STRIDE)
_RUN, _STATE, _BELL, _POOL, _PLACE, _MEMORY = range(0, 48, 8)  # A seat. A run is `first << 32 | stop`.
_ABSENT, _AWAKE, _ASLEEP = range(3)
_SIZE = _SEATS + MAX_THREADS * _STRIDE


class Team(NamedTuple):
    """A program's handle on the pool."""

    threads: Word
    pool: Word
    share: Word
    serve: Word


class _Job(NamedTuple):
    task: Word
    argument: Word
    threads: Word


def team(tables: Tables, threads: int) -> int:
    """The address of a `Team` of at most `threads` threads."""
    threads = min(threads, get_num_threads())
    return tables.add(
        Team(threads, _pool(), compiled(_share), compiled(_serve)) if threads > 1 else Team(1, 0, 0, 0)
    )


def parallel(team: Word, task: Word, argument: Word, count: Value, workspace: Word) -> None:
    """Call `task(argument, i, workspace)` for each `i` below `count`. Each thread has its own workspace."""
    members, done = read(Team, team), Variable(0)
    with when((members.threads > 1) & (count > 1)):
        done.value = call(members.share, team, task, argument, count, workspace)
    for i in loop(done.value, count):
        call(task, argument, i, workspace)


@cache
def _pool() -> int:
    """Never freed, as workers read it until the process ends."""
    allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
    memory = allocate(("PyMem_RawCalloc", ctypes.pythonapi))(1, _SIZE + _STRIDE)
    pool = int(memory + -memory % _STRIDE)
    if hasattr(os, "register_at_fork"):  # In a child every worker is absent, and starts when it is needed.
        os.register_at_fork(after_in_child=lambda: ctypes.memset(pool, 0, _SIZE))
    return pool


def _share(team: Value, task: Value, argument: Value, count: Value, workspace: Value) -> Value:
    """Returns the number of tasks done: none if another caller has the pool."""
    members = read(Team, team)
    pool, threads = members.pool, minimum(members.threads, count)
    with when(~swap_if(pool + _OWNER, 0, 1)):
        leave(0)
    write(_Job(task, argument, threads), pool + _JOB)
    store(I64(0), pool, _DONE)
    for place in loop(0, threads):
        atomic(
            "xchg", _seat(pool, place) + _RUN, count * place // threads << 32 | count * (place + 1) // threads
        )
    for place in loop(1, threads):
        _wake(members, place)
    _work(pool, I64(0), workspace)
    polls = Variable(0)
    with while_(lambda: atomic_load(pool + _DONE) < count):
        _idle(polls)
    atomic("xchg", pool + _OWNER, 0)
    return count


def _seat(pool: Value, place: Value) -> Value:
    return pool + _SEATS + place * _STRIDE


def _has_tasks(run: Value) -> Value:
    return run >> 32 < run & 0xFFFFFFFF


def _work(pool: Value, place: Value, workspace: Value) -> None:
    """A job cannot end while a claimed task is unreported, so the task is read only after a claim."""
    done, turn, threads = (
        Variable(0),
        Variable(0),
        atomic_load(pool + _JOB + 8 * _Job._fields.index("threads")),
    )
    with while_(lambda: (turn.value < threads) & (place < threads)):
        own, address = turn.value == 0, _seat(pool, (place + turn.value) % threads) + _RUN
        run = atomic_load(address)
        for any_left in branches(_has_tasks(run)):
            if not any_left:
                turn.value = turn.value + 1
                continue
            with when(swap_if(address, run, run + select(own, 1 << 32, -1))):
                job = read(_Job, pool + _JOB)
                call(job.task, job.argument, select(own, run >> 32, (run & 0xFFFFFFFF) - 1), workspace)
                done.value = done.value + 1
    with when(done.value > 0):
        atomic("add", pool + _DONE, done.value)


def _idle(polls: Variable) -> None:
    polls.value = polls.value + 1
    target().pause()
    with when(polls.value % _SPINS == 0):
        intrinsic("SwitchToThread" if sys.platform == "win32" else "sched_yield", I32)


def _wake(members: Team, place: Value) -> None:
    seat = _seat(members.pool, place)
    state = atomic_load(seat + _STATE)
    with when(state == _ASLEEP):
        _ring(seat)
    with when(state == _ABSENT):
        bell = intrinsic("PyThread_allocate_lock", I64)
        memory = intrinsic("PyMem_RawMalloc", I64, I64(WORKSPACE + CACHE_LINE))
        write([_AWAKE, bell, members.pool, place, memory + CACHE_LINE - 1 & -CACHE_LINE], seat + _STATE)
        with when((bell != 0) & (memory != 0)):  # If the system refuses any of this, the others do the work.
            intrinsic("PyThread_acquire_lock", I32, bell, I32(0))
            intrinsic("PyThread_start_new_thread", I64, members.serve, seat)


def _ring(seat: Value) -> None:
    with when(swap_if(seat + _STATE, _ASLEEP, _AWAKE)):
        intrinsic("PyThread_release_lock", None, load(I64, seat, _BELL))


def _serve(seat: Value) -> None:
    """A worker's life. It sleeps by waiting for its bell, a lock that stays held."""
    polls = Variable(0)
    with subnormals_kept(), while_(lambda: seat != 0):
        with when(_has_tasks(atomic_load(seat + _RUN))):
            _work(load(I64, seat, _POOL), load(I64, seat, _PLACE), load(I64, seat, _MEMORY))
            polls.value = 0
        _idle(polls)
        with when(polls.value > _SPINS * _YIELDS):
            # A caller deals and then looks for sleepers, and this does the reverse, so one sees the other.
            atomic("xchg", seat + _STATE, _ASLEEP)
            with when(_has_tasks(atomic_load(seat + _RUN))):
                _ring(seat)
            intrinsic("PyThread_acquire_lock", I32, load(I64, seat, _BELL), I32(1))
            polls.value = 0
