"""A whole adapter. It gives array-api-strict two kernels, which are written in NumPy."""

from collections.abc import Callable, Sequence
from typing import Any

import array_api_strict as xp
import numpy as np
from numpy.lib.stride_tricks import as_strided

from arrayops.extend import FORMULAS, Adapter, Array, Call, Fused, Kernel, Matmul, Problem, View

Program = Callable[..., np.ndarray]  # What a program is, is up to the adapter.

BLOCK = 32


def viewed(x: np.ndarray, view: View) -> np.ndarray:
    """A view's strides are over the array in C order, unless the adapter defines `strides`."""
    return as_strided(np.ascontiguousarray(x), view.shape, view.strides)


def refuse_matmul(problem: Matmul) -> str | None:
    if problem.layout or {problem.x.dtype, problem.weight[0].dtype, problem.out.dtype} != {"float32"}:
        return "it multiplies dense float32"
    if problem.scale or problem.bias or problem.activation or problem.index:
        return "it takes no scale, bias, activation or index"
    return None


def build_matmul(problem: Matmul) -> Program:
    def program(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
        x, weight = viewed(x, problem.x), viewed(weight, problem.weight[0])[0]
        total = np.zeros(problem.out.shape, np.float64)
        for k in range(0, x.shape[-1], BLOCK):
            total += x[..., k : k + BLOCK] @ weight[..., k : k + BLOCK].mT
        result = np.empty(problem.outputs[0].shape, np.float32)
        viewed(result, problem.out)[...] = total
        return result

    return program


def refuse_max(problem: Fused) -> str | None:
    return None if problem.formula is FORMULAS["maximum"] else "it finds only a maximum"


def build_max(problem: Fused) -> Program:
    return lambda x: np.maximum.reduce(x, problem.axes).reshape(problem.outputs[0].shape)


KERNELS: list[Kernel[Any, Program]] = [
    Kernel("strict-matmul", Matmul, refuse_matmul, build_matmul),
    Kernel("strict-max", Fused, refuse_max, build_max),
]


class StrictAdapter(Adapter[Program]):
    def kernels(self, like: Array) -> Sequence[Kernel[Any, Program]]:
        return KERNELS

    def bind(self, problem: Problem, program: Program, like: Array) -> Call:
        device = like.device  # The call is cached, so it must not hold on to `like`.

        @np.errstate(all="ignore")
        def call(*inputs: Array) -> Array:
            arrays = [self.to_host(x) for x in inputs if x is not None]
            return xp.asarray(program(*arrays), device=device)

        return call


ADAPTER = StrictAdapter()
