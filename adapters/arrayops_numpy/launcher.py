"""A built-in function that runs a program on NumPy arrays, in a tenth of the time that ctypes would take.

It is compiled like a kernel, and calls only CPython's stable ABI. Of NumPy's it needs one fact: an array's
data pointer follows the object's header.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from arrayops.extend import View
from arrayops_kernels.cpu import Program
from arrayops_kernels.cpu.compiler import compiled
from arrayops_kernels.cpu.program import Tables, word
from arrayops_kernels.cpu.staging import (
    CACHE_LINE,
    F64,
    I32,
    I64,
    Value,
    Variable,
    Word,
    atomic,
    call,
    intrinsic,
    leave,
    load,
    loop,
    read,
    select,
    stack,
    store,
    when,
)

_DATA = object.__basicsize__
_MOST_BUFFERS = 16
_SMALL_SCRATCH = 1 << 13  # Bytes that any thread's stack can spare.
_KEPT_SCRATCH = 1 << 24  # Bytes that may stay allocated between calls.
_METH_FASTCALL = 0x80
_ABSENT, _ARRAY, _REAL, _INTEGER = range(4)

_NAME = ctypes.create_string_buffer(b"launch")
_FOREVER = Tables()
_SPARE = _FOREVER.add([0])


class _Launch(NamedTuple):
    """The objects are borrowed, from the tuple that the built-in function holds as its `self`."""

    entry: Word
    plan: Word
    scratch: Word
    brief: Word
    inputs: Word
    kinds: Word
    outputs: Word
    allocators: Word
    index_error: Word
    spare: Word


def launcher(
    program: Program, inputs: Sequence[View | None], allocators: Sequence[Callable[[], np.ndarray]]
) -> Callable[..., Any]:
    """A function of the inputs, of which trailing Nones may be left out, that returns the new outputs."""
    assert len(inputs) + len(allocators) <= _MOST_BUFFERS
    tables, allocators = Tables(), tuple(allocators)
    launch = _Launch(
        program.entry,
        program.plan,
        program.scratch,
        program.brief,
        len(inputs),
        tables.add([_kind(view) for view in inputs]),
        len(allocators),
        tables.add([id(allocator) for allocator in allocators]),
        id(IndexError),
        _SPARE,
    )
    function: Callable[..., Any] = _new_function(
        _definition(), (tables.add(launch), tables, program, allocators), None
    )
    return function


def _kind(view: View | None) -> int:
    if view is None:
        return _ABSENT
    return _ARRAY if not view.number else _REAL if view.dtype == "float64" else _INTEGER


_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


@cache
def _definition() -> int:
    """The address of a `PyMethodDef`. Functions point to it even while the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((_NAME, _FOREVER)))
    return _FOREVER.add([ctypes.addressof(_NAME), compiled(_launch), _METH_FASTCALL, 0])


def _python(name: str, *args: Word) -> Value:
    return intrinsic(name, I64, *map(I64, args))


def _launch(held: Value, arguments: Value) -> Value:
    launch = read(_Launch, _python("PyLong_AsVoidPtr", _python("PyTuple_GetItem", held, 0)))
    buffers = stack(8 * _MOST_BUFFERS)
    _read_inputs(launch, arguments, buffers)
    result = _allocate_outputs(launch, buffers + 8 * launch.inputs)
    heap = Variable(0)
    with when(launch.scratch > _SMALL_SCRATCH):
        heap.value = _take_scratch(launch)
        with when(heap.value == 0):
            _python("Py_DecRef", result)
            leave(_python("PyErr_NoMemory"))
    scratch = select(heap.value == 0, stack(_SMALL_SCRATCH), heap.value + 8 + CACHE_LINE - 1 & -CACHE_LINE)
    thread = Variable(0)
    with when(launch.brief == 0):
        thread.value = _python("PyEval_SaveThread")
    status = call(launch.entry, launch.plan, buffers, scratch)
    with when(launch.brief == 0):
        _python("PyEval_RestoreThread", thread.value)
    with when(heap.value != 0):
        _keep_scratch(launch, heap.value)
    with when(status != 0):
        _python("Py_DecRef", result)
        _python("PyErr_SetNone", launch.index_error)
        leave(0)
    return result


def _take_scratch(launch: _Launch) -> Value:
    """A block that starts with its size. Fresh pages can cost more than the product, so one block is kept."""
    block = Variable(atomic("xchg", launch.spare, 0))
    with when(block.value != 0), when(load(I64, block.value) < launch.scratch):
        _python("PyMem_RawFree", block.value)
        block.value = 0
    with when(block.value == 0):
        block.value = _python("PyMem_RawMalloc", launch.scratch + 2 * CACHE_LINE)
        with when(block.value != 0):
            store(launch.scratch, block.value)
    return block.value


def _keep_scratch(launch: _Launch, block: Value) -> None:
    spare = Variable(block)
    with when(load(I64, block) <= _KEPT_SCRATCH):
        spare.value = atomic("xchg", launch.spare, block)
    _python("PyMem_RawFree", spare.value)


def _read_inputs(launch: _Launch, arguments: Value, buffers: Value) -> None:
    """A number is copied to the stack. An integer that does not fit is clipped, and so stays out of range."""
    numbers = stack(8 * _MOST_BUFFERS)
    for i in loop(0, launch.inputs):
        kind = word(launch.kinds, i)
        store(numbers + 8 * i, buffers, 8 * i)
        with when(kind == _ARRAY):
            store(load(I64, word(arguments, i), _DATA), buffers, 8 * i)
        with when(kind == _REAL):
            store(intrinsic("PyFloat_AsDouble", F64, word(arguments, i)), numbers, 8 * i)
        with when(kind == _INTEGER):
            store(_python("PyNumber_AsSsize_t", word(arguments, i), 0), numbers, 8 * i)
        with when(kind >= _REAL), when(_python("PyErr_Occurred") != 0):
            leave(0)


def _allocate_outputs(launch: _Launch, buffers: Value) -> Value:
    """The one output, or a tuple of several."""
    result = Variable(0)
    with when(launch.outputs > 1):
        result.value = _python("PyTuple_New", launch.outputs)
        with when(result.value == 0):
            leave(0)
    for i in loop(0, launch.outputs):
        array = _python("PyObject_CallNoArgs", word(launch.allocators, i))
        with when(array == 0):
            _python("Py_DecRef", result.value)
            leave(0)
        store(load(I64, array, _DATA), buffers, 8 * i)
        with when(launch.outputs > 1):
            intrinsic("PyTuple_SetItem", I32, result.value, i, array)
        result.value = select(launch.outputs > 1, result.value, array)
    return result.value
