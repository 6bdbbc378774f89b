"""Softmax and the norms."""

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
from arrayops_conformance.oracles import NORMS, SOFTMAXES, expected

SHAPES = ((1, 1), (3, 17), (67, 131), (1100, 70), (1, 50_001))
LENGTHS = (1, 2, 33, 4096, 50_001)


def assert_row_op(op, x, dtype="float32", *others, **options):
    got = getattr(ao, op)(x, *others, **options)
    if "where" in options:
        options["where"] = host(options["where"]) != 0
    assert_dense(got, expected(op, *map(host, (x, *others)), **options), dtype)
    return got


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", SOFTMAXES)
def test_first_and_last_axes_at_any_size(xp, rng, op, dtype):
    for shape in SHAPES:
        x = array(xp, rng.normal(30, 3, shape), dtype)
        for axis in (0, -1):
            assert assert_row_op(op, x, dtype, axis=axis).dtype == x.dtype


@pytest.mark.parametrize("axis", [None, 1, (0, 2), (-1, 1)])
@pytest.mark.parametrize("op", SOFTMAXES)
def test_any_axes(xp, rng, op, axis):
    for shape in ((2, 3, 4, 5), (5, 70, 11, 41)):
        assert_row_op(op, normal(xp, rng, shape), axis=axis)


@pytest.mark.parametrize("kind", UNUSUAL_MEMORY)
@pytest.mark.parametrize("op", ["softmax", "layer_norm"])
def test_input_in_unusual_memory(xp, rng, op, kind):
    values = rng.standard_normal((13, 33, 67), np.float32)
    x = in_unusual_memory(xp, values, kind)
    assert_row_op(op, x)
    assert_same(x, values)


@pytest.mark.parametrize("kind", UNUSUAL_MEMORY)
def test_the_other_operands_in_unusual_memory(xp, rng, kind):
    x, values = normal(xp, rng, (3, 67)), rng.standard_normal(67, np.float32)
    row, keep = (in_unusual_memory(xp, a, kind) for a in (values, values > 0))
    assert_row_op("layer_norm", x, "float32", row, row)
    assert_row_op("softmax", x, where=keep)
    assert_dense(ao.exp_sum(x, row)[0], np.exp(host(x) - values))
    assert_same(row, values)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_one_entry_among_minus_infinity_has_all_the_weight(xp, dtype):
    for length in LENGTHS:
        last = np.arange(length) == length - 1
        assert_same(ao.softmax(array(xp, np.where(last, 0, -np.inf), dtype)), last)


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("op", SOFTMAXES)
def test_rows_that_are_not_finite(xp, rng, op, length):
    values = rng.standard_normal((6, length), np.float32)
    values[0, :-1], values[1], values[2, -1], values[3, 0], values[4, 0] = (
        -np.inf,
        -np.inf,
        np.nan,
        np.inf,
        1e30,
    )
    for x in (array(xp, values), xp.permute_dims(array(xp, values.T.copy()), (1, 0))):
        got = host(getattr(ao, op)(x))
        assert np.isnan(got).all(axis=1).tolist() == [False, True, True, True, False, False]
        for row in (0, 4, 5):
            assert_dense(got[row], expected(op, host(x)[row]))
    for row in values:
        assert_row_op(op, array(xp, row))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("op", SOFTMAXES)
def test_where_leaves_entries_out_whatever_they_hold(xp, rng, op, dtype):
    for length in LENGTHS:
        keep = rng.random((4, length)) < 0.5
        keep[1], keep[2] = False, True
        values = np.where(
            keep, rng.standard_normal((3, 4, length)), rng.choice([np.nan, np.inf, 100], length)
        )
        x, where = array(xp, values, dtype), array(xp, keep)
        got = assert_row_op(op, x, dtype, where=where)
        assert (host(got)[:, ~keep] == (0 if op == "softmax" else -np.inf)).all()
        assert_row_op(op, x, dtype, where=where, axis=1)


def test_a_long_float16_row_sums_to_one(xp):
    assert host(ao.softmax(array(xp, np.zeros(70_000), "float16"))).sum() == pytest.approx(1, abs=2e-3)


@pytest.mark.parametrize("shape", [(0,), (3, 0), (0, 3)])
@pytest.mark.parametrize("op", SOFTMAXES | NORMS)
def test_empty_input(xp, rng, op, shape):
    assert getattr(ao, op)(normal(xp, rng, shape)).shape == shape


@pytest.mark.parametrize("dtype", FLOATS)
def test_exp_sum(xp, rng, dtype):
    wide = "float64" if dtype == "float64" else "float32"
    for shape in SHAPES:
        x = array(xp, rng.normal(0, 2, shape), dtype)
        for axis in (0, -1):
            shift = ao.max(x, axis=axis, keepdims=True)
            weights, total = ao.exp_sum(x, shift, axis=axis)
            want = np.exp(host(x) - host(shift))
            assert (weights.dtype, total.dtype) == (x.dtype, dtype_of(xp, wide))
            assert_dense(weights, want, dtype)
            assert_dense(total, want.sum(axis), wide)


def test_exp_sum_with_any_shift(xp):
    values = np.array([-np.inf, -3, 0, 2.5, 80], np.float32)
    for shift in (0, 1.5, -8.5, -1000.0, -np.inf):
        weights, total = ao.exp_sum(array(xp, values), shift)
        with np.errstate(all="ignore"):
            want = np.where(values == -np.inf, 0, np.exp(values.astype(np.float64) - shift))
        for i in range(len(values)):
            assert_dense(weights[i], want[i, ...])
        assert_dense(total, np.asarray(want.sum()))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", NORMS)
def test_norms_at_any_size(xp, rng, op, dtype):
    for shape in SHAPES:
        x = array(xp, rng.normal(1, 2, shape), dtype)
        affine = [normal(xp, rng, shape[-1]) for _ in range(1 if op == "rms_norm" else 2)]
        assert assert_row_op(op, x, dtype, *affine).dtype == x.dtype


@pytest.mark.parametrize("op", NORMS)
def test_norms_of_rows_at_any_scale(xp, rng, op):
    for length in (67, 200_000):
        for size in (1e-30, 1e-12, 1e12, 1e30):
            x = array(xp, size * rng.normal(1, 2, length), "float32")
            for eps in (0, 1e-6):
                assert_row_op(op, x, eps=eps)


@pytest.mark.parametrize("op", NORMS)
def test_float16_squares_do_not_overflow(xp, rng, op):
    assert_row_op(op, array(xp, rng.normal(0, 1e4, (3, 67)), "float16"), "float16")


@pytest.mark.parametrize("length", [2, 67, 4096, 200_000])
def test_layer_norm_of_rows_far_from_zero(xp, rng, length):
    for mean in (10, 1e3, 1e6):
        assert_row_op("layer_norm", array(xp, rng.normal(mean, 1, (2, length)), "float32"))
    outlier = rng.standard_normal(length)
    outlier[0] = 1e4
    assert_row_op("layer_norm", array(xp, outlier, "float32"))
    for value in (0, 0.1, 1e30):
        assert_same(ao.layer_norm(array(xp, np.full(length, value), "float32")), np.zeros(length))


@pytest.mark.parametrize("op", NORMS)
def test_a_nan_spoils_only_its_row(xp, rng, op):
    values = rng.standard_normal((3, 67), np.float32)
    values[1, 66] = np.nan
    assert_row_op(op, array(xp, values))


def test_a_bias_without_a_weight(xp, rng):
    x, bias = normal(xp, rng, (3, 67)), normal(xp, rng, 67)
    assert_dense(ao.layer_norm(x, None, bias), expected("layer_norm", host(x), bias=host(bias)))


def test_bad_arguments(xp, rng):
    x = normal(xp, rng, (2, 3))
    for op in SOFTMAXES | NORMS:
        with pytest.raises(TypeError, match="int32"):
            getattr(ao, op)(array(xp, [1, 2], "int32"))
    with pytest.raises(TypeError, match="where must be boolean"):
        ao.softmax(x, where=x)
    with pytest.raises(ValueError, match=r"where of shape \(4, 2, 3\)"):
        ao.softmax(x, where=normal(xp, rng, (4, 2, 3)) > 0)
    with pytest.raises(ValueError, match=r"weight of shape \(2,\)"):
        ao.rms_norm(x, normal(xp, rng, 2))
    with pytest.raises(TypeError, match="eps"):
        ao.layer_norm(x, eps=None)
