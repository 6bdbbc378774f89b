"""Ops that reduce axes."""

import numpy as np
import pytest

import arrayops as ao
from arrayops_conformance.arrays import (
    FLOATS,
    UNUSUAL_MEMORY,
    array,
    dtype_of,
    host,
    in_unusual_memory,
    normal,
)
from arrayops_conformance.bounds import assert_dense, assert_same
from arrayops_conformance.oracles import REDUCTIONS, expected


def assert_reduces(op, x, dtype="float32", **options):
    got, values = getattr(ao, op)(x, **options), host(x)
    size = np.linalg.norm(expected(op, np.abs(values), **options)) if op in ("sum", "mean") else 0.0
    assert_dense(got, expected(op, values, **options), dtype, size=size)
    return got


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", REDUCTIONS)
def test_first_and_last_axes_at_any_size(xp, rng, op, dtype):
    for shape in ((1, 1), (3, 17), (67, 131), (1100, 70), (2, 9001)):
        x = array(xp, rng.normal(1, 2, shape), dtype)
        for axis in (0, -1):
            assert assert_reduces(op, x, dtype, axis=axis).dtype == x.dtype


@pytest.mark.parametrize("axis", [None, 1, (0, 2), (-1, 1), (0, 1, 2, 3), ()])
@pytest.mark.parametrize("op", REDUCTIONS)
def test_any_axes(xp, rng, op, axis):
    for shape in ((2, 3, 4, 5), (19, 2, 33, 3), (5, 70, 11, 41)):
        for keepdims in (False, True):
            assert_reduces(op, normal(xp, rng, shape), axis=axis, keepdims=keepdims)


@pytest.mark.parametrize("kind", UNUSUAL_MEMORY)
@pytest.mark.parametrize("axis", [None, 0, 1, 2])
def test_input_in_unusual_memory(xp, rng, axis, kind):
    values = rng.standard_normal((13, 33, 67), np.float32)
    x = in_unusual_memory(xp, values, kind)
    assert_reduces("sum", x, axis=axis)
    assert_same(x, values)


def test_a_broadcast_input(xp, rng):
    x = xp.broadcast_to(normal(xp, rng, (33, 1)), (5, 33, 70))
    for axis in (None, 0, 1, 2):
        assert_reduces("sum", x, axis=axis)


@pytest.mark.parametrize(("shape", "axis"), [((5000,), 0), ((5000, 3), 0), ((5000, 70), 0), ((3, 5000), 1)])
def test_float16_sums_in_a_wider_type(xp, shape, axis):
    ones = array(xp, np.ones(shape), "float16")
    assert (host(ao.sum(ones, axis=axis)) == 5000).all()
    assert (host(ao.mean(ao.multiply(ones, 6e4), axis=axis)) == 6e4).all()


@pytest.mark.parametrize(
    ("shape", "axis"), [((10**6,), 0), ((10**6, 2), 0), ((10**6, 13), 0), ((2, 10**6), 1)]
)
def test_long_sums_do_not_drift(xp, shape, axis):
    got = ao.sum(array(xp, np.full(shape, 0.1, np.float32)), axis=axis)
    assert_dense(got, np.full(got.shape, 1e6 * float(np.float32(0.1))))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", ["max", "min", "logsumexp"])
def test_a_nan_is_never_lost(xp, rng, op, dtype):
    for shape in ((4,), (33,), (4096,), (64, 64), (600, 600)):
        for place in (0, np.prod(shape) // 2, -1):
            values = rng.standard_normal(shape)
            values.flat[place] = np.copysign(np.nan, rng.choice([-1, 1]))
            for axis in (None, 0, -1):
                assert_reduces(op, array(xp, values, dtype), dtype, axis=axis)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", ["max", "min"])
def test_extremes_of_one_sign_and_of_infinities(xp, rng, op, dtype):
    for values in (
        rng.uniform(1, 2, (35, 67)),
        rng.choice([np.inf, 1e-7, 0], (35, 67)),
        np.full((3, 3), np.inf),
    ):
        for x in (array(xp, values, dtype), array(xp, -values, dtype)):
            for axis in (0, 1):
                assert_same(getattr(ao, op)(x, axis=axis), expected(op, host(x), axis=axis))


@pytest.mark.parametrize("length", [2, 67, 200_000])
def test_logsumexp_at_the_extremes(xp, length):
    values = np.full((5, length), -np.inf, np.float32)
    values[1, -1], values[2], values[3], values[4, 0] = 0, 1e30, -1e4, np.inf
    assert_reduces("logsumexp", array(xp, values), axis=1)
    for row in values:
        assert_reduces("logsumexp", array(xp, row))


def test_empty_axes(xp, rng):
    x = normal(xp, rng, (3, 0))
    for op, value in (("sum", 0), ("mean", np.nan), ("logsumexp", -np.inf)):
        assert_same(getattr(ao, op)(x, axis=1), np.full(3, value))
    for op in (ao.max, ao.min):
        assert op(x, axis=0).shape == (0,)
        with pytest.raises(ValueError, match="empty"):
            op(x, axis=1)


@pytest.mark.parametrize(
    ("given", "dtype", "result"),
    [
        ("float16", "float32", "float32"),
        ("float32", "float64", "float64"),
        ("float64", "float32", "float32"),
        ("int8", None, "int64"),
        ("uint8", None, "uint64"),
        ("int8", "int32", "int32"),
        ("int16", "float32", "float32"),
        ("complex64", None, "complex64"),
    ],
)
def test_the_dtype_of_a_sum(xp, given, dtype, result):
    got = ao.sum(array(xp, np.full(1001, 101), given), dtype=dtype and dtype_of(xp, dtype))
    assert got.dtype == dtype_of(xp, result)
    assert complex(got) == 101_101


def test_integers_beyond_a_float_keep_every_digit(xp):
    x = array(xp, [2**60 + 1, 2**60 + 3], "int64")
    assert [int(op(x)) for op in (ao.min, ao.max, ao.sum)] == [2**60 + 1, 2**60 + 3, 2**61 + 4]


def test_bad_arguments(xp, rng):
    x = normal(xp, rng, (2, 3))
    with pytest.raises(ValueError, match="axis 2"):
        ao.sum(x, axis=2)
    with pytest.raises(ValueError, match="twice"):
        ao.mean(x, axis=(1, -1))
    for axis in (0.5, [1], "1"):
        with pytest.raises(TypeError):
            ao.sum(x, axis=axis)
    with pytest.raises(TypeError, match="int32"):
        ao.logsumexp(array(xp, [1], "int32"))
