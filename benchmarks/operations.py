"""The dense ops: their operands, their meaning in NumPy, and their error bounds."""

import math
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numba
import numpy as np

import arrayops as ao
from benchmarks.checks import Bound, Expected, norm, relative, ulps

Formulas = dict[str, Callable[..., Any]]

MAPS = ("sigmoid", "tanh", "erf", "silu", "gelu", "relu", "leaky_relu", "multiply", "lookup")
ALONG_AN_AXIS = ("sum", "mean", "max", "min", "logsumexp", "softmax", "log_softmax", "exp_sum")
NORMS = ("rms_norm", "layer_norm")
OPS = (*MAPS, *ALONG_AN_AXIS, *NORMS)

# The defaults of arrayops, which the peers are told.
SLOPE, RMS_EPS, LAYER_EPS = 0.01, 1e-6, 1e-5


class Case(NamedTuple):
    op: str
    axis: int
    operands: tuple[np.ndarray, ...]
    expected: Expected

    @property
    def ours(self) -> Callable[..., Any]:
        call: Callable[..., Any] = getattr(ao, self.op)
        return partial(call, axis=self.axis) if self.op in ALONG_AN_AXIS else call


def make_case(op: str, shape: tuple[int, ...], dtype: str, axis: int) -> Case:
    operands = _operands(op, _values(shape, dtype), axis)
    exact = [a.astype(np.float64) if a.dtype.kind == "f" else a for a in operands]
    formula = numpy_formulas(axis, _erf())[op]
    want = formula(*exact)
    values = tuple(map(np.asarray, want if isinstance(want, tuple) else [want]))
    scale = norm(formula(np.abs(exact[0]))) if op in ("sum", "mean") else 0.0
    return Case(op, axis, operands, Expected(values, dtype, _bound(op, dtype, scale)))


def numpy_formulas(axis: int, erf: Callable[[Any], Any]) -> Formulas:
    """In float64 these are the reference, and in float32 they are a peer."""

    def logsumexp(x: Any) -> Any:
        top = x.max(axis, keepdims=True)
        return np.log(np.exp(x - top).sum(axis)) + top.squeeze(axis)

    def softmax(x: Any) -> Any:
        weights = np.exp(x - x.max(axis, keepdims=True))
        weights /= weights.sum(axis, keepdims=True)
        return weights

    def log_softmax(x: Any) -> Any:
        x = x - x.max(axis, keepdims=True)
        x -= np.log(np.exp(x).sum(axis, keepdims=True))
        return x

    def normalize(x: Any, weight: Any, eps: float) -> Any:
        return x / np.sqrt(np.vecdot(x, x)[..., None] / x.shape[-1] + eps) * weight

    return {
        "sigmoid": lambda x: 1 / (1 + np.exp(-x)),  # SciPy's `expit` is not vectorised.
        "tanh": lambda x: np.tanh(x),
        "erf": lambda x: erf(x),
        "silu": lambda x: x / (1 + np.exp(-x)),
        "gelu": lambda x: 0.5 * x * (1 + erf(x * 0.5**0.5)),
        "relu": lambda x: np.maximum(x, 0),
        "leaky_relu": lambda x: np.maximum(x, SLOPE * x),
        "multiply": lambda x, y: x * y,
        "lookup": lambda table, codes: table.take(codes),
        "sum": lambda x: x.sum(axis),
        "mean": lambda x: x.mean(axis),
        "max": lambda x: x.max(axis),
        "min": lambda x: x.min(axis),
        "logsumexp": logsumexp,
        "softmax": softmax,
        "log_softmax": log_softmax,
        "exp_sum": lambda x, shift: (weights := np.exp(x - shift), weights.sum(axis)),
        "rms_norm": lambda x, w: normalize(x, w, RMS_EPS),
        "layer_norm": lambda x, w, b: normalize(x - x.mean(-1, keepdims=True), w, LAYER_EPS) + b,
    }


def _operands(op: str, x: np.ndarray, axis: int) -> tuple[np.ndarray, ...]:
    random = np.random.default_rng(1)
    match op:
        case "multiply":
            return x, np.flip(x).copy()
        case "lookup":
            return random.normal(size=256).astype(x.dtype), random.integers(0, 256, x.shape, np.uint8)
        case "exp_sum":
            return x, x.max(axis, keepdims=True)
        case "rms_norm" | "layer_norm":
            weight, bias = random.normal(1, 0.1, (2, x.shape[-1])).astype(x.dtype)
            return (x, weight) if op == "rms_norm" else (x, weight, bias)
        case "sum" if x.shape[axis] > 1 << 15:  # The sum has to fit in float16.
            return (x * ((1 << 15) / x.shape[axis]),)
    return (x,)


@lru_cache(1)
def _values(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """The mean is not 0, or a sum that returned zeros would be within its bound."""
    return np.random.default_rng(0).normal(1, 2, shape).astype(dtype)


def _bound(op: str, dtype: str, scale: float) -> Bound:
    match op:
        case "relu" | "lookup" | "max" | "min":
            return relative(0)
        case "multiply" | "leaky_relu":
            return ulps(1)
        case "sigmoid" | "tanh" | "erf":
            return ulps(4 if dtype == "float32" else 1)
    return relative(2e-6 if dtype == "float32" else 1e-3, scale)


@cache
def _erf() -> Any:
    """The C library's, so that the reference needs no peer."""
    return numba.vectorize(lambda x: math.erf(x))
