"""Programs whose items are independent, and are shared among the threads."""

from collections.abc import Iterator
from typing import Generic, NamedTuple

from arrayops.extend import get_num_threads
from arrayops_kernels.cpu.compiler import compiled
from arrayops_kernels.cpu.pool import parallel, team
from arrayops_kernels.cpu.program import Program, Tables
from arrayops_kernels.cpu.staging import (
    StructT,
    Value,
    Word,
    atomic,
    ceil_div,
    loop,
    minimum,
    read,
    store,
    write,
)

_SHARE = 1 << 18  # Vector operations' worth of lanes that take a microsecond or two, and so pay for a thread.
_TASKS_PER_THREAD = 16  # Enough to even out threads of unequal speed.


class _Launch(NamedTuple):
    team: Word
    task: Word
    plan: Word
    items: Word
    task_items: Word
    stages: Word


class _Job(NamedTuple):
    status: Word
    stage: Word
    launch: Word
    buffers: Word
    scratch: Word


class Grid(Generic[StructT]):
    """What a task sees of its job."""

    def __init__(self, job: Value, plan: type[StructT]) -> None:
        self._address, words = job, read(_Job, job)
        self.launch, self.buffers = read(_Launch, words.launch), words.buffers
        self.stage, self.scratch = words.stage, words.scratch
        self.plan = read(plan, self.launch.plan)

    def fail(self) -> None:
        """Report an index that is out of range."""
        atomic("or", self._address, 1)


def items(grid: Grid[StructT], task: Value) -> Iterator[Value]:
    """A loop over one task's items."""
    first = task * grid.launch.task_items
    return loop(first, minimum(first + grid.launch.task_items, grid.launch.items))


def threads_for(work: int) -> tuple[int, bool]:
    """The threads to use, and whether the work is brief. It counts each lane of each vector operation."""
    return max(1, min(get_num_threads(), work // _SHARE)), work < _SHARE


def grid_program(
    tables: Tables,
    task: int,
    plan: tuple[int, ...],
    count: int,
    threads: int,
    brief: bool,
    scratch: int = 0,
    stages: int = 1,
) -> Program:
    """Calls `task(job, i, workspace)` to cover `count` items, once for each stage.

    The caller's workspace is the start of the scratch.
    """
    tasks = 1 if threads == 1 else threads * _TASKS_PER_THREAD
    launch = _Launch(
        team(tables, min(threads, count)), task, tables.add(plan), count, ceil_div(count, tasks), stages
    )
    return Program(compiled(_entry), tables.add(launch), scratch, brief, tables)


def _entry(launch_address: Value, buffers: Value, scratch: Value) -> Word:
    launch, job = read(_Launch, launch_address), write(_Job(0, 0, launch_address, buffers, scratch))
    for stage in loop(0, launch.stages):
        store(stage, job, 8 * _Job._fields.index("stage"))
        parallel(launch.team, launch.task, job, ceil_div(launch.items, launch.task_items), scratch)
    return read(_Job, job).status
