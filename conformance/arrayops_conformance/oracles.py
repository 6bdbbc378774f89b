"""What each dense op means, in float64 NumPy and the C library. Nothing here comes from arrayops."""

import math

import numpy as np

_erf, _erfc = (np.vectorize(function, otypes=[np.float64]) for function in (math.erf, math.erfc))


def _sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def _times(x, gate):
    """The gate falls faster than `x` grows."""
    return np.where(gate == 0, 0, x * gate)


def _logsumexp(x, axis=None, keepdims=False):
    wide = np.asarray(x, np.longdouble)
    peak = np.max(wide, axis, keepdims=True, initial=-np.inf)
    peak = np.where(np.isfinite(peak), peak, 0)
    total = np.log(np.sum(np.exp(wide - peak), axis, keepdims=True)) + peak
    return np.asarray(total if keepdims else np.squeeze(total, axis), np.float64)


def _log_softmax(x, axis=-1, where=True):
    x = np.where(where, x, -np.inf)
    x = x - np.max(x, axis, keepdims=True, initial=-np.inf)
    return np.where(where, x - _logsumexp(x, axis, keepdims=True), -np.inf)


def _rms_norm(x, weight=1.0, eps=1e-6):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps) * weight


def _layer_norm(x, weight=1.0, bias=0.0, eps=1e-5):
    return _rms_norm(x - np.mean(x, -1, keepdims=True), weight, eps) + bias


def _gelu(x, approximate=False):
    if approximate:
        return _times(x, _sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return _times(x, _erfc(-x / math.sqrt(2)) / 2)


MAPS = {
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
    "erf": _erf,
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": lambda x, negative_slope=0.01: np.where(x < 0, x * negative_slope, x),
    "silu": lambda x: _times(x, _sigmoid(x)),
    "gelu": _gelu,
}
REDUCTIONS = {"sum": np.sum, "mean": np.mean, "max": np.max, "min": np.min, "logsumexp": _logsumexp}
SOFTMAXES = {"softmax": lambda x, **options: np.exp(_log_softmax(x, **options)), "log_softmax": _log_softmax}
NORMS = {"rms_norm": _rms_norm, "layer_norm": _layer_norm}
ORACLES = MAPS | REDUCTIONS | SOFTMAXES | NORMS


@np.errstate(all="ignore")
def expected(op, *operands, **options):
    return np.asarray(ORACLES[op](*operands, **options), np.float64)
