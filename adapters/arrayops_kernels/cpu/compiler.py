"""From a staged function to the address of its machine code, through Numba and its cache on disk."""

import hashlib
import inspect
import os
import threading
from collections.abc import Callable, Hashable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic

import arrayops.extend
from arrayops_kernels.cpu.isa import machine, target
from arrayops_kernels.cpu.staging import BUILDER, I64, Value

_ARGUMENTS = 6  # Every function is declared with this many words. A caller may leave out those it ignores.
_WORDS = (numba.int64,) * _ARGUMENTS

_compiled: dict[Hashable, Any] = {}
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # A child must not inherit the lock from a thread that it does not have.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def compiled(function: Callable[..., Any], *constants: Hashable) -> int:
    """The address of the C function `(*words) -> word` that `function(*constants, *words)` emits.

    The constants' `repr` names the code on disk, so it must be complete and the same in every process.
    """
    key = (function, constants)
    if key not in _compiled:
        with _lock:
            if key not in _compiled:
                _compiled[key] = _compile(function, constants)
    return int(_compiled[key].address)


def emit(module: ir.Module, function: Callable[..., Any], constants: tuple[Hashable, ...]) -> ir.Function:
    """Add the function to an LLVM module."""
    count = len(inspect.signature(function).parameters) - len(constants)
    emitted = ir.Function(module, ir.FunctionType(I64.llvm, [I64.llvm] * count), function.__name__)
    emitted.attributes.add("noinline")
    builder = ir.IRBuilder(emitted.append_basic_block())
    body = builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    token = BUILDER.set(builder)
    try:
        result = function(*constants, *(Value(argument, I64) for argument in emitted.args))
        builder.ret(I64(0 if result is None else result).ir)
    finally:
        BUILDER.reset(token)
    return emitted


def _wrapper(a, b, c, d, e, f):  # type: ignore[no-untyped-def]
    return staged(a, b, c, d, e, f)  # type: ignore[name-defined]  # noqa: F821


def _compile(function: Callable[..., Any], constants: tuple[Hashable, ...]) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        emitted = emit(builder.module, function, constants)
        emitted.linkage = "internal"
        return builder.call(emitted, arguments[: len(emitted.args)])

    staged = intrinsic(lambda _, a, b, c, d, e, f: (numba.int64(*_WORDS), generate))
    wrapper = FunctionType(_wrapper.__code__, {"__name__": __name__, "staged": staged})
    # Numba sees only this file change, and its processes race for file names within one function's cache.
    # A name that covers all that the code depends on settles both.
    package = Path(inspect.getfile(function)).parent
    identity = repr((function.__module__, constants, target().name, machine(), _sources(package)))
    wrapper.__qualname__ = f"{function.__name__}_{hashlib.sha256(identity.encode()).hexdigest()[:20]}"
    try:
        return numba.cfunc(numba.int64(*_WORDS), cache=True)(wrapper)
    except (RuntimeError, OSError):  # No cache folder is writable, or the disk is full.
        return numba.cfunc(numba.int64(*_WORDS))(wrapper)


@cache
def _sources(package: Path) -> str:
    """A digest of the code that a package's functions are generated from."""
    core, kernels = Path(arrayops.extend.__file__).parent, Path(__file__).parents[1]
    digest = hashlib.sha256()
    for path in sorted({path for folder in (core, kernels, package) for path in folder.rglob("*.py")}):
        digest.update(path.read_bytes())
    return digest.hexdigest()
