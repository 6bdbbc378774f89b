"""The handler through which XLA calls the CPU kernels. It reads the structs of `xla/ffi/api/c_api.h`.

A call carries its problem as text, and a digest of that, by which the handler finds the program. Programs
are built as a function is lowered. The handler asks Python only once, for code lowered elsewhere.
"""

import ctypes
import hashlib
import re
import threading
from functools import cache
from pathlib import Path
from typing import NamedTuple

import jax
from llvmlite import binding

from arrayops.extend import Problem, first_kernel, get_num_threads
from arrayops_jax.description import describe, understand
from arrayops_kernels.cpu import KERNELS, Program
from arrayops_kernels.cpu.compiler import compiled
from arrayops_kernels.cpu.launch import MOST_BUFFERS, NO_MEMORY, handle, run
from arrayops_kernels.cpu.program import FOREVER, word
from arrayops_kernels.cpu.staging import (
    I32,
    I64,
    Value,
    Variable,
    Word,
    atomic_load,
    call,
    leave,
    load,
    loop,
    read,
    stack,
    store,
    symbol,
    when,
    while_,
    write,
)
from arrayops_kernels.cpu.subnormals import subnormals_kept

_TARGET = "arrayops"
_VERSIONS = [(0, minor) for minor in range(3, 7)]  # Those whose headers agree with the structs below.
_METADATA_QUERY, _RESOURCE_EXHAUSTED, _INTERNAL = 1, 8, 13
_BUFFER_DATA, _CREATE_ERROR, _QUERIED, _SCALAR_VALUE = (
    3,
    6,
    3,
    1,
)  # Words of a buffer, the API, a query, a scalar.
_METADATA_VERSION, _METADATA_TRAITS = 24, 32  # Bytes.
_BUCKETS = 1 << 12


class _Frame(NamedTuple):
    size: Word
    extension: Word
    api: Word
    context: Word
    stage: Word
    arguments_head: Word
    arguments_extension: Word
    argument_count: Word
    argument_types: Word
    arguments: Word
    results_head: Word
    results_extension: Word
    result_count: Word
    result_types: Word
    results: Word
    attributes_head: Word
    attributes_extension: Word
    attribute_count: Word
    attribute_types: Word
    attribute_names: Word
    attributes: Word  # In the order of their names: "key", "problem".


class _Entry(NamedTuple):
    """In a bucket's list. `offsets` is a table, with -1 for each input that is None."""

    following: Word
    key: Word
    program: Word
    inputs: Word
    offsets: Word


class _State(NamedTuple):
    """What the handler finds under the symbol `arrayops_ffi_state`."""

    buckets: Word
    build: Word
    no_memory: Word


_buckets = (ctypes.c_int64 * _BUCKETS).from_address(FOREVER.add([0] * _BUCKETS))
_programs: dict[tuple[int, int], tuple[Program, int]] = {}  # XLA may be running any, so all are kept.
_listed: set[int] = set()
_lock = threading.Lock()


def prepare(problem: Problem, offsets: tuple[int, ...]) -> tuple[str, int, str]:
    """The target's name, and the two attributes of a call."""
    _register()
    description = describe(problem, offsets)
    return _TARGET, _list(description), description


def forget() -> None:
    """Compiled functions then find programs for the present number of threads."""
    with _lock:
        _listed.clear()
        _buckets[:] = [0] * _BUCKETS


def _list(description: str) -> int:
    key = int.from_bytes(hashlib.sha256(description.encode()).digest()[:8]) >> 1
    with _lock:
        if key not in _listed:
            (problem, offsets), variant = understand(description), (key, get_num_threads())
            if variant not in _programs:
                kernel = first_kernel(KERNELS, problem)
                if kernel is None:
                    raise ValueError("no kernel here solves a problem that was compiled elsewhere")
                program = kernel.build(problem)
                _programs[variant] = program, handle(program)
            table = FOREVER.add([n if view else -1 for n, view in zip(offsets, problem.inputs, strict=True)])
            entry = _Entry(_buckets[key % _BUCKETS], key, _programs[variant][1], len(offsets), table)
            _buckets[key % _BUCKETS] = FOREVER.add(entry)
            _listed.add(key)
    return key


@ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_size_t)  # type: ignore[untyped-decorator]
def _build(text: int, size: int) -> int:
    """0, or the address of a message."""
    try:
        _list(ctypes.string_at(text, size).decode())
    except Exception as error:  # Nothing may unwind into XLA.
        return FOREVER.add_text(f"arrayops: {error!r}")
    return 0


def _version() -> tuple[int, ...]:
    header = Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h").read_text(encoding="utf-8")
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_(?:MAJOR|MINOR) (\d+)", header)))


@cache
def _register() -> None:
    if (version := _version()) not in _VERSIONS:
        found, low, high = (".".join(map(str, v)) for v in (version, _VERSIONS[0], _VERSIONS[-1]))
        raise RuntimeError(
            f"JAX {jax.__version__} has version {found} of XLA's FFI, and arrayops knows {low} to {high}: "
            "install a newer arrayops, or JAX 0.10 to 0.12"
        )
    build = ctypes.cast(_build, ctypes.c_void_p).value
    state = _State(ctypes.addressof(_buckets), build, FOREVER.add_text("arrayops: no memory for scratch"))
    binding.add_symbol("arrayops_ffi_state", FOREVER.add(state))
    address = ctypes.c_void_p(compiled(_handle, version))
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(address), platform="cpu")


def _handle(version: tuple[int, int], address: Value) -> None:
    """Rows that an index put out of range are NaN, which is no error here."""
    frame, state = read(_Frame, address), read(_State, symbol("arrayops_ffi_state"))
    with when(frame.extension != 0), when(load(I32, frame.extension, 8) == _METADATA_QUERY):
        metadata = word(frame.extension, _QUERIED)
        store((I32 * 2)(version), metadata, _METADATA_VERSION)
        store(I32(0), metadata, _METADATA_TRAITS)
        leave(0)

    def fail(message: Word, code: int) -> None:
        leave(call(word(frame.api, _CREATE_ERROR), write([28, 0, message, code])))

    key, found = load(I64, word(word(frame.attributes, 0), _SCALAR_VALUE)), Variable(0)
    with while_(lambda: _find(state, key, found) == 0):
        text = word(frame.attributes, 1)
        message = call(state.build, word(text, 0), word(text, 1))
        with when(message != 0):
            fail(message, _INTERNAL)
    entry, buffers, taken = read(_Entry, found.value), stack(8 * MOST_BUFFERS), Variable(0)
    for i in loop(0, entry.inputs):
        store(I64(0), buffers, 8 * i)
        with when((offset := word(entry.offsets, i)) >= 0):
            store(word(word(frame.arguments, taken.value), _BUFFER_DATA) + offset, buffers, 8 * i)
            taken.value = taken.value + 1
    for i in loop(0, frame.result_count):
        store(word(word(frame.results, i), _BUFFER_DATA), buffers, 8 * (entry.inputs + i))
    with subnormals_kept():
        status = run(entry.program, buffers)
    with when(status == NO_MEMORY):
        fail(state.no_memory, _RESOURCE_EXHAUSTED)


def _find(state: _State, key: Value, found: Variable) -> Value:
    found.value = 0
    entry = Variable(atomic_load(state.buckets + 8 * (key % _BUCKETS)))
    with while_(lambda: (entry.value != 0) & (found.value == 0)):
        with when(read(_Entry, entry.value).key == key):
            found.value = entry.value
        entry.value = read(_Entry, entry.value).following
    return found.value
