"""Products by cuBLASLt, by the names and numbers of `cublasLt.h`. Its handles hold no stream and no state."""

import ctypes
import weakref
from functools import cache
from typing import Any

from arrayops_kernels.cuda.driver import Library
from arrayops_kernels.cuda.program import GEMM_WORKSPACE, VECTOR, Gemm, Matrices

_DTYPES = {"float32": 0, "float16": 2, "bfloat16": 14}
_COMPUTE_32F = 68
_TRANSPOSE_A, _TRANSPOSE_B = 3, 4  # A product's attributes.
_BATCH_COUNT, _BATCH_STRIDE = 5, 6  # A layout's.
_MOST_WORKSPACE, _REDUCTIONS, _ALIGNMENTS = 1, 3, (5, 6, 7, 8)  # A preference's.
_REDUCE_IN_COMPUTE_TYPE = 2  # The other ways of splitting K round partial sums to the result's dtype.
_HEURISTIC_WORDS, _WORKSPACE_WORD = 12, 8  # A heuristic's result starts with its algorithm.


@cache
def library() -> Library:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return Library(ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path))


@cache
def _handle(context: int) -> int:
    return library().get("cublasLtCreate")


class Described:
    """What `cublasLtMatmul` needs for one product in the current `context`. It lasts as long as this object.

    cuBLAS's matrices are column-major, so a row-major result is computed as `b.T @ a.T`.
    """

    def __init__(self, gemm: Gemm, context: int) -> None:
        (self._batch, m, n, k), swapped = gemm.shape, not gemm.out.turned
        self.handle, self.factors = _handle(context), (gemm.b, gemm.a) if swapped else (gemm.a, gemm.b)
        self.product = self._made("MatmulDesc", _COMPUTE_32F, _DTYPES["float32"])
        for attribute, factor in zip((_TRANSPOSE_A, _TRANSPOSE_B), self.factors, strict=True):
            self._set("MatmulDesc", self.product, attribute, ctypes.c_int32(factor.turned == swapped))
        a, b, out = self._layout(gemm.a, m, k), self._layout(gemm.b, k, n), self._layout(gemm.out, m, n)
        self.layouts = (b, a, out) if swapped else (a, b, out)

        preference = self._made("MatmulPreference")
        self._set("MatmulPreference", preference, _MOST_WORKSPACE, ctypes.c_uint64(GEMM_WORKSPACE))
        self._set("MatmulPreference", preference, _REDUCTIONS, ctypes.c_uint32(_REDUCE_IN_COMPUTE_TYPE))
        for attribute in _ALIGNMENTS:
            self._set("MatmulPreference", preference, attribute, ctypes.c_uint32(VECTOR))
        self._found, count = (ctypes.c_uint64 * _HEURISTIC_WORDS)(), ctypes.c_int()
        problem = self.handle, self.product, *self.layouts, out, preference
        library()("cublasLtMatmulAlgoGetHeuristic", *problem, 1, self._found, ctypes.byref(count))
        if not count.value:
            raise RuntimeError(f"cuBLAS has no algorithm for {gemm}")
        self.algorithm, self.workspace = ctypes.addressof(self._found), int(self._found[_WORKSPACE_WORD])

    def _made(self, kind: str, *arguments: int) -> int:
        made = library().get(f"cublasLt{kind}Create", *arguments)
        weakref.finalize(self, library(), f"cublasLt{kind}Destroy", made).atexit = False
        return made

    def _set(self, kind: str, target: int, attribute: int, value: Any) -> None:
        library()(f"cublasLt{kind}SetAttribute", target, attribute, ctypes.byref(value), ctypes.sizeof(value))

    def _layout(self, matrices: Matrices, rows: int, columns: int) -> int:
        shape = (rows, columns) if matrices.turned else (columns, rows)
        layout = self._made("MatrixLayout", _DTYPES[matrices.pointer.dtype], *shape, matrices.pitch)
        self._set("MatrixLayout", layout, _BATCH_COUNT, ctypes.c_int32(self._batch))
        self._set("MatrixLayout", layout, _BATCH_STRIDE, ctypes.c_int64(matrices.between))
        return layout
