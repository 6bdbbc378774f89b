"""`take` and `q[key]`."""

from contextlib import nullcontext

import numpy as np
import pytest

import arrayops as ao
from arrayops_conformance.arrays import (
    FLOATS,
    UNUSUAL_MEMORY,
    array,
    dtype_of,
    host,
    host_dtype,
    in_unusual_memory,
    is_lazy,
    numpy_only,
)
from arrayops_conformance.bounds import assert_same
from arrayops_conformance.weights import FORMATS, weight

INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")


@pytest.mark.parametrize("format", FORMATS)
def test_take_rows_of_every_format(xp, rng, format):
    (q, values), rows = weight(xp, rng, (50, 512), format), rng.integers(-50, 50, (3, 40))
    assert_same(ao.take(q, array(xp, rows), axis=0), values[rows])


@pytest.mark.parametrize("indices", [1, [], [2, -1, 0, 2], [[0, 1], [-3, 2]]], ids=str)
@pytest.mark.parametrize("axis", [0, 1, -2, -1])
@pytest.mark.parametrize("transposed", [False, True])
def test_take_along_each_axis(xp, rng, transposed, axis, indices):
    q, values = weight(xp, rng, (3, 4, 17, 33))
    q, values = (q.mT, values.mT) if transposed else (q, values)
    want, indices = np.take(values, np.array(indices, int), axis), array(xp, indices, "int64")
    assert_same(ao.take(q, indices, axis=axis), want, quantized=axis >= 0)
    assert_same(ao.take(ao.dequantize(q), indices, axis=axis), want)


def test_take_columns_of_a_large_matrix(xp, rng):
    q, values = weight(xp, rng, (1100, 1024))
    assert_same(ao.take(q, array(xp, [1023, 0]), axis=1), values[:, [1023, 0]])


@pytest.mark.parametrize("dtype", INTEGERS)
def test_indices_of_any_integer_dtype(xp, rng, dtype):
    (q, values), indices = weight(xp, rng, (300, 320)), [127, 0, 1 if dtype.startswith("u") else -128]
    for axis in (0, 1):
        assert_same(ao.take(q, array(xp, indices, dtype), axis=axis), np.take(values, indices, axis))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_take_in_another_dtype(xp, rng, axis, dtype):
    q, values = weight(xp, rng, (2, 17, 33))
    for x in (q, ao.dequantize(q)):
        got = ao.take(x, array(xp, [1, 0]), axis=axis, dtype=dtype_of(xp, dtype))
        assert got.dtype == dtype_of(xp, dtype)
        assert_same(ao.dequantize(got), np.take(values, [1, 0], axis).astype(host_dtype(dtype)))


@pytest.mark.parametrize("kind", UNUSUAL_MEMORY)
def test_indices_in_unusual_memory(xp, rng, kind):
    (q, values), indices = weight(xp, rng, (5, 17, 33)), rng.integers(-5, 5, (2, 3))
    for axis in range(3):
        got = ao.take(q, in_unusual_memory(xp, indices, kind), axis=axis)
        assert_same(got, np.take(values, indices, axis), quantized=axis == 0)


@pytest.mark.parametrize("shape", [(2, 17, 33), (0, 17, 33), (2, 0, 33), (2, 17, 0)], ids=str)
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_take_out_of_range(xp, rng, hidden, axis, shape):
    q, values = weight(xp, rng, shape)
    for x in (q, ao.dequantize(q)):
        assert ao.take(x, array(xp, [], "int32"), axis=axis).shape == np.take(values, [], axis).shape
        for bad in (shape[axis], -shape[axis] - 1, 2**32, -(2**63)):
            indices = array(xp, [bad] * 70, "int64" if abs(bad) > 2**31 else "int32")
            if hidden and shape[axis]:
                assert np.isnan(host(ao.take(x, indices, axis=axis))).all()
                continue
            with pytest.raises(IndexError, match=f"{'' if hidden else bad} is out of range"):
                ao.take(x, indices, axis=axis)


def test_take_needs_integers_and_an_axis(xp, rng):
    q, _ = weight(xp, rng, (2, 32))
    assert_same(ao.take(xp.arange(5), array(xp, [-1, 0])), [4, 0])
    with pytest.raises(ValueError, match="axis"):
        ao.take(q, array(xp, [0]))
    with pytest.raises(ValueError, match="axis 2"):
        ao.take(q, array(xp, [0]), axis=2)
    for indices in (array(xp, [0.0]), array(xp, [True]), q):
        with pytest.raises(TypeError, match="integers"):
            ao.take(q, indices, axis=0)


def in_library(xp, key):
    key = key if isinstance(key, tuple) else (key,)
    return tuple(array(xp, k) if isinstance(k, np.ndarray) else k for k in key)


PAIR = np.array([2, -3])


@pytest.mark.parametrize(
    "key",
    [
        *np.s_[..., (), 1, -1, None, 1:, ::-1, 2:2, 1:99, PAIR, [2, 0], [], np.int8(1), np.array(1)],
        *(np.s_[1, 2], np.s_[:, None, 0], np.s_[:, PAIR], np.s_[PAIR, 1:], np.s_[1, PAIR]),
        *(np.s_[..., 16:, :], np.s_[..., :17, :], np.s_[..., 3:40:7, :], np.s_[..., ::-1, :]),
        *(np.s_[..., 9:9, :], np.s_[..., -99:99, :99], np.s_[0, 1, 48:], np.s_[PAIR, :, 5:20]),
    ],
    ids=repr,
)
def test_batch_indices_and_slices_of_rows_stay_quantized(xp, rng, key):
    q, values = weight(xp, rng, (3, 4, 50, 33))
    assert_same(q[in_library(xp, key)], values[key], quantized=True)


@pytest.mark.parametrize(
    "key",
    [
        *(
            np.s_[0, 1, 2],
            np.s_[0, 1, -1, -1],
            np.s_[..., 0],
            np.s_[..., 5:],
            np.s_[..., ::-1],
            np.s_[..., 1:99],
        ),
        *(np.s_[..., 3, 1:9], np.s_[..., PAIR, :], np.s_[..., PAIR], np.s_[..., None], np.s_[..., None, :]),
        *(np.s_[0, 1, PAIR, PAIR], np.s_[PAIR, PAIR, PAIR, PAIR], np.s_[..., 2:9, 4]),
    ],
    ids=repr,
)
def test_other_keys_give_dense_values(xp, rng, key):
    q, values = weight(xp, rng, (3, 4, 50, 33))
    assert_same(q[in_library(xp, key)], values[key])


@pytest.mark.parametrize(
    "key",
    [
        np.s_[0, :, PAIR],
        np.s_[PAIR, :, 0],
        np.s_[:, PAIR, :, 1],
        np.s_[:, 0, ..., PAIR, :],
        np.array([True, False, True]),
        True,
    ],
    ids=repr,
)
def test_keys_beyond_the_standard_follow_numpy(xp, rng, key):
    numpy_only(xp, "is known to mix index arrays with slices")
    q, values = weight(xp, rng, (3, 4, 17, 33))
    assert_same(ao.dequantize(q[key]), values[key])


def test_several_index_arrays_on_batch_axes_stay_quantized(xp, rng):
    numpy_only(xp, "is known to mix index arrays with slices")
    q, values = weight(xp, rng, (3, 2, 4, 17, 33))
    assert_same(q[PAIR, :, PAIR, 1:], values[PAIR, :, PAIR, 1:], quantized=True)


def test_the_rows_of_a_transposed_array_are_its_last_axis(xp, rng):
    q, values = weight(xp, rng, (2, 50, 33))
    assert_same(q.mT[1, :, 3:40], values.mT[1, :, 3:40], quantized=True)
    assert_same(q.mT[1, 3:30], values.mT[1, 3:30])
    assert_same(q.mT[:, 4:9, 7], values.mT[:, 4:9, 7])


def test_whole_tiles_share_memory(xp, rng):
    numpy_only(xp, "can tell whether arrays overlap")
    q, _ = weight(xp, rng, (3, 64, 96))
    for view in (q.mT, q[1], q[::2], q[:, 16:48], q[2, 32:41], q[0, 16:17:5]):
        assert all(map(np.shares_memory, view.buffers, q.buffers))


def test_iteration(xp, rng):
    q, values = weight(xp, rng, (3, 2, 32))
    for matrix, want in zip(q, values, strict=True):
        assert_same(matrix, want, quantized=True)


@pytest.mark.parametrize(
    "key",
    [
        2,
        -3,
        np.s_[0, 17],
        np.s_[0, 0, 33],
        np.s_[0, 0, 0, 0],
        np.s_[..., 0, ...],
        [0, 2],
        np.array([0.0]),
        1.0,
        "a",
    ],
    ids=repr,
)
def test_bad_keys(xp, rng, key):
    with pytest.raises(IndexError, match="ind"):
        weight(xp, rng, (2, 17, 33))[0][in_library(xp, key)]


@pytest.mark.parametrize(
    "key", [np.s_[PAIR, :, PAIR], np.s_[:, PAIR, PAIR], np.s_[PAIR, PAIR], np.s_[PAIR]], ids=str
)
def test_index_arrays_out_of_range(xp, rng, hidden, traced, key):
    q, values = weight(xp, rng, (3, 17, 33))
    keys = key if isinstance(key, tuple) else (key,)
    place = next(i for i, k in enumerate(keys) if k is PAIR)
    bad = in_library(xp, (*keys[:place], np.array([2, 40]), *keys[place + 1 :]))
    values[(slice(None),) * place + (-3,)] = np.nan
    unseen = is_lazy(xp) or (hidden and not traced)  # Indexing is no function for a mode to compile.
    with nullcontext() if unseen else pytest.raises(IndexError, match="40 is out of range"):
        assert_same(ao.dequantize(q[bad]), values[key])
