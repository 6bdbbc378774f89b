"""What compiled code needs to know of CPython's stable ABI and of NumPy 2's."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from arrayops_kernels.cpu.compiler import compiled
from arrayops_kernels.cpu.program import FOREVER
from arrayops_kernels.cpu.staging import I64, StructT, Value, Word, intrinsic, load, read

_HEAD = object.__basicsize__  # An object's fields follow its header, which ends with its type.
_METH_FASTCALL = 0x80
_API = {  # Places in NumPy's table of C functions.
    "PyArray_NewFromDescr": 94,
    "PyDataMem_SetHandler": 304,
    "PyDataMem_GetHandler": 305,
    "PyDataMem_DefaultHandler": 306,
}

_NAME = "arrayops"


class ArrayFields(NamedTuple):
    data: Word
    ndim: Word  # In the low half.
    shape: Word
    strides: Word
    base: Word
    dtype: Word


class DTypeFields(NamedTuple):
    scalar_type: Word
    identity: Word  # Its kind, character, byte order and number.
    flags: Word
    itemsize: Word


def fields(struct: type[StructT], obj: Word) -> StructT:
    return read(struct, obj + _HEAD)


def type_of(obj: Word) -> Value:
    return load(I64, obj, _HEAD - 8)


def python(name: str, *args: Word) -> Value:
    """Call a function of CPython's or C's whose arguments and result are pointers or sizes."""
    return intrinsic(name, I64, *map(I64, args))


def _api(name: str, result: Any, *args: Any) -> Callable[..., Any]:
    return ctypes.PYFUNCTYPE(result, *args)((name, ctypes.pythonapi))


_new_function = _api(
    "PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)


_table = _api("PyCapsule_GetPointer", ctypes.POINTER(ctypes.c_size_t), ctypes.py_object, ctypes.c_char_p)(
    np._core._multiarray_umath._ARRAY_API,  # type: ignore[attr-defined]
    None,
)
ARRAY_CONSTRUCTOR: int = _table[_API["PyArray_NewFromDescr"]]
DEFAULT_HANDLER: object = ctypes.py_object.from_address(_table[_API["PyDataMem_DefaultHandler"]]).value
get_handler = ctypes.PYFUNCTYPE(ctypes.py_object)(_table[_API["PyDataMem_GetHandler"]])
set_handler = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(_table[_API["PyDataMem_SetHandler"]])


def memory_handler(context: int, malloc: int, calloc: int, realloc: int, free: int) -> object:
    """A capsule with a `PyDataMem_Handler`, which starts with 127 bytes of name and the version, 1."""
    head = np.frombuffer(_NAME.encode().ljust(127, b"\0") + b"\1", np.int64).tolist()
    capsule = _api("PyCapsule_New", ctypes.py_object, *[ctypes.c_void_p] * 3)
    return capsule(
        FOREVER.add([*head, context, malloc, calloc, realloc, free]), FOREVER.add_text("mem_handler"), None
    )


@cache
def _definition(function: Callable[..., Value]) -> int:
    return FOREVER.add([FOREVER.add_text(_NAME), compiled(function), _METH_FASTCALL, 0])


def builtin(function: Callable[..., Value], words: int, *keep: object) -> Callable[..., Any]:
    """`function(self, arguments, count)` as a built-in function that keeps some objects alive."""
    made: Callable[..., Any] = _new_function(_definition(function), (words, keep), None)
    return made


def own_words(struct: type[StructT], self: Value) -> StructT:
    """The words whose address `builtin` was given."""
    return read(struct, python("PyLong_AsVoidPtr", python("PyTuple_GetItem", self, 0)))
