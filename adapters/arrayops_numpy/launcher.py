"""A built-in function that runs a program on NumPy arrays, in a tenth of the time that ctypes would take."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from arrayops.extend import View
from arrayops_kernels.cpu import Program
from arrayops_kernels.cpu.launch import MOST_BUFFERS, NO_MEMORY, handle, run
from arrayops_kernels.cpu.program import Tables, word
from arrayops_kernels.cpu.staging import (
    F64,
    I32,
    Value,
    Variable,
    Word,
    branches,
    call,
    intrinsic,
    leave,
    loop,
    read,
    select,
    stack,
    store,
    when,
)
from arrayops_numpy.abi import ARRAY_CONSTRUCTOR, ArrayFields, builtin, fields, own_words, python

_ABSENT, _ARRAY, _REAL, _INTEGER = range(4)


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
    program: Word
    brief: Word
    inputs: Word
    kinds: Word
    outputs: Word
    output_table: Word
    constructor: Word
    ndarray: Word
    index_error: Word


def launcher(
    program: Program, inputs: Sequence[View | None], outputs: Sequence[Output]
) -> Callable[..., Any]:
    """A function of the inputs, of which trailing Nones may be left out, that returns the new outputs."""
    assert len(inputs) + len(outputs) <= MOST_BUFFERS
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
        handle(program),
        program.brief,
        len(inputs),
        tables.add([_kind(view) for view in inputs]),
        len(outputs),
        tables.add([number for output in described for number in output]),
        ARRAY_CONSTRUCTOR,
        id(np.ndarray),
        id(IndexError),
    )
    return builtin(_launch, tables.add(launch), tables, program, outputs)


def _kind(view: View | None) -> int:
    if view is None:
        return _ABSENT
    return _ARRAY if not view.number else _REAL if view.dtype == "float64" else _INTEGER


def _launch(self: Value, arguments: Value) -> Value:
    launch = own_words(_Launch, self)
    buffers = stack(8 * MOST_BUFFERS)
    _read_inputs(launch, arguments, buffers)
    result = _allocate_outputs(launch, buffers + 8 * launch.inputs)
    thread = Variable(0)
    with when(launch.brief == 0):
        thread.value = python("PyEval_SaveThread")
    status = run(launch.program, buffers)
    with when(launch.brief == 0):
        python("PyEval_RestoreThread", thread.value)
    with when(status != 0):
        python("Py_DecRef", result)
        with when(status == NO_MEMORY):
            leave(python("PyErr_NoMemory"))
        python("PyErr_SetNone", launch.index_error)
        leave(0)
    return result


def _read_inputs(launch: _Launch, arguments: Value, buffers: Value) -> None:
    """A number is copied to the stack. An integer that does not fit is clipped, and so stays out of range."""
    numbers = stack(8 * MOST_BUFFERS)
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
