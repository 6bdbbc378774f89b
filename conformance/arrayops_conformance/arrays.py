"""Moving test data between NumPy, where the oracles live, and the library under test."""

from contextlib import nullcontext
from unittest import mock

import array_api_compat
import ml_dtypes
import numpy as np
import pytest

import arrayops as ao

FLOATS = ("float32", "float16", "bfloat16", "float64")
UNUSUAL_MEMORY = ("transposed", "strided", "reversed", "offset", "unaligned", "read-only", "byte-swapped")
_DLPACK_CPU = 1


def host_dtype(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def dtype_of(xp, name):
    """Skips the test if the library has no such dtype."""
    if array_api_compat.is_numpy_namespace(xp) or array_api_compat.is_cupy_namespace(xp) or is_lazy(xp):
        return host_dtype(name)
    listed = name.endswith("float16") or name in xp.__array_namespace_info__().dtypes()
    if not (listed and hasattr(xp, name)):
        pytest.skip(f"{xp.__name__} has no {name}")
    return getattr(xp, name)


def array(xp, values, dtype=None):
    """A copy of host `values` in the library."""
    values = np.array(values, dtype and host_dtype(dtype))
    indices = dtype is None and values.dtype == np.int64  # They take the library's default.
    wanted = None if indices else dtype_of(xp, values.dtype.name)
    if array_api_compat.is_torch_namespace(xp) and values.dtype.name == "bfloat16":
        values = values.astype(np.float32)
    x = xp.asarray(values, dtype=wanted)
    if is_lazy(xp) and values.size:  # Uneven chunks, which end inside tiles and blocks.
        return x.rechunk({axis: -(-2 * x.shape[axis] // 3) for axis in range(x.ndim)[-2:]})
    return x


def is_lazy(xp):
    """Whether nothing is computed until a result is asked for, so that no op sees any value."""
    return array_api_compat.is_dask_namespace(xp)


def with_transposes(xp):
    """A context in which the library's arrays have `mT`, which the tests use and Dask lacks."""
    if hasattr(x := xp.ones((1, 1)), "mT"):
        return nullcontext()
    return mock.patch.object(type(x), "mT", property(xp.matrix_transpose), create=True)


def normal(xp, rng, shape, dtype="float32"):
    return array(xp, rng.standard_normal(shape), dtype)


def host(x):
    """The values of a dense or quantized array as float64."""
    x = ao.dequantize(x) if isinstance(x, ao.QuantizedArray) else x
    if hasattr(x, "__array__") and isinstance(x.dtype, np.dtype):
        return np.asarray(x.get() if array_api_compat.is_cupy_array(x) else x).astype(np.float64)
    if not isinstance(x, np.ndarray | np.generic):
        xp = array_api_compat.array_namespace(x)
        narrow = xp.isdtype(x.dtype, "real floating") and xp.finfo(x.dtype).bits < 32
        x = np.from_dlpack(xp.astype(x, xp.float32) if narrow else x, device="cpu")
    return np.array(x, np.float64)


def on_accelerator(xp):
    return not is_lazy(xp) and xp.ones(1).__dlpack_device__()[0] != _DLPACK_CPU


def flushes(xp, op, *args):
    """Whether the call is left to XLA on a CPU, where it reads a subnormal operand as zero."""
    return ao.plan(op, *args).kernel.startswith("xla-") and not on_accelerator(xp)


def without_subnormals(xp, x, dtype="float32"):
    return array(xp, np.where(np.abs(host(x)) < np.finfo(np.float32).smallest_normal, 0, host(x)), dtype)


def numpy_only(xp, reason):
    if not array_api_compat.is_numpy_namespace(xp):
        pytest.skip(f"only NumPy {reason}")


def only_if_asked(request, reason):
    if not request.config.getoption("xp", None):
        pytest.skip(f"{reason}, so this waits for `--xp`")


def in_unusual_memory(xp, values, kind):
    """Host `values` in the library, lying in memory in one of the `UNUSUAL_MEMORY` ways."""
    if kind == "transposed":
        axes = tuple(reversed(range(values.ndim)))
        return xp.permute_dims(array(xp, values.T.copy()), axes)
    if kind == "strided":
        return array(xp, np.repeat(values, 3, axis=-1))[..., ::3]
    if kind == "reversed":
        return xp.flip(array(xp, np.flip(values).copy()))
    if kind == "offset":
        return array(xp, np.concatenate([values[..., :1], values], axis=-1))[..., 1:]
    numpy_only(xp, f"has {kind} arrays")
    if kind == "byte-swapped":
        return values.astype(values.dtype.newbyteorder())
    if kind == "read-only":
        return np.frombuffer(values.tobytes(), values.dtype).reshape(values.shape)
    return np.frombuffer(bytearray(1) + values.tobytes(), values.dtype, offset=1).reshape(values.shape)
