"""The dense ops in JAX's own functions."""

from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.operations import LAYER_EPS, RMS_EPS, SLOPE, Formulas


def formulas(axis: int) -> Formulas:
    def normalize(x: Any, weight: Any, eps: float) -> Any:
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + eps) * weight

    return {
        "sigmoid": jax.nn.sigmoid,
        "tanh": jnp.tanh,
        "erf": jax.lax.erf,
        "silu": jax.nn.silu,
        "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5)),  # `jax.nn.gelu` takes the slower erfc.
        "relu": jax.nn.relu,
        "leaky_relu": lambda x: jax.nn.leaky_relu(x, SLOPE),
        "multiply": jnp.multiply,
        "lookup": lambda table, codes: table[codes],
        "sum": lambda x: x.sum(axis),
        "mean": lambda x: x.mean(axis),
        "max": lambda x: x.max(axis),
        "min": lambda x: x.min(axis),
        "logsumexp": lambda x: jax.nn.logsumexp(x, axis),
        "softmax": lambda x: jax.nn.softmax(x, axis),
        "log_softmax": lambda x: jax.nn.log_softmax(x, axis),
        "exp_sum": lambda x, shift: (weights := jnp.exp(x - shift), weights.sum(axis, jnp.float32)),
        "rms_norm": lambda x, w: normalize(x, w, RMS_EPS),
        "layer_norm": lambda x, w, b: normalize(x - x.mean(-1, keepdims=True), w, LAYER_EPS) + b,
    }
