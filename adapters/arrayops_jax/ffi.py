"""The programs that XLA's custom calls run.

A call carries its problem as text, and a digest of that, by which a handler finds the program. Programs are
built as a function is lowered. A handler asks Python only once, for code that was lowered elsewhere or that
runs on another GPU.
"""

import ctypes
import hashlib
import threading
from functools import cache
from typing import Any

import jax
from llvmlite import binding

from arrayops.extend import get_num_threads
from arrayops_jax import gpu, handlers
from arrayops_jax.description import Request, describe, understand
from arrayops_jax.handlers import BUCKETS, Entry, State
from arrayops_kernels.cpu import KERNELS
from arrayops_kernels.cpu.compiler import compiled
from arrayops_kernels.cpu.launch import handle
from arrayops_kernels.cpu.program import FOREVER
from arrayops_kernels.cuda.driver import driver

_TARGET = "arrayops"

_buckets = (ctypes.c_int64 * BUCKETS).from_address(FOREVER.add([0] * BUCKETS))
_programs: dict[tuple[int, int, int], tuple[Any, int]] = {}  # XLA may be running any, so all are kept.
_listed: set[tuple[int, int]] = set()
_lock = threading.Lock()


def prepare(request: Request, context: int = 0) -> tuple[str, int, str]:
    """The target's name, and the two attributes of a call: on the CPU, or else in a CUDA `context`."""
    _register(bool(context))
    description = describe(request)
    return _TARGET, _list(description, context), description


def forget() -> None:
    """Compiled functions then find programs for the present number of threads."""
    with _lock:
        _listed.clear()
        _buckets[:] = [0] * BUCKETS


def _list(description: str, context: int) -> int:
    key = int.from_bytes(hashlib.sha256(description.encode()).digest()[:8]) >> 1
    with _lock:
        if (key, context) not in _listed:
            request, variant = understand(description), (key, context, 0 if context else get_num_threads())
            if variant not in _programs:
                _programs[variant] = gpu.link(request, context) if context else _on_cpu(request)
            offsets = [
                n if view else -1 for n, view in zip(request.offsets, request.problem.inputs, strict=True)
            ]
            program, table = _programs[variant][1], FOREVER.add(offsets)
            _buckets[key % BUCKETS] = FOREVER.add(
                Entry(_buckets[key % BUCKETS], key, context, program, len(offsets), table)
            )
            _listed.add((key, context))
    return key


def _on_cpu(request: Request) -> tuple[Any, int]:
    kernel = request.solver(KERNELS)
    if kernel is None:
        raise ValueError("no kernel here solves a problem that was compiled elsewhere")
    program = kernel.build(request.problem)
    return program, handle(program)


@ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int64)  # type: ignore[untyped-decorator]
def _build(text: int, size: int, context: int) -> int:
    try:
        _list(ctypes.string_at(text, size).decode(), context)
    except Exception as error:  # Nothing may unwind into XLA.
        return FOREVER.add_text(f"arrayops: {error!r}")
    return 0


@cache
def _state() -> Any:
    no_memory, refused = map(
        FOREVER.add_text, ("arrayops: no memory for scratch", "arrayops: a CUDA call failed")
    )
    build = ctypes.cast(_build, ctypes.c_void_p).value
    address = FOREVER.add(State(ctypes.addressof(_buckets), build, no_memory, refused, 0))
    binding.add_symbol(handlers.STATE, address)
    return (ctypes.c_int64 * len(State._fields)).from_address(address)


@cache
def _register(on_gpu: bool) -> None:
    version, state = handlers.version(), _state()
    if on_gpu:
        state[State._fields.index("context_of")] = driver().address("cuStreamGetCtx")
    address = ctypes.c_void_p(compiled(handlers.on_gpu if on_gpu else handlers.on_cpu, version))
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(address), platform="CUDA" if on_gpu else "cpu")
