"""Quantized arrays whose stored columns are in another order, which may differ from matrix to matrix."""

import pickle

import numpy as np
import pytest

import arrayops as ao
from arrayops_conformance.arrays import array, host, normal
from arrayops_conformance.bounds import assert_close, assert_product, assert_same
from arrayops_conformance.schemes import from_parts


def permuted(xp, rng, shape, order=True):
    q, values = from_parts(xp, rng, "real table", shape, permuted=order)
    assert_close(q, values, 2e-7)
    return q, host(q)


@pytest.mark.parametrize("rows", [(), (2,), (2, 1, 3)], ids=str)
@pytest.mark.parametrize("batch", [(), (3,)], ids=str)
def test_products_on_either_side_and_axis(xp, rng, batch, rows):
    stored, values = permuted(xp, rng, (*batch, 17, 70))
    for q, w in ((stored.mT, values.mT), (stored, values)):
        x, bias = normal(xp, rng, (*rows, w.shape[-2])), normal(xp, rng, w.shape[-1:])
        assert_product(ao.matmul(x, q, scale=2, bias=bias), host(x), w, scale=2, bias=host(bias))
        assert_close(ao.matmul(x, q, activation=ao.relu), np.maximum(host(x) @ w, 0), 1e-5)
        x = x.mT if rows else x
        assert_product(ao.matmul(q.mT, x), w.mT, host(x))


def test_an_index_brings_the_order_of_its_matrix(xp, rng, hidden):
    (q, values), x = permuted(xp, rng, (3, 17, 70)), normal(xp, rng, (4, 1, 1, 70))
    for index in (-1, np.array(1), rng.integers(-3, 3, (4, 2))):
        got = ao.matmul(x, q.mT, index=index if isinstance(index, int) else array(xp, index))
        assert_product(got, host(x), values[index].mT)
    if hidden:
        assert np.isnan(host(ao.matmul(x, q.mT, index=array(xp, 3)))).all()
    else:
        with pytest.raises(IndexError, match="3"):
            ao.matmul(x, q.mT, index=array(xp, 3))


def test_indexing_and_pickling(xp, rng):
    (q, values), rows = permuted(xp, rng, (3, 20, 70)), np.array([[2, 0], [1, 1]])
    for key in (1, (slice(None), slice(3, 19, 2)), (slice(1, 3), slice(16, None))):
        assert_same(q[key], values[key], quantized=True)
    assert_same(q[1, :, 5:9], values[1, :, 5:9])
    for source, dense in ((q, values), (q.mT, values.mT)):
        assert_same(pickle.loads(pickle.dumps(source)), dense, quantized=True)
        for axis in range(3):
            got = ao.take(source, array(xp, rows), axis=axis)
            assert_same(got, np.take(dense, rows, axis), quantized=axis == 0)
    assert q.nbytes == from_parts(xp, rng, "real table", q.shape)[0].nbytes + 3 * 70 * 4


def test_joining(xp, rng):
    order = rng.permutation(128)
    (a, first), (b, second) = (permuted(xp, rng, (2, 5, 128), order) for _ in range(2))
    c, third = permuted(xp, rng, (2, 5, 128))
    assert_same(ao.concat([a, b], axis=1), np.concatenate([first, second], 1), quantized=True)
    for axis in (0, 2):
        assert_same(ao.concat([a, c], axis=axis), np.concatenate([first, third], axis), quantized=True)
    first[0, 1:3] = second[1, :2]
    a = ao.assign(a, b[1, :2], index=(0, slice(1, 3)))
    first[1] = third[0]
    a = ao.assign(a, c[0], index=1)
    assert_same(a, first, quantized=True)
    first[:1] = third[1:]
    assert_same(ao.assign(a, c[1:], start=array(xp, 0)), first, quantized=True)


def test_rows_in_different_orders_do_not_mix(xp, rng, traced):
    (a, _), (b, _) = (permuted(xp, rng, (5, 70)) for _ in range(2))
    for join in (lambda: ao.assign(a, b[:2], index=slice(3, 5)), lambda: ao.concat([a, b])):
        if traced:
            assert np.isnan(host(join())[-2:]).all()
        else:
            with pytest.raises(ValueError, match=r"permuted differently.*dequantize"):
                join()
    with pytest.raises(ValueError, match="with and without"):
        ao.concat([a, from_parts(xp, rng, "real table", (5, 70))[0]])
