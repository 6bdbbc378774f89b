"""The maths of the element-wise, reduction and row ops, written once.

A formula runs on arrays of any library, which is the op's portable definition, and is traced by the
kernel packages, which fuse it into one loop. Its arguments arrive as float32 or float64.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from arrayops._polynomials import LOG_ERFC, NORMAL_TAIL, TAIL_CENTRE

Term: TypeAlias = Any  # Has `+ - * /`, `abs`, `&` and the orderings, and mixes with Python's numbers.


class Maths(Protocol):
    """What an element-wise formula may call.

    Attributes:
        dtype: The results' widest, which says how exact they must be.
    """

    dtype: str

    def where(self, condition: Term, yes: Term, no: Term) -> Term: ...
    def copysign(self, size: Term, sign: Term) -> Term: ...
    def sqrt(self, x: Term) -> Term: ...
    def log(self, x: Term) -> Term: ...
    def exp(self, x: Term) -> Term: ...
    def tanh(self, x: Term) -> Term: ...

    def decay(self, x: Term) -> Term:
        """`exp` of what is not positive."""

    def decay_m1(self, x: Term) -> Term:
        """`expm1` of what is not positive."""


class RowMaths(Maths, Protocol):
    """What any formula may call. Reductions run over the op's axes, and their results broadcast."""

    def sum(self, x: Term) -> Term: ...
    def mean(self, x: Term) -> Term: ...
    def max(self, x: Term) -> Term: ...
    def min(self, x: Term) -> Term: ...

    def peak(self, x: Term) -> Term:
        """`max`, which may overlook a NaN."""


@dataclass(frozen=True, eq=False)
class Formula:
    """From a `RowMaths` and the operands, of which optional ones may be None, to a term or a tuple."""

    apply: Callable[..., Any]

    def __post_init__(self) -> None:
        FORMULAS[repr(self)] = self

    def __repr__(self) -> str:
        return self.apply.__name__


FORMULAS: dict[str, Formula] = {}


class Activation(NamedTuple):
    """A formula of one element, with its other operands fixed."""

    formula: Formula
    constants: tuple[float, ...] = ()

    def __call__(self, m: Maths, x: Term) -> Term:
        return self.formula.apply(m, x, *self.constants)


def width(dtype: str) -> int:
    """The bits of a floating-point dtype."""
    return int(dtype[-2:])


def polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    """The lowest coefficient comes first."""
    total: Term = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _at_most(m: Maths, x: Term, limit: float) -> Term:
    """A NaN stays."""
    return m.where(x > limit, limit, x)


def _at_least(m: Maths, x: Term, limit: Term) -> Term:
    return m.where(x < limit, limit, x)


# Element-wise


@Formula
def sigmoid(m: Maths, x: Term) -> Term:
    small = m.decay(-abs(x))
    return m.where(x < 0, small, 1.0) / (small + 1.0)


@Formula
def tanh(m: Maths, x: Term) -> Term:
    return m.tanh(x)


@Formula
def erf(m: Maths, x: Term) -> Term:
    size = _at_most(m, abs(x), 6.0 if m.dtype == "float64" else 4.0)
    return m.copysign(m.decay_m1(size * polynomial(size, LOG_ERFC[width(m.dtype)])), x)


@Formula
def relu(m: Maths, x: Term) -> Term:
    return m.where(x <= 0, 0.0, x)


@Formula
def leaky_relu(m: Maths, x: Term, slope: Term) -> Term:
    return m.where(x < 0, x * slope, x)


def _gated(m: Maths, x: Term, gate: Term) -> Term:
    """`x * sigmoid(gate)`, which tends to 0 at minus infinity."""
    return _at_least(m, x, -1e4) * sigmoid.apply(m, gate)


@Formula
def silu(m: Maths, x: Term) -> Term:
    return _gated(m, x, x)


@Formula
def gelu(m: Maths, x: Term) -> Term:
    """From the normal distribution's tail, since `1 + erf` cancels where `x` is negative."""
    size = _at_most(m, abs(x), 40.0 if m.dtype == "float64" else 15.0)
    near = 1.0 / (size + TAIL_CENTRE)
    ratio = polynomial(1.0 - 2 * TAIL_CENTRE * near, NORMAL_TAIL[width(m.dtype)])
    return relu.apply(m, x) - m.decay(size * size * -0.5) * (size * near * ratio)


@Formula
def gelu_by_tanh(m: Maths, x: Term) -> Term:
    slope = 2 * math.sqrt(2 / math.pi)
    return _gated(m, x, x * (x * x * (0.044715 * slope) + slope))


@Formula
def multiply(m: Maths, x1: Term, x2: Term) -> Term:
    return x1 * x2


# Reductions


@Formula
def total(m: RowMaths, x: Term) -> Term:
    return m.sum(x)


@Formula
def mean(m: RowMaths, x: Term) -> Term:
    return m.mean(x)


@Formula
def maximum(m: RowMaths, x: Term) -> Term:
    return m.max(x)


@Formula
def minimum(m: RowMaths, x: Term) -> Term:
    return m.min(x)


@Formula
def logsumexp(m: RowMaths, x: Term) -> Term:
    """A row of minus infinity meets no NaN on the way, which would spoil its derivative."""
    peak = m.max(x)
    finite = abs(peak) < math.inf
    return peak + m.log(m.where(finite, m.sum(m.decay(x - m.where(finite, peak, 0.0))), 1.0))


# Rows


def _masked(m: RowMaths, x: Term, keep: Term | None, fill: float) -> Term:
    return x if keep is None else m.where(keep, x, fill)


def _below_peak(m: RowMaths, x: Term, keep: Term | None) -> Term:
    x = _masked(m, x, keep, -math.inf)
    return x - m.peak(x)


@Formula
def softmax(m: RowMaths, x: Term, keep: Term | None) -> Term:
    weights = m.decay(_below_peak(m, x, keep))
    return _masked(m, weights * (1.0 / m.sum(weights)), keep, 0.0)


@Formula
def log_softmax(m: RowMaths, x: Term, keep: Term | None) -> Term:
    below = _below_peak(m, x, keep)
    return _masked(m, below - m.log(m.sum(m.decay(below))), keep, -math.inf)


@Formula
def exp_sum(m: RowMaths, x: Term, shift: Term) -> tuple[Term, Term]:
    weights = m.exp(m.where(x <= -math.inf, -math.inf, x - shift))
    return weights, m.sum(weights)


def _safe_scale(m: RowMaths, x: Term, eps: Term) -> Term:
    """A power of two after which the row's squares neither overflow nor vanish."""
    if m.dtype == "float16":
        return 1.0
    edge = 2.0 ** (340 if m.dtype == "float64" else 42)
    size = _at_least(m, m.peak(abs(x)), m.sqrt(eps))
    return m.where(size > edge, edge**-2, m.where(size < 1 / edge, edge**2, size * 0.0 + 1.0))


def _affine(y: Term, weight: Term | None, bias: Term | None) -> Term:
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


@Formula
def rms_norm(m: RowMaths, x: Term, weight: Term | None, eps: Term) -> Term:
    scale = _safe_scale(m, x, eps)
    x = x * scale
    return _affine(x * (1.0 / m.sqrt(m.mean(x * x) + eps * scale * scale)), weight, None)


@Formula
def layer_norm(m: RowMaths, x: Term, weight: Term | None, bias: Term | None, eps: Term) -> Term:
    """The mean is taken twice, since the first one's rounding can be as large as the row's spread."""
    scale = _safe_scale(m, x, eps)
    x = x * scale - m.mean(x) * scale
    rest = m.mean(x)
    variance = _at_least(m, m.mean(x * x) - rest * rest, 0.0)
    spread = m.sqrt(variance + eps * scale * scale)
    return _affine((x - rest) * (1.0 / m.where((spread <= 0) & (eps > 0), 1.0, spread)), weight, bias)
