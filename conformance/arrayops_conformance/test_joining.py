"""`concat` and `assign`."""

from contextlib import nullcontext

import numpy as np
import pytest

import arrayops as ao
from arrayops_conformance.arrays import FLOATS, array, dtype_of, host, host_dtype, normal, numpy_only
from arrayops_conformance.bounds import assert_product, assert_same
from arrayops_conformance.weights import FORMATS, weight


@pytest.mark.parametrize(
    ("axis", "sizes"),
    [(0, (1, 0, 3)), (1, (16, 32, 5)), (1, (1, 17, 0, 96)), (-2, (7,)), (1, (0, 0)), (2, (32, 0, 64, 5))],
    ids=str,
)
def test_concat_keeps_the_values(xp, rng, axis, sizes):
    shapes = [tuple(size if i == axis % 3 else n for i, n in enumerate((2, 17, 33))) for size in sizes]
    qs, values = zip(*(weight(xp, rng, shape) for shape in shapes), strict=True)
    joined, want = ao.concat(qs, axis=axis), np.concatenate(values, axis)
    assert_same(joined, want, quantized=True)
    assert_same(ao.concat([q.mT for q in qs], axis=(0, 2, 1)[axis]), want.mT, quantized=True)
    assert_same(ao.concat([ao.dequantize(q) for q in qs], axis=axis), want)
    x = normal(xp, rng, (2, want.shape[-1]))
    assert_product(ao.matmul(x, joined.mT), host(x), want.mT)


@pytest.mark.parametrize("format", FORMATS)
def test_rows_of_every_format_move_unchanged(xp, rng, format):
    (q1, _), (q2, _) = weight(xp, rng, (17, 256), format), weight(xp, rng, (3, 256), format)
    joined = ao.concat([q1, q2])
    assert joined.to_bytes() == q1.to_bytes() + q2.to_bytes()
    assert ao.assign(joined, q2, start=14).to_bytes() == q1[:14].to_bytes() + 2 * q2.to_bytes()


@pytest.mark.parametrize(
    ("first", "second", "result"), [("float16", "bfloat16", "float32"), ("float32", "float64", "float64")]
)
def test_concat_promotes(xp, rng, first, second, result):
    xs = [normal(xp, rng, (2, 32), first), normal(xp, rng, (2, 32), second)]
    assert ao.concat(xs).dtype == dtype_of(xp, result)
    assert ao.concat([ao.quantize(x, "q4_0") for x in xs]).dtype == dtype_of(xp, result)


def test_concat_flattens_dense_arrays(xp):
    assert_same(ao.concat([array(xp, [[1, 2]]), array(xp, [3])], axis=None), [1, 2, 3])


def test_concat_refusals(xp, rng):
    q, ragged = weight(xp, rng, (32, 32))[0], weight(xp, rng, (32, 33))[0]
    for xs, axis, error, message in [
        ([q, weight(xp, rng, (32, 32), "q8_0")[0]], 0, ValueError, "q4_0 and q8_0"),
        ([ao.dequantize(q), q], 0, ValueError, "dense and q4_0"),
        ([q, q.mT], 0, ValueError, "different axes"),
        ([q, ragged], 0, ValueError, r"\(32, 32\), \(32, 33\)"),
        ([q[None], q], 2, ValueError, "shapes"),
        ([ragged, q], 1, ValueError, "multiples of 32"),
        ([q, q], None, ValueError, "axis"),
        ([q, q], 2, ValueError, "axis 2"),
        ([], 0, TypeError, "at least one"),
        (q, 0, TypeError, "list"),
    ]:
        with pytest.raises(error, match=message):
            ao.concat(xs, axis=axis)


@pytest.mark.parametrize(
    "index", [..., 1, -1, (0, 2), np.s_[1:], np.s_[:, ::-2], np.s_[..., 1:99, :], np.s_[1:1]], ids=repr
)
def test_assign_to_a_dense_array(xp, rng, index):
    want = rng.standard_normal((3, 4, 5), np.float32)
    target, full = array(xp, want), rng.standard_normal(want[index].shape, np.float32)
    row = np.arange(5, dtype=np.float32)
    for source, values in ((array(xp, full), full), (row, row), (2.5, 2.5), (np.float32(3), 3), (1, 1)):
        want[index] = values
        target = ao.assign(target, source, index=index)
        assert_same(target, want)


def test_assign_through_a_mask(xp):
    assert_same(ao.assign(xp.zeros(3), 1.0, index=array(xp, [True, False, True])), [1, 0, 1])


@pytest.mark.parametrize("dtype", FLOATS)
def test_assign_casts_to_the_target(xp, rng, dtype):
    q, values = weight(xp, rng, (2, 32))
    for source in (q, ao.dequantize(q), values, values.astype(np.float16), values.astype(">f4")):
        got = ao.assign(array(xp, np.zeros((2, 32)), dtype), source)
        assert got.dtype == dtype_of(xp, dtype)
        assert_same(got, host(source).astype(host_dtype(dtype)))


def test_assign_refuses_to_lose_values(xp):
    for source in (0.5, xp.ones(2), np.ones(2)):
        with pytest.raises(TypeError, match="int32"):
            ao.assign(xp.zeros(2, dtype=xp.int32), source)


def test_assign_overflows_to_infinity_without_a_warning(xp):
    for source in (1e300, array(xp, [1e300]), np.array([1e300])):
        assert_same(ao.assign(xp.zeros(1, dtype=xp.float32), source), [np.inf])


def test_assign_fills_a_cache(xp, rng):
    want = np.zeros((2, 3, 9, 4), np.float32)
    cache = array(xp, want)
    for start, count in ((0, 5), (5, 1), (6, 0), (6, 3), (9, 0)):
        want[1, :, start : start + count] = keys = rng.standard_normal((3, count, 4), np.float32)
        cache = ao.assign(cache, array(xp, keys), index=array(xp, 1), start=array(xp, start), axis=-2)
        assert_same(cache, want)


def test_assign_a_run_from_the_end_by_a_narrow_index(xp):
    got = ao.assign(xp.zeros((200, 2)), xp.ones(1), index=array(xp, -1, "int8"), start=1)
    assert np.argwhere(host(got)).tolist() == [[199, 1]]


def test_assign_is_in_place_unless_the_target_is_read_only(xp, rng):
    numpy_only(xp, "is known to work in place")
    target, (q, _) = np.zeros(3), weight(xp, rng, (17, 32))
    assert ao.assign(target, 1.0) is target
    assert ao.assign(q, q[:1], start=16) is q
    target.flags.writeable = False
    assert_same(ao.assign(target, 2.0, index=0), [2, 1, 1])
    assert_same(target, [1, 1, 1])


@pytest.mark.parametrize(
    "index",
    [
        ...,
        1,
        np.s_[::-1],
        np.s_[1:99],
        np.s_[0, 16:32],
        np.s_[:, 3:40],
        np.s_[2, 48:],
        np.s_[:, 45:2:-7],
        np.s_[:, 5:5],
    ],
    ids=repr,
)
@pytest.mark.parametrize("transposed", [False, True])
def test_assign_to_a_quantized_array(xp, rng, transposed, index):
    q, want = weight(xp, rng, (3, 50, 33))
    for shape in (want[index].shape, want[index].shape[-2:], (1, 33)):
        source, want[index] = weight(xp, rng, shape)
        if transposed:
            batch, rows = index if isinstance(index, tuple) else (index, slice(None))
            q = ao.assign(q.mT, source.mT, index=(batch, slice(None), rows)).mT
        else:
            q = ao.assign(q, source, index=index)
        assert_same(q, want, quantized=True)


@pytest.mark.parametrize("row", [0, 16, -1, -17])
def test_assign_one_quantized_row(xp, rng, row):
    (q, want), (source, values) = weight(xp, rng, (2, 17, 32)), weight(xp, rng, (1, 32))
    want[1, row] = values
    assert_same(ao.assign(q, source, index=(1, row)), want, quantized=True)


def test_assign_one_quantized_row_to_each_matrix(xp, rng):
    (q, want), (source, values) = weight(xp, rng, (3, 17, 32)), weight(xp, rng, (3, 32))
    want[:, 5] = values
    q = ao.assign(q, source, index=np.s_[:, 5])
    assert_same(q, want, quantized=True)
    want[:, 6] = values
    assert_same(ao.assign(q.mT, source, index=np.s_[..., 6]), want.mT, quantized=True)


def test_assign_matrices_by_an_index_array(xp, rng):
    numpy_only(xp, "is known to assign through index arrays")
    (q, want), (source, values) = weight(xp, rng, (2, 3, 17, 32)), weight(xp, rng, (2, 17, 32))
    want[:, [2, 0]] = values
    assert_same(ao.assign(q, source, index=np.s_[:, [2, 0]]), want, quantized=True)


def test_assign_fills_a_quantized_cache(xp, rng):
    q, want = weight(xp, rng, (2, 3, 40, 32), "q8_0")
    for start, count in ((0, 16), (16, 1), (17, 0), (17, 23)):
        source, want[1, :, start : start + count] = weight(xp, rng, (3, count, 32), "q8_0")
        q = ao.assign(q, source, index=1, start=start, axis=1)
        assert_same(q, want, quantized=True)


def test_assign_to_a_view_leaves_the_rows_beside_it(xp, rng):
    (q, values), (source, _) = weight(xp, rng, (32, 32)), weight(xp, rng, (17, 32))
    ao.assign(q[:17], source)
    assert_same(q[17:], values[17:], quantized=True)


@pytest.mark.parametrize("shift", [1, 16])
def test_assign_from_an_overlapping_source(xp, rng, shift):
    q, want = weight(xp, rng, (64, 32))
    want[shift:] = want[:-shift].copy()
    assert_same(ao.assign(q, q[:-shift], start=shift), want, quantized=True)


@pytest.mark.parametrize("options", [{"start": 1}, {"index": np.s_[1:]}], ids=["start", "index"])
def test_a_dense_array_slides_over_itself(xp, options):
    values = np.arange(1 << 20, dtype=np.float32).reshape(1024, 1024)
    x = array(xp, values)
    assert_same(ao.assign(x, x[:-1, :], **options), np.concatenate([values[:1], values[:-1]]))


def test_assign_refuses_what_does_not_fit(xp, rng):
    (q, values), (two, _) = weight(xp, rng, (2, 17, 32)), weight(xp, rng, (2, 32))
    for target, source in ((q, two), (ao.dequantize(q), ao.dequantize(two))):
        for options, error, message in [
            ({"index": 2}, IndexError, "2"),
            ({"index": 0, "start": 16}, IndexError, "16 to 18"),
            ({"index": 0, "start": -2}, IndexError, "-2"),
            ({"index": 2, "start": 0}, IndexError, "2"),
            ({"index": 0}, ValueError, "shape"),
            ({"start": 0}, ValueError, "shape"),
            ({"index": slice(1), "start": 0}, TypeError, "integer"),
            ({"index": 0, "start": 0.0}, TypeError, "integer"),
            ({"index": 0, "start": array(xp, 0.5, "float32")}, TypeError, "start must be an integer"),
            ({"index": 0, "start": array(xp, [0, 1])}, TypeError, r"start .* of shape \(2,\)"),
            ({"index": 1.0, "start": 0}, TypeError, "index must be an integer"),
            ({"index": True, "start": 0}, TypeError, "index must be an integer"),
        ]:
            with pytest.raises(error, match=message):
                ao.assign(target, source, **options)
        assert_same(ao.dequantize(target), values)


def test_a_quantized_target_takes_only_whole_rows_of_its_format(xp, rng):
    q, _ = weight(xp, rng, (32, 32))
    for source, index, message in [
        (weight(xp, rng, (32, 32), "q8_0")[0], ..., "q4_0 and q8_0"),
        (ao.dequantize(q), ..., "q4_0 and dense"),
        (0.0, ..., "q4_0 and dense"),
        (q.mT, ..., "different axes"),
        (q, np.s_[:, :16], "whole"),
        (weight(xp, rng, (32, 31))[0], ..., "does not fit"),
    ]:
        with pytest.raises(ValueError, match=message):
            ao.assign(q, source, index=index)


def test_an_index_out_of_range_writes_nothing(xp, rng, hidden):
    q, values = weight(xp, rng, (3, 17, 32))
    for target in (q, ao.dequantize(q)):
        source, run = target[1, ...], target[1:, ...]
        for value, options in [
            (source, {"index": array(xp, 3)}),
            (source, {"index": array(xp, [0, -4])}),
            (run, {"start": array(xp, 2)}),
            (run, {"start": array(xp, -1)}),
        ]:
            with nullcontext() if hidden else pytest.raises(IndexError, match="out of range"):
                target = ao.assign(target, value, **options)
            assert_same(target, values, quantized=isinstance(target, ao.QuantizedArray))
