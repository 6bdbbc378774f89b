"""The handlers through which XLA calls the kernels. They read the structs of `xla/ffi/api/c_api.h`."""

import re
from pathlib import Path
from typing import NamedTuple

import jax

from arrayops_kernels.cpu import launch
from arrayops_kernels.cpu.program import word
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

STATE, BUCKETS = "arrayops_ffi_state", 1 << 12

_VERSIONS = [(0, minor) for minor in range(3, 7)]  # Those whose headers agree with the structs below.
_METADATA_QUERY, _RESOURCE_EXHAUSTED, _INTERNAL = 1, 8, 13
_CREATE_ERROR, _GET_STREAM = 6, 10  # Words of the API.
_BUFFER_DATA, _QUERIED, _SCALAR_VALUE, _STREAM = 3, 3, 1, 3  # Of a buffer, a query, a scalar, a request.
_METADATA_VERSION, _METADATA_TRAITS = 24, 32  # Bytes.
_CAPTURABLE = 1  # A trait: XLA may record the call in a CUDA graph.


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


class Entry(NamedTuple):
    """In a bucket's list. `place` is a CUDA context, or 0. `offsets` has -1 for each input that is None."""

    following: Word
    key: Word
    place: Word
    program: Word
    inputs: Word
    offsets: Word


class State(NamedTuple):
    """What the handlers find under the symbol `STATE`.

    Attributes:
        build: From a problem's text, its length and a place to 0, or to the address of a message.
        context_of: `cuStreamGetCtx`, once there is a GPU.
    """

    buckets: Word
    build: Word
    no_memory: Word
    refused: Word
    context_of: Word


def version() -> tuple[int, ...]:
    """That of the installed XLA's FFI, if it is known."""
    header = Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h").read_text(encoding="utf-8")
    version = tuple(map(int, re.findall(r"#define XLA_FFI_API_(?:MAJOR|MINOR) (\d+)", header)))
    if version not in _VERSIONS:
        found, low, high = (".".join(map(str, v)) for v in (version, _VERSIONS[0], _VERSIONS[-1]))
        raise RuntimeError(
            f"JAX {jax.__version__} has version {found} of XLA's FFI, and arrayops knows {low} to {high}: "
            "install a newer arrayops, or JAX 0.10 to 0.12"
        )
    return version


def on_cpu(version: tuple[int, int], address: Value) -> None:
    """Rows that an index put out of range are NaN, which is no error here."""
    frame, state = _begin(version, address, 0)
    program, buffers = _call(frame, state, I64(0))
    with subnormals_kept():
        status = launch.run(program, buffers)
    with when(status == launch.NO_MEMORY):
        _fail(frame, state.no_memory, _RESOURCE_EXHAUSTED)


def on_gpu(version: tuple[int, int], address: Value) -> None:
    from arrayops_kernels.cuda.linking import run  # It brings in Triton.

    frame, state = _begin(version, address, _CAPTURABLE)
    request, context = write([32, 0, frame.context, 0]), write([0])
    with when((error := call(word(frame.api, _GET_STREAM), request)) != 0):
        leave(error)
    stream = word(request, _STREAM)
    with when(call(state.context_of, stream, context, result=I32) != 0):
        _fail(frame, state.refused, _INTERNAL)
    with when(run(*_call(frame, state, word(context, 0)), stream) != 0):
        _fail(frame, state.refused, _INTERNAL)


def _begin(version: tuple[int, int], address: Value, traits: int) -> tuple[_Frame, State]:
    """It answers XLA's query, which is no call."""
    frame = read(_Frame, address)
    with when(frame.extension != 0), when(load(I32, frame.extension, 8) == _METADATA_QUERY):
        metadata = word(frame.extension, _QUERIED)
        store((I32 * 2)(version), metadata, _METADATA_VERSION)
        store(I32(traits), metadata, _METADATA_TRAITS)
        leave(0)
    return frame, read(State, symbol(STATE))


def _fail(frame: _Frame, message: Word, code: int) -> None:
    leave(call(word(frame.api, _CREATE_ERROR), write([28, 0, message, code])))


def _call(frame: _Frame, state: State, place: Value) -> tuple[Value, Value]:
    """The program, and the addresses of its buffers."""
    key, found = load(I64, word(word(frame.attributes, 0), _SCALAR_VALUE)), Variable(0)
    with while_(lambda: _find(state, key, place, found) == 0):
        text = word(frame.attributes, 1)
        message = call(state.build, word(text, 0), word(text, 1), place)
        with when(message != 0):
            _fail(frame, message, _INTERNAL)
    entry, buffers, taken = read(Entry, found.value), stack(8 * launch.MOST_BUFFERS), Variable(0)
    for i in loop(0, entry.inputs):
        store(I64(0), buffers, 8 * i)
        with when((offset := word(entry.offsets, i)) >= 0):
            store(word(word(frame.arguments, taken.value), _BUFFER_DATA) + offset, buffers, 8 * i)
            taken.value = taken.value + 1
    for i in loop(0, frame.result_count):
        store(word(word(frame.results, i), _BUFFER_DATA), buffers, 8 * (entry.inputs + i))
    return entry.program, buffers


def _find(state: State, key: Value, place: Value, found: Variable) -> Value:
    found.value = 0
    address = Variable(atomic_load(state.buckets + 8 * (key % BUCKETS)))
    with while_(lambda: (address.value != 0) & (found.value == 0)):
        entry = read(Entry, address.value)
        with when((entry.key == key) & (entry.place == place)):
            found.value = address.value
        address.value = entry.following
    return found.value
