"""Shapes, dtypes and options of `matmul`."""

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
    normal,
    numpy_only,
)
from arrayops_conformance.bounds import MATMUL, assert_product, assert_same
from arrayops_conformance.weights import FORMATS, weight

KINDS = ("dense", "grouped", "ungrouped")


def operand(xp, rng, shape, kind, *, inner):
    """An array and its values. A "grouped" one has its groups along the `inner` axis of the product."""
    if kind == "dense" or len(shape) == 1:
        x = normal(xp, rng, shape)
        return x, host(x)
    if (kind == "grouped") == (inner == -1):
        return weight(xp, rng, shape)
    q, values = weight(xp, rng, (*shape[:-2], shape[-1], shape[-2]))
    return q.mT, values.mT


@pytest.mark.parametrize("precision", MATMUL)
@pytest.mark.parametrize("format", FORMATS)
def test_every_format(xp, rng, format, precision):
    (q, values), x = weight(xp, rng, (17, 512), format), normal(xp, rng, (1, 512))
    assert_product(ao.matmul(x, q.mT, precision=precision), host(x), values.mT, precision=precision)


@pytest.mark.parametrize("k", [0, 1, 33, 1040])
@pytest.mark.parametrize("n", [0, 1, 17, 96])
def test_sizes_around_the_edges(xp, rng, n, k):
    q, values = weight(xp, rng, (n, k))
    for m in (0, 1, 2, 7, 50):
        x = normal(xp, rng, (m, k))
        assert_product(ao.matmul(x, q.mT), host(x), values.mT)
        assert_product(q @ x.mT, values, host(x).mT)


def test_the_operator_with_a_dense_left_operand(xp, rng):
    (q, values), x = weight(xp, rng, (17, 64)), normal(xp, rng, (2, 64))
    if xp.__name__ == "array_api_strict":
        pytest.skip("array_api_strict's operators raise instead of deferring to the other operand")
    assert_product(x @ q.mT, host(x), values.mT)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((33,), (33,)),
        ((33,), (33, 17)),
        ((17, 33), (33,)),
        ((33,), (2, 33, 17)),
        ((2, 17, 33), (33,)),
        ((2, 5, 33), (33, 17)),
        ((5, 33), (2, 33, 17)),
        ((2, 5, 33), (2, 33, 17)),
        ((2, 1, 5, 33), (3, 33, 17)),
        ((3, 1, 33), (2, 1, 33, 1)),
        ((0, 5, 33), (1, 33, 17)),
        ((5, 33), (0, 33, 17)),
        ((2, 5, 0), (0, 17)),
    ],
    ids=str,
)
@pytest.mark.parametrize("second", KINDS)
@pytest.mark.parametrize("first", KINDS)
def test_vectors_and_batches_of_every_kind(xp, rng, first, second, left, right):
    (x1, a), (x2, b) = operand(xp, rng, left, first, inner=-1), operand(xp, rng, right, second, inner=-2)
    assert_product(ao.matmul(x1, x2), a, b)
    bias = normal(xp, rng, np.shape(a @ b))
    assert_product(ao.matmul(x1, x2, scale=-0.5, bias=bias), a, b, scale=-0.5, bias=host(bias))


def test_a_large_contraction_over_the_ungrouped_axis(xp, rng):
    (q, values), x = weight(xp, rng, (1100, 1024)), normal(xp, rng, (3, 1100))
    assert_product(ao.matmul(x, q), host(x), values)
    assert_product(ao.matmul(q.mT, x.mT), values.mT, host(x).mT)


@pytest.mark.parametrize("precision", MATMUL)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", KINDS)
def test_the_result_has_the_dense_dtype(xp, rng, kind, dtype, precision):
    w, values = operand(xp, rng, (1040, 17), kind, inner=-2)
    if kind == "dense":
        w = array(xp, values, dtype)
    for m in (1, 50):
        x = normal(xp, rng, (m, 1040), dtype)
        got = ao.matmul(x, w, precision=precision)
        assert got.dtype == x.dtype
        assert_product(got, host(x), host(w), dtype=dtype, precision=precision)


@pytest.mark.parametrize("result", FLOATS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_dtype_chooses_the_result(xp, rng, dtype, result):
    (q, values), x = weight(xp, rng, (17, 64)), normal(xp, rng, (2, 64), dtype)
    for w in (q, ao.dequantize(q)):
        got = ao.matmul(x, w.mT, dtype=dtype_of(xp, result))
        assert got.dtype == dtype_of(xp, result)
        assert_product(got, host(x), values.mT, dtype=result)


@pytest.mark.parametrize(
    ("first", "second", "result"),
    [
        ("float16", "bfloat16", "float32"),
        ("float16", "float32", "float32"),
        ("float32", "float64", "float64"),
    ],
)
def test_promotion(xp, rng, first, second, result):
    x1, x2 = normal(xp, rng, (2, 32), first), normal(xp, rng, (32, 3), second)
    assert ao.matmul(x1, x2).dtype == dtype_of(xp, result)
    assert (ao.quantize(x1, "q8_0") @ ao.quantize(x2, "q8_0", axis=0)).dtype == dtype_of(xp, result)
    assert (ao.quantize(x1, "q8_0") @ x2).dtype == x2.dtype


def test_int8_operands_accumulate_in_a_wider_dtype(xp, rng):
    a, b = rng.integers(-128, 128, (3, 1040)), rng.integers(-128, 128, (1040, 17))
    got = ao.matmul(array(xp, a, "int8"), array(xp, b, "int8"), scale=2, bias=1, dtype=xp.int32)
    assert got.dtype == xp.int32
    assert_same(got, 2 * (a @ b) + 1)


@pytest.mark.parametrize("dtype", [*FLOATS, "int32"])
@pytest.mark.parametrize("kind", KINDS)
def test_scale_and_bias_of_any_real_dtype(xp, rng, kind, dtype):
    (w, values), x = operand(xp, rng, (33, 17), kind, inner=-2), normal(xp, rng, (2, 5, 33))
    for shape in [(), (17,), (5, 1), (2, 1, 17)]:
        bias = array(xp, 4 * rng.standard_normal(shape), dtype)
        got = ao.matmul(x, w, scale=array(xp, 3, dtype), bias=bias)
        assert got.dtype == xp.float32
        assert_product(got, host(x), values, scale=3, bias=host(bias))


@pytest.mark.parametrize("dtype", [*FLOATS, "int8", "uint64"])
@pytest.mark.parametrize("kind", KINDS)
def test_numpy_scalars_count_as_numbers(xp, rng, kind, dtype):
    (w, values), x = operand(xp, rng, (33, 17), kind, inner=-2), normal(xp, rng, (2, 33))
    number = host_dtype(dtype).type(3)
    assert_product(ao.matmul(x, w, scale=number, bias=number), host(x), values, scale=3, bias=3)


def test_numbers_are_read_on_every_call(xp, rng):
    (q, values), x = weight(xp, rng, (3, 17, 32)), normal(xp, rng, (2, 32))
    for i, number in enumerate((0.0, 2.5, -1.0)):
        got = ao.matmul(x, q.mT, scale=number, bias=i, index=i)
        assert_product(got, host(x), values[i].mT, scale=number, bias=i)


def test_a_quantized_bias(xp, rng):
    (q, values), (bias, added), x = (
        weight(xp, rng, (32, 32)),
        weight(xp, rng, (2, 32)),
        normal(xp, rng, (2, 32)),
    )
    assert_product(ao.matmul(x, q.mT, bias=bias), host(x), values.mT, bias=added)


@pytest.mark.parametrize("index", [1, -1, np.int8(2), np.array(-3), [2, 0, 2, -1], [[0], [1]], []], ids=repr)
@pytest.mark.parametrize("stack", [(3,), (3, 1), (3, 4)], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_index_selects_from_the_stack(xp, rng, kind, stack, index):
    w, values = operand(xp, rng, (*stack, 33, 17), kind, inner=-2)
    chosen = values[np.asarray(index, int)]
    index = array(xp, index, "int32") if isinstance(index, list | np.ndarray) else index
    for shape in [(33,), (2, 33), (*chosen.shape[:-2], 1, 33), (2, *[1] * chosen.ndim, 33)]:
        x = normal(xp, rng, shape)
        assert_product(ao.matmul(x, w, index=index), host(x), chosen)
        if kind != "dense":
            x = x.mT if x.ndim > 1 else x
            assert_product(ao.matmul(w.mT, x, index=index), chosen.mT, host(x))


def test_index_selects_from_the_second_of_two_quantized_operands(xp, rng):
    (q1, a), (q2, b) = weight(xp, rng, (2, 5, 32)), weight(xp, rng, (3, 17, 32))
    assert_product(ao.matmul(q1, q2.mT, index=2), a, b[2].mT)


@pytest.mark.parametrize("precision", ["full", "int8"])
@pytest.mark.parametrize(("tokens", "dtype"), [(1, "int64"), (7, "uint8"), (100, "int32")])
def test_routing_tokens_to_experts(xp, rng, tokens, dtype, precision):
    (q, values), x = weight(xp, rng, (5, 40, 96)), normal(xp, rng, (tokens, 96))[:, None, None, :]
    routes, bias = rng.choice([0, 1, 1, 1, 4], (tokens, 2)), normal(xp, rng, (tokens, 2, 1, 40))
    got = ao.matmul(x, q.mT, index=array(xp, routes, dtype), bias=bias, precision=precision)
    assert got.shape == (tokens, 2, 1, 40)
    assert_product(got, host(x), values[routes].mT, bias=host(bias), precision=precision)


@pytest.mark.parametrize("bad", [3, -4, 2**32, -(2**63)])
@pytest.mark.parametrize("kind", KINDS)
def test_index_out_of_range(xp, rng, hidden, kind, bad):
    (w, _), dtype = operand(xp, rng, (3, 33, 17), kind, inner=-2), "int64" if abs(bad) > 2**31 else "int32"
    for m in (0, 1, 50):
        x, indices = normal(xp, rng, (m, 33)), [array(xp, bad, dtype), array(xp, [0, bad, 1], dtype)]
        for index in [bad] if hidden else [bad, *indices]:
            with pytest.raises(IndexError, match=f"{bad} is out of range"):
                ao.matmul(x, w, index=index)
        if hidden:
            alone, among = (np.isnan(host(ao.matmul(x, w, index=index))) for index in indices)
            assert alone.all()
            assert among.sum(axis=(1, 2)).tolist() == [0, m * 17, 0]


def test_an_index_past_int64_does_not_wrap(xp, rng, hidden):
    q, _ = weight(xp, rng, (3, 17, 32))
    for index in (2**64, np.uint64(2**64 - 1), *([] if hidden else [array(xp, [2**64 - 1], "uint64")])):
        with pytest.raises(IndexError, match="out of range"):
            ao.matmul(normal(xp, rng, (1, 32)), q.mT, index=index)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (2, 17, 33), (50, 96, 1040)])
@pytest.mark.parametrize("kind", UNUSUAL_MEMORY)
def test_inputs_in_unusual_memory(xp, rng, kind, m, n, k):
    q, values = weight(xp, rng, (2, n, k))
    originals = (
        rng.standard_normal((m, k), np.float32),
        rng.standard_normal((m, n), np.float32),
        np.array([1, 0, 1]),
    )
    x, bias, index = inputs = [in_unusual_memory(xp, original, kind) for original in originals]
    for w in (q.mT, ao.dequantize(q).mT):
        got = ao.matmul(x, w, bias=bias, index=index)
        assert got.dtype == xp.float32
        assert_product(got, host(x), values[originals[2]].mT, bias=host(bias))
    for after, original in zip(inputs, originals, strict=True):
        assert_same(after, original)


@pytest.mark.parametrize("stored", [(1, 1, 33), (3, 50, 1), (1, 1, 1)], ids=str)
def test_broadcast_inputs(xp, rng, stored):
    (q, values), x = weight(xp, rng, (2, 17, 33)), xp.broadcast_to(normal(xp, rng, stored), (3, 50, 33))
    index = xp.broadcast_to(array(xp, 1), (3,))
    assert_product(ao.matmul(x, q.mT, index=index), host(x), values[1].mT)


def test_views_of_a_weight(xp, rng):
    (q, values), x = weight(xp, rng, (4, 50, 64)), normal(xp, rng, (2, 64))
    for key in (np.s_[::-1], np.s_[::2, 16:33], np.s_[1, 3:40:2], np.s_[:, None, :17]):
        assert_product(ao.matmul(x, q[key].mT), host(x), values[key].mT)


def test_offsets_past_32_bits(xp, rng):
    numpy_only(xp, "leaves the untouched pages of an array unallocated")
    (q, values), rows = weight(xp, rng, (17, 32)), rng.standard_normal((3, 32)).astype(np.float16)
    x = np.zeros((3, 2**30 + 1), np.float16)[:, -32:]
    x[...] = rows
    assert_product(x @ q.mT, host(rows), values.mT, dtype="float16")


@pytest.mark.parametrize("kind", KINDS)
def test_inner_sizes_that_differ(xp, rng, kind):
    w, _ = operand(xp, rng, (17, 32), kind, inner=-2)
    with pytest.raises(ValueError, match=r"\(2, 32\) and \(17, 32\).*\.mT"):
        ao.matmul(normal(xp, rng, (2, 32)), w)
    with pytest.raises(ValueError, match=r"(?m)\(2, 5\) and \(17, 32\) differ$"):
        ao.matmul(normal(xp, rng, (2, 5)), w)


def test_bad_arguments(xp, rng):
    q, x = weight(xp, rng, (3, 17, 32))[0].mT, normal(xp, rng, (2, 32))
    for x1, x2, options, error, message in [
        (x, q, {"precision": "int4"}, ValueError, "precision"),
        (x, q, {"dtype": xp.int32}, TypeError, "dtype"),
        (x, q, {"scale": xp.ones(2)}, ValueError, "scale"),
        (x, q, {"scale": 1j}, TypeError, "scale|complex"),
        (x, q, {"bias": xp.ones(16)}, ValueError, "bias"),
        (x, q, {"bias": xp.ones((1, 3, 2, 17))}, ValueError, "bias"),
        (x, q, {"index": 1.0}, TypeError, "index"),
        (x, q, {"index": True}, TypeError, "index"),
        (x, q, {"index": xp.ones(2)}, TypeError, "index"),
        (x, q[0], {"index": 0}, ValueError, "stack"),
        (xp.ones((2, 2, 32)), q, {}, ValueError, "broadcast"),
        (xp.ones(()), q, {}, ValueError, "1 dimension"),
        (xp.ones((2, 32), dtype=xp.int32), q, {}, TypeError, "int32"),
    ]:
        with pytest.raises(error, match=message):
            ao.matmul(x1, x2, **options)
