"""The error measure, and how much of it each op is allowed."""

import ml_dtypes
import numpy as np

import arrayops as ao
from arrayops_conformance.arrays import host, host_dtype

MATMUL = {
    "full": {"float64": 1e-13, "float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3},
    "float16": {"float64": 1e-3, "float32": 1e-3, "float16": 1e-3, "bfloat16": 8e-3},
    "int8": {"float64": 1e-2, "float32": 1e-2, "float16": 1e-2, "bfloat16": 1.5e-2},
}
DENSE = {"float64": 1e-14, "float32": 2e-6, "float16": 1e-3, "bfloat16": 8e-3}
ULPS = {"float64": 8, "float32": 4, "float16": 1, "bfloat16": 1}


def relative_error(got, want, dtype, *, size=0.0):
    """`‖got − want‖ / ‖want‖`, forgiving half a subnormal. `size` replaces `‖want‖` where terms cancel."""
    slack = float(ml_dtypes.finfo(host_dtype(dtype)).smallest_subnormal) / 2
    error = np.linalg.norm(np.maximum(np.abs(got - want) - slack, 0))
    return error and error / max(np.linalg.norm(want), size, np.finfo(np.float64).tiny)


def assert_close(got, want, bound, dtype="float32", *, size=0.0):
    assert tuple(got.shape) == want.shape
    assert relative_error(host(got), want, dtype, size=size) <= bound


def assert_dense(got, want, dtype="float32", *, size=0.0):
    """`got` is infinite or NaN exactly where `want` is in `dtype`, and elsewhere within the bound."""
    assert tuple(got.shape) == want.shape
    with np.errstate(over="ignore"):
        got, rounded = host(got), want.astype(host_dtype(dtype)).astype(np.float64)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    assert relative_error(got[finite], want[finite], dtype, size=size) <= DENSE[dtype]


def ulps(got, want, dtype):
    """Each element's error in units of its last place. What is below float32's normal range may be 0."""
    info, got = ml_dtypes.finfo(host_dtype(dtype)), host(got)
    exponent = np.frexp(np.maximum(np.abs(want), float(info.smallest_normal)))[1]
    flushed = (got == 0) & (np.abs(want) < np.finfo(np.float32).smallest_normal)
    return np.where(flushed, 0, np.abs(got - want) / np.ldexp(1.0, exponent - 1 - info.nmant))


def assert_product(got, x1, x2, *, scale=1.0, bias=0.0, dtype="float32", precision="full"):
    """`got` is `scale * (x1 @ x2) + bias`, for float64 operands on the host."""
    # Over one pair of matrices this is ‖x1‖‖x2‖/√K, and over a batch it counts only the pairs that meet.
    left = np.sum(x1**2, axis=-1, keepdims=True)
    right = np.sum(x2**2, axis=max(0, x2.ndim - 2), keepdims=True)
    size = abs(scale) * np.sqrt(np.sum(left @ right) / max(1, x1.shape[-1]))
    assert_close(got, np.asarray(scale * (x1 @ x2) + bias), MATMUL[precision][dtype], dtype, size=size)


def assert_same(got, want, *, quantized=False):
    """`got` has exactly the values of the host array `want`, and is of the expected kind."""
    assert isinstance(got, ao.QuantizedArray) == quantized
    assert tuple(got.shape) == np.shape(want)
    np.testing.assert_array_equal(host(got), np.asarray(want, np.float64))
