"""The kernels for dense arrays, on whichever instruction set this process has."""

import numpy as np
import pytest

import arrayops as ao
from arrayops._dispatch import forget_plans
from arrayops_conformance.arrays import array, host, normal
from arrayops_conformance.bounds import ULPS, assert_dense, assert_product, assert_same, ulps
from arrayops_conformance.oracles import expected
from arrayops_conformance.test_elementwise import sweep
from arrayops_kernels.cpu import fused


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("op", ["sigmoid", "tanh", "erf"])
def test_bounds_hold_with_or_without_fused_multiply_add(launched, op, dtype):
    x = sweep(dtype)
    assert ulps(getattr(ao, op)(x), expected(op, host(x)), dtype).max() <= ULPS[dtype]
    assert launched == ["Fused"]


@pytest.mark.parametrize(
    ("op", "dtype"),
    [("sum", "float16"), ("max", "bfloat16"), ("softmax", "float32"), ("logsumexp", "float64")],
)
def test_rows_whole_and_split_among_threads(rng, launched, threads, monkeypatch, op, dtype):
    monkeypatch.setattr(fused, "_MEETING", 1)
    threads(5)
    for shape in ((3, 21), (1, 300_001), (4001, 131), (37, 5003)):
        x = array(np, rng.normal(0.1, 1, shape), dtype)
        x[-1, -1] = np.nan if len(x) > 1 else 0
        for axis in (0, 1):
            assert_dense(getattr(ao, op)(x, axis=axis), expected(op, host(x), axis=axis), dtype)
    assert set(launched) == {"Fused"}


@pytest.mark.parametrize(
    ("op", "length"), [("sum", 1), ("max", 3), ("softmax", 2), ("layer_norm", 5), ("mean", 14)]
)
def test_many_short_rows(rng, launched, threads, op, length):
    threads(3)
    x = normal(np, rng, (3, 7001, length), "float16" if op == "max" else "float32")
    x[1, 5, 0] = np.nan
    options = {} if op == "layer_norm" else {"axis": -1}
    assert_dense(getattr(ao, op)(x, **options), expected(op, host(x), **options), x.dtype.name)
    assert launched == ["Fused"]


@pytest.mark.parametrize("shape", [(70, 25, 3), (1, 30_001, 4)])
def test_a_few_rows_side_by_side(rng, launched, threads, shape):
    threads(3)
    x = normal(np, rng, shape)
    assert_dense(ao.softmax(x, axis=1), expected("softmax", host(x), axis=1))
    assert launched == ["Fused"]


def test_a_long_sum_is_cut_among_threads(rng, launched, threads):
    threads(7)
    x, w = normal(np, rng, (20, 9001)), normal(np, rng, (9001, 50))
    assert_product(ao.matmul(x, w, scale=0.5), host(x), host(w), scale=0.5)
    assert launched == ["Matmul"]


def test_many_short_runs(rng, launched, threads):
    x, y = normal(np, rng, (2, 9001, 20))[:, 1:, :13], normal(np, rng, 13)
    for count in (1, 3):
        threads(count)
        assert_same(ao.multiply(x, y), x * y)
    assert launched == ["Fused"] * 2


@pytest.mark.parametrize(("dtype", "order"), [("float32", "C"), ("float16", "F")])
def test_thin_weights(rng, launched, tilings, threads, dtype, order):
    threads(3)
    for batch, m, k, n in (((), 1003, 7, 70), ((2,), 9, 600, 17), ((5,), 8, 1, 1)):
        x, w = normal(np, rng, (*batch, m, k), dtype), normal(np, rng, (*batch, k, n), dtype)
        w, bias = w if order == "C" else w.mT.copy().mT, normal(np, rng, (m, 1), dtype)
        assert_product(ao.matmul(x, w), host(x), host(w), dtype=dtype)
        got = ao.matmul(x, w, scale=0.5, bias=bias)
        assert_product(got, host(x), host(w), scale=0.5, bias=host(bias), dtype=dtype)
    assert (launched, tilings) == (["Matmul"] * 6, [])


def test_every_length_of_a_tail(rng, launched):
    for length in range(1, 140):
        x = normal(np, rng, (2, 160))[:, :length]
        for op in ("gelu", "layer_norm"):
            assert_dense(getattr(ao, op)(x), expected(op, host(x)))
    assert set(launched) == {"Fused"}


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_results_that_go_past_the_cache(rng, launched, monkeypatch, dtype):
    """Rows of an odd length start at every alignment."""
    monkeypatch.setattr(fused, "_UNCACHED", 0)
    x = normal(np, rng, (70, 300), dtype)[:, :297]
    assert_same(ao.relu(x), np.maximum(x, 0))
    assert launched == ["Fused"]


@pytest.mark.parametrize("order", ["C", "F", "packed"])
@pytest.mark.parametrize("rows", [1, 7, 60])
def test_products(rng, launched, threads, rows, order):
    x, w = normal(np, rng, (rows, 1031), "float16"), normal(np, rng, (1031, 1100), "float16")
    right = ao.pack(w) if order == "packed" else w.copy(order)
    for count in (1, 3, 20):
        threads(count)
        assert_product(ao.matmul(x, right, dtype=np.float32), host(x), host(w))
        assert launched[-1] == "Matmul"
        forget_plans()


def test_tall_matrices_are_cut_among_threads(rng, launched, threads):
    threads(2)
    x, w, bias = normal(np, rng, (3, 240, 70)), normal(np, rng, (3, 70, 130)), normal(np, rng, (3, 240, 1))
    assert_product(ao.matmul(x, w, bias=bias), host(x), host(w), bias=host(bias))
    assert launched == ["Matmul"]


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(("left", "right"), [("int8", "int8"), ("int8", "uint8"), ("uint8", "int8")])
def test_extreme_bytes_do_not_saturate(rng, launched, left, right, order):
    x, w = (
        rng.choice([np.iinfo(dtype).min, np.iinfo(dtype).max, 1], shape).astype(dtype)
        for dtype, shape in ((left, (60, 1031)), (right, (1031, 83)))
    )
    assert_same(ao.matmul(x, w.copy(order), dtype=np.int32), host(x) @ host(w))
    assert launched == ["Matmul"]
