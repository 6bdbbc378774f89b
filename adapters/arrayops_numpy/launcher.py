"""A built-in function that runs a program on NumPy arrays, in a tenth of the time that ctypes would take."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from arrayops.extend import View
from arrayops_kernels.cpu import Program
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
    branches,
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
from arrayops_numpy.abi import ARRAY_CONSTRUCTOR, FOREVER, ArrayFields, builtin, fields, own_words, python

_MOST_BUFFERS = 16
_SMALL_SCRATCH = 1 << 13  # Bytes that any thread's stack can spare.
_KEPT_SCRATCH = 1 << 24  # Bytes that may stay allocated between calls.
_ABSENT, _ARRAY, _REAL, _INTEGER = range(4)

_SPARE = FOREVER.add([0])


class Output(NamedTuple):
    """A result, which `allocate` makes if NumPy's own way will not do."""

    view: View
    dtype: np.dtype[Any]
    allocate: Callable[[], np.ndarray] | None


class _Output(NamedTuple):
    allocate: Word
    dtype: Word
    ndim: Word
    shape: Word
    strides: Word


class _Launch(NamedTuple):
    entry: Word
    plan: Word
    scratch: Word
    brief: Word
    inputs: Word
    kinds: Word
    outputs: Word
    output_table: Word
    constructor: Word
    ndarray: Word
    index_error: Word
    spare: Word


def launcher(
    program: Program, inputs: Sequence[View | None], outputs: Sequence[Output]
) -> Callable[..., Any]:
    """A function of the inputs, of which trailing Nones may be left out, that returns the new outputs."""
    assert len(inputs) + len(outputs) <= _MOST_BUFFERS
    tables = Tables()
    described = [
        _Output(
            id(allocate) if allocate else 0,
            id(dtype),
            len(view.shape),
            *map(tables.add, (view.shape, view.strides)),
        )
        for view, dtype, allocate in outputs
    ]
    launch = _Launch(
        program.entry,
        program.plan,
        program.scratch,
        program.brief,
        len(inputs),
        tables.add([_kind(view) for view in inputs]),
        len(outputs),
        tables.add([number for output in described for number in output]),
        ARRAY_CONSTRUCTOR,
        id(np.ndarray),
        id(IndexError),
        _SPARE,
    )
    return builtin(_launch, tables.add(launch), tables, program, outputs)


def _kind(view: View | None) -> int:
    if view is None:
        return _ABSENT
    return _ARRAY if not view.number else _REAL if view.dtype == "float64" else _INTEGER


def _launch(self: Value, arguments: Value) -> Value:
    launch = own_words(_Launch, self)
    buffers = stack(8 * _MOST_BUFFERS)
    _read_inputs(launch, arguments, buffers)
    result = _allocate_outputs(launch, buffers + 8 * launch.inputs)
    heap = Variable(0)
    with when(launch.scratch > _SMALL_SCRATCH):
        heap.value = _take_scratch(launch)
        with when(heap.value == 0):
            python("Py_DecRef", result)
            leave(python("PyErr_NoMemory"))
    scratch = select(heap.value == 0, stack(_SMALL_SCRATCH), heap.value + 8 + CACHE_LINE - 1 & -CACHE_LINE)
    thread = Variable(0)
    with when(launch.brief == 0):
        thread.value = python("PyEval_SaveThread")
    status = call(launch.entry, launch.plan, buffers, scratch)
    with when(launch.brief == 0):
        python("PyEval_RestoreThread", thread.value)
    with when(heap.value != 0):
        _keep_scratch(launch, heap.value)
    with when(status != 0):
        python("Py_DecRef", result)
        python("PyErr_SetNone", launch.index_error)
        leave(0)
    return result


def _take_scratch(launch: _Launch) -> Value:
    """A block that starts with its size. Fresh pages can cost more than the product, so one block is kept."""
    block = Variable(atomic("xchg", launch.spare, 0))
    with when(block.value != 0), when(load(I64, block.value) < launch.scratch):
        python("PyMem_RawFree", block.value)
        block.value = 0
    with when(block.value == 0):
        block.value = python("PyMem_RawMalloc", launch.scratch + 2 * CACHE_LINE)
        with when(block.value != 0):
            store(launch.scratch, block.value)
    return block.value


def _keep_scratch(launch: _Launch, block: Value) -> None:
    spare = Variable(block)
    with when(load(I64, block) <= _KEPT_SCRATCH):
        spare.value = atomic("xchg", launch.spare, block)
    python("PyMem_RawFree", spare.value)


def _read_inputs(launch: _Launch, arguments: Value, buffers: Value) -> None:
    """A number is copied to the stack. An integer that does not fit is clipped, and so stays out of range."""
    numbers = stack(8 * _MOST_BUFFERS)
    for i in loop(0, launch.inputs):
        kind = word(launch.kinds, i)
        store(numbers + 8 * i, buffers, 8 * i)
        with when(kind == _ARRAY):
            store(fields(ArrayFields, word(arguments, i)).data, buffers, 8 * i)
        with when(kind == _REAL):
            store(intrinsic("PyFloat_AsDouble", F64, word(arguments, i)), numbers, 8 * i)
        with when(kind == _INTEGER):
            store(python("PyNumber_AsSsize_t", word(arguments, i), 0), numbers, 8 * i)
        with when(kind >= _REAL), when(python("PyErr_Occurred") != 0):
            leave(0)


def _allocate_outputs(launch: _Launch, buffers: Value) -> Value:
    """The one output, or a tuple of several."""
    result = Variable(0)
    with when(launch.outputs > 1):
        result.value = python("PyTuple_New", launch.outputs)
        with when(result.value == 0):
            leave(0)
    for i in loop(0, launch.outputs):
        array = _allocate(launch, read(_Output, launch.output_table + i * (8 * len(_Output._fields))))
        with when(array == 0):
            python("Py_DecRef", result.value)
            leave(0)
        store(fields(ArrayFields, array).data, buffers, 8 * i)
        with when(launch.outputs > 1):
            intrinsic("PyTuple_SetItem", I32, result.value, i, array)
        result.value = select(launch.outputs > 1, result.value, array)
    return result.value


def _allocate(launch: _Launch, output: _Output) -> Value:
    array = Variable(0)
    for custom in branches(output.allocate != 0):
        if custom:
            array.value = python("PyObject_CallNoArgs", output.allocate)
            continue
        python("Py_IncRef", output.dtype)  # The array takes this reference.
        geometry = output.ndim, output.shape, output.strides
        array.value = call(launch.constructor, launch.ndarray, output.dtype, *geometry, 0, 0, 0)
    return array.value
