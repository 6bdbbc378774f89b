"""Programs of one step: independent items, shared among the threads."""

from collections.abc import Iterator
from typing import Generic, NamedTuple

from arrayops.extend import get_num_threads
from arrayops_kernels.cpu.compiler import compiled
from arrayops_kernels.cpu.pool import parallel, team
from arrayops_kernels.cpu.program import Program, Tables
from arrayops_kernels.cpu.staging import StructT, Value, Word, atomic, ceil_div, loop, minimum, read, write

_TASK_COST = 1 << 15  # Elements that take a few microseconds, which pays for handing them to a thread.
_TASKS_PER_THREAD = 16  # Enough to even out threads of unequal speed.


class _Launch(NamedTuple):
    team: Word
    task: Word
    plan: Word
    items: Word
    task_items: Word


class _Job(NamedTuple):
    status: Word
    launch: Word
    buffers: Word


class Grid(Generic[StructT]):
    """What a task sees of its job."""

    def __init__(self, job: Value, plan: type[StructT]) -> None:
        self._address, words = job, read(_Job, job)
        self.launch, self.buffers = read(_Launch, words.launch), words.buffers
        self.plan = read(plan, self.launch.plan)

    def fail(self) -> None:
        """Report an index that is out of range."""
        atomic("or", self._address, 1)


def items(grid: Grid[StructT], task: Value) -> Iterator[Value]:
    """A loop over one task's items."""
    first = task * grid.launch.task_items
    return loop(first, minimum(first + grid.launch.task_items, grid.launch.items))


def grid_program(
    tables: Tables, task: int, plan: tuple[int, ...], count: int, *, cost: int, workspace: int = 0
) -> Program:
    """Calls `task(job, i, workspace)` to cover `count` items, each of about `cost` elements."""
    threads = max(1, min(count, count * cost // _TASK_COST, get_num_threads()))
    tasks = (
        1 if threads == 1 else threads * max(1, min(_TASKS_PER_THREAD, count * cost // _TASK_COST // threads))
    )
    launch = _Launch(team(tables, threads), task, tables.add(plan), count, ceil_div(count, tasks))
    return Program(compiled(_entry), tables.add(launch), workspace, count * cost < _TASK_COST, tables)


def _entry(launch_address: Value, buffers: Value, scratch: Value) -> Word:
    launch, job = read(_Launch, launch_address), write(_Job(0, launch_address, buffers))
    parallel(launch.team, launch.task, job, ceil_div(launch.items, launch.task_items), scratch)
    return read(_Job, job).status
