"""llama.cpp's matmul, called through the libraries that llama-cpp-python compiled for this CPU."""

import ctypes as c
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import llama_cpp
import numpy as np
from gguf import GGMLQuantizationType

from benchmarks.checks import Expected
from benchmarks.products import Weight, in_turn
from benchmarks.timing import Contestant

_P, _I64, _SIZE = c.c_void_p, c.c_int64, c.c_size_t
_FLOAT32 = 0
_FEATURES = ("avx2", "avx_vnni", "avx512", "avx512_vnni", "amx_int8", "neon", "dotprod", "matmul_int8")

# A symbol is also sought in a library's dependencies. Opening ggml by name could load a second copy of it.
_LIBRARY = llama_cpp.llama_cpp._lib


class _ContextParameters(c.Structure):
    _fields_ = (("size", _SIZE), ("buffer", _P), ("no_alloc", c.c_bool))


def _function(name: str, returns: Any = _P) -> Any:
    function = _LIBRARY[f"ggml_{name}"]
    function.restype = returns
    return function


def _call(name: str, *args: Any, returns: Any = _P) -> Any:
    result = _function(name, returns)(*args)
    return _P(result) if returns is _P else result


_SILENCE = c.CFUNCTYPE(None, c.c_int, _P, _P)(lambda level, text, data: None)
_call("log_set", _SILENCE, None)


def features() -> str:
    """The instruction sets that this build uses."""
    return ", ".join(name for name in _FEATURES if _call(f"cpu_has_{name}", returns=c.c_int)) or "plain C"


@cache
def thread_pool(threads: int) -> c.c_void_p:
    """Without one that lasts, ggml sets up a pool for every graph."""
    parameters = c.create_string_buffer(4096)  # Room for the struct, whose layout only ggml needs to know.
    _call("threadpool_params_init", parameters, threads)
    return _P(_call("threadpool_new", parameters).value)


class MatMul:
    """Products with the copies of a weight. Closing `stack` frees them and the contestants.

    The copies go into a repacking buffer where one takes them, as in llama.cpp itself: the plain buffer is
    slower and would flatter us.
    """

    def __init__(self, weight: Weight, threads: int, stack: ExitStack) -> None:
        self._stack, (self._k, self._n) = stack, weight.dense.shape
        self._backend = self._own("backend_free", _call("backend_cpu_init"))
        _call("backend_cpu_set_n_threads", self._backend, threads)
        _call("backend_cpu_set_threadpool", self._backend, thread_pool(threads))
        kind = GGMLQuantizationType[weight.format.upper()].value
        buffer_type = next(option for option in _buffer_types() if self._supports(option, kind))
        self._name = f"llama.cpp ({_call('backend_buft_name', buffer_type, returns=c.c_char_p).decode()})"
        self._weights = self._allocate(buffer_type, kind, self._n, len(weight.copies))
        for tensor in self._weights:
            _transfer("set", tensor, weight.blocks)

    def contestant(self, x: np.ndarray, expected: Expected) -> Contestant:
        """One graph holds all the products. They share one output, so that it stays in cache as ours does."""
        weights, plain = in_turn(self._weights, len(x)), _call("backend_cpu_buffer_type")
        (rows,) = self._allocate(plain, _FLOAT32, len(x), 1)
        _transfer("set", rows, x)
        out = np.empty((len(x), self._n), np.float32)
        buffer = self._own(
            "backend_buffer_free", _call("backend_buft_alloc_buffer", plain, _SIZE(out.nbytes))
        )
        context = self._context(len(weights))
        graph = _call("new_graph_custom", context, _SIZE(len(weights) + 1), False)
        for weight in weights:
            product = _call("mul_mat", context, weight, rows)
            _call("backend_tensor_alloc", buffer, product, _call("backend_buffer_get_base", buffer))
            _call("build_forward_expand", graph, product)
        run = partial(_function("backend_graph_compute", c.c_int), self._backend, graph)
        return Contestant(
            self._name, run, expected, calls=len(weights), read=lambda _: _transfer("get", product, out)
        )

    def _supports(self, buffer_type: c.c_void_p, kind: int) -> bool:
        (weight,) = self._allocate(buffer_type, kind, self._n, 1)
        context = self._context(2)
        rows = _call("new_tensor_2d", context, _FLOAT32, _I64(self._k), _I64(1))
        product = _call("mul_mat", context, weight, rows)
        return bool(_call("backend_supports_op", self._backend, product, returns=c.c_bool))

    def _allocate(self, buffer_type: c.c_void_p, kind: int, rows: int, count: int) -> list[c.c_void_p]:
        context = self._context(count)
        tensors = [_call("new_tensor_2d", context, kind, _I64(self._k), _I64(rows)) for _ in range(count)]
        self._own("backend_buffer_free", _call("backend_alloc_ctx_tensors_from_buft", context, buffer_type))
        return tensors

    def _context(self, tensors: int) -> Any:
        size = (tensors + 8) * 2 * _call("tensor_overhead", returns=_SIZE)  # Half is for their graph.
        return self._own("free", _call("init", _ContextParameters(size, None, True)))

    def _own(self, free: str, handle: c.c_void_p) -> Any:
        if not handle:
            raise MemoryError("ggml could not allocate")
        self._stack.callback(_call, free, handle)
        return handle


def _transfer(direction: str, tensor: c.c_void_p, array: np.ndarray) -> np.ndarray:
    _call(f"backend_tensor_{direction}", tensor, _P(array.ctypes.data), _SIZE(0), _SIZE(array.nbytes))
    return array


def _buffer_types() -> Iterator[c.c_void_p]:
    """The repacking ones in llama.cpp's order of preference, then the plain one."""
    registry = _call("backend_cpu_reg")
    address = _call("backend_reg_get_proc_address", registry, b"ggml_backend_dev_get_extra_bufts")
    listed = c.CFUNCTYPE(c.POINTER(_P), _P)(address.value)(_call("backend_reg_dev_get", registry, _SIZE(0)))
    i = 0
    while listed[i]:
        yield _P(listed[i])
        i += 1
    yield _call("backend_cpu_buffer_type")
