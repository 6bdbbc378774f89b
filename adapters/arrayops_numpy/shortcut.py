"""The core's `dispatch` as a built-in function, which reads the key straight from NumPy's arrays.

In Python the key costs more than a small op does. Operands of any other type go the ordinary way.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from arrayops.extend import Dispatcher
from arrayops_kernels.cpu.program import Tables, word
from arrayops_kernels.cpu.staging import (
    I32,
    I64,
    Value,
    Variable,
    Word,
    intrinsic,
    leave,
    loop,
    stack,
    store,
    when,
)
from arrayops_numpy.abi import ArrayFields, DTypeFields, builtin, fields, own_words, python, type_of

_MOST_WORDS = 128  # Of a key. Arrays with more axes than fit go the ordinary way.
_ATTRIBUTE = "_signature"
_PLAIN = (type(None), bool, int, float)


class _Objects(NamedTuple):
    dispatch: Word
    plans: Word
    plan: Word
    quantized: Word
    attribute: Word
    ndarray: Word
    plain: Word  # A table of the types that are their own signature.


def shortcut(dispatcher: Dispatcher) -> Callable[..., Any]:
    tables = Tables()
    plain = tables.add([id(kind) for kind in _PLAIN])
    words = [*(id(x) for x in (*dispatcher, _ATTRIBUTE, np.ndarray)), plain]
    return builtin(_dispatch, tables.add(words), tables, dispatcher)


def _dispatch(self: Value, arguments: Value, count: Value) -> Value:
    objects, words, used = own_words(_Objects, self), stack(8 * _MOST_WORDS), Variable(0)

    def append(x: Word) -> None:
        store(I64(x), words, 8 * used.value)
        used.value = used.value + 1

    def give_up_if(condition: Value) -> None:
        with when(condition):
            leave(python("PyObject_Vectorcall", objects.dispatch, arguments, count, 0))

    for i in loop(2, count):
        operand = word(arguments, i)
        kind, known = type_of(operand), Variable(0)
        give_up_if(used.value + 2 > _MOST_WORDS)
        append(kind)
        with when(kind == objects.ndarray):
            array = fields(ArrayFields, operand)
            dtype, ndim = fields(DTypeFields, array.dtype), array.ndim.astype(I32).astype(I64)
            give_up_if(used.value + 2 + 2 * ndim > _MOST_WORDS)
            append(dtype.identity)
            append(dtype.itemsize << 8 | ndim)
            for axis in loop(0, ndim):
                append(word(array.shape, axis))
                append(word(array.strides, axis))
            known.value = 1
        with when(kind == objects.quantized):
            token = _checked(python("PyObject_GetAttr", operand, objects.attribute))
            append(python("PyLong_AsSsize_t", token))
            python("Py_DecRef", token)
            known.value = 1
        for j in range(len(_PLAIN)):
            known.value = known.value | (kind == word(objects.plain, j)).astype(I64)
        give_up_if(known.value == 0)
    signature = _checked(python("PyBytes_FromStringAndSize", words, 8 * used.value))
    key = python("PyTuple_New", 3)
    with when(key == 0):
        python("Py_DecRef", signature)
        leave(0)
    planner, options = word(arguments, 0), word(arguments, 1)
    python("Py_IncRef", planner)
    python("Py_IncRef", options)
    for place, item in enumerate((planner, options, signature)):
        intrinsic("PyTuple_SetItem", I32, key, I64(place), item)
    call = Variable(python("PyDict_GetItemWithError", objects.plans, key))
    python("Py_IncRef", call.value)  # Another thread may drop the plan while it runs.
    with when(call.value == 0), when(python("PyErr_Occurred") == 0):
        store(key, words)
        for i in loop(0, count):
            store(word(arguments, i), words, 8 + 8 * i)
        call.value = python("PyObject_Vectorcall", objects.plan, words, count + 1, 0)
    python("Py_DecRef", key)
    result = python("PyObject_Vectorcall", _checked(call.value), arguments + 16, count - 2, 0)
    python("Py_DecRef", call.value)
    return result


def _checked(obj: Value) -> Value:
    with when(obj == 0):
        leave(0)
    return obj
