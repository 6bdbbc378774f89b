"""Quantized arrays made from parts, whose values are known from the formula in float64."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

import arrayops as ao
from arrayops_conformance.arrays import array, host_dtype

UNEVEN = tuple(np.float32(np.sinh(np.linspace(-2, 1.9, 16))).tolist())
E4M3 = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
E4M3[[0x7F, 0xFF]] = 480, -480


class Case(NamedTuple):
    scheme: ao.Scheme
    dtype: str = "float16"
    zeros: bool = False
    offsets: bool = False


CASES = {
    "zeros": Case(ao.Scheme(4, 128, symmetric=False), zeros=True),
    "3 bits": Case(ao.Scheme(3, 64, symmetric=False), "bfloat16", offsets=True),
    "real table": Case(ao.Scheme(4, 64, UNEVEN), "float32"),
    "fp8": Case(ao.Scheme(8, 128, E4M3), "float32"),
    "int8 rows": Case(ao.Scheme(8, "row"), "float32"),
    "unsigned bytes": Case(ao.Scheme(8, 48, symmetric=False), "float32", zeros=True, offsets=True),
    "7 bits": Case(ao.Scheme(7, "tensor", symmetric=False), "float32"),
    "signs": Case(ao.Scheme(1, 16, (-0.5, 0.5)), "float32"),
    "short table": Case(ao.Scheme(3, 32, (0.13, 0.3, 1.7, 4.1, -9.3)), "float32", zeros=True),
    "small groups": Case(ao.Scheme(2, 20), "float32", offsets=True),
    "odd groups": Case(ao.Scheme(4, 7, UNEVEN), "float32"),
    "long table": Case(ao.Scheme(6, 32, np.linspace(-1, 2, 64) ** 3), "float32"),
}


def random_parts(rng, case, shape):
    """The keyword arguments beside the codes and scales, and the values."""
    scheme, k = case.scheme, shape[-1]
    table = np.array(scheme.table or np.arange(2**scheme.bits) - 2 ** (scheme.bits - 1) * scheme.symmetric)
    group = max(k, 1) if isinstance(scheme.group, str) else scheme.group
    codes, peak = rng.integers(0, len(table), shape, np.uint8), np.abs(table).max()
    groups = (*shape[:-2], 1, 1) if scheme.group == "tensor" else (*shape[:-1], -(-k // group))
    parts = {"scales": rng.uniform(0.5, 1, groups) * rng.choice([-1, 1], groups) / (8 * peak)}
    if case.zeros:
        parts["zeros"] = rng.uniform(table.min(), table.max(), groups)
    if case.offsets:
        parts["offsets"] = rng.uniform(-0.1, 0.1, groups)
    parts = {name: x.astype(host_dtype(case.dtype)) for name, x in parts.items()}
    each = {name: x.astype(np.float64)[..., np.arange(k) // group] for name, x in parts.items()}
    return codes, parts, each["scales"] * (table[codes] - each.get("zeros", 0)) - each.get("offsets", 0)


def from_parts(xp, rng, case, shape, *, permuted=False):
    """A quantized array and its float64 values. `permuted` may also be the order for every matrix."""
    case = CASES[case]
    codes, parts, values = random_parts(rng, case, shape)
    parts = {name: array(xp, x, case.dtype) for name, x in parts.items()}
    if permuted is not False:
        orders = rng.random((*shape[:-2], shape[-1])).argsort() if permuted is True else permuted
        parts["permutation"] = array(xp, orders, "int32")
        places = np.broadcast_to(orders.argsort()[..., None, :], shape)
        values = np.take_along_axis(values, places, axis=-1)
    return ao.from_parts(array(xp, codes), parts.pop("scales"), case.scheme, **parts), values
