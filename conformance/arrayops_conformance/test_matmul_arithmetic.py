"""Values on which narrow accumulators and careless rounding go wrong."""

import numpy as np
import pytest

import arrayops as ao
from arrayops_conformance.arrays import array, flushes, host, normal, without_subnormals
from arrayops_conformance.bounds import assert_product, assert_same
from arrayops_conformance.weights import weight


@pytest.fixture(params=[(1, 1, 32), (2, 17, 33), (50, 96, 1040)], ids=["small", "past-an-edge", "large"])
def sizes(request):
    return request.param


def rows(count, k, first):
    """Rows that begin with `first` and go on with zeros."""
    return np.tile(np.pad(np.array(first, float), (0, k - len(first))), (count, 1))


@pytest.mark.parametrize("precision", ["full", "float16"])
def test_float16_accumulates_and_scales_in_float32(xp, sizes, precision):
    m, n, k = sizes
    x, w = (array(xp, rows(count, k, [300, 300]), "float16") for count in (m, n))
    opposed = array(xp, rows(m, k, [300, -300]), "float16")
    for other in (w, ao.quantize(w, "q4_0")):
        assert_same(ao.matmul(opposed, other.mT, precision=precision), np.zeros((m, n)))
        assert_same(ao.matmul(x, other.mT, scale=1 / 100, precision=precision), np.full((m, n), 1800))


def test_a_result_past_float16_is_infinite_without_a_warning(xp):
    x = array(xp, rows(1, 32, [300, 300]), "float16")
    for w in (x, ao.quantize(x, "q4_0")):
        assert_same(ao.matmul(x, w.mT), [[np.inf]])


def test_float32_keeps_all_its_bits(xp, sizes):
    m, n, _ = sizes
    x, identity = array(xp, np.full((m, n), 1 + 2**-12), "float32"), array(xp, np.eye(n), "float32")
    for w in (identity, ao.quantize(identity, "q4_0")):
        assert_same(ao.matmul(x, w.mT), host(x))


def test_activations_are_not_rounded_unasked(xp, sizes):
    m, n, k = sizes
    q = ao.quantize(array(xp, rows(n, k, [0] + [1] * 31), "float32"), "q4_0")
    assert_same(ao.matmul(array(xp, rows(m, k, [1000] + [1] * 31), "float32"), q.mT), np.full((m, n), 31))


@pytest.mark.parametrize("precision", ["full", "int8"])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_spoils_only_its_row(xp, rng, sizes, bad, precision):
    m, n, k = sizes
    (q, _), clean = weight(xp, rng, (n, k)), rng.standard_normal((m, k), np.float32)
    want = host(ao.matmul(array(xp, clean), q.mT, precision=precision))
    for column in (0, k // 2, k - 1):
        x = clean.copy()
        x[-1, column] = bad
        got = host(ao.matmul(array(xp, x), q.mT, precision=precision))
        assert not np.isfinite(got[-1]).any()
        np.testing.assert_array_equal(got[:-1], want[:-1])


def test_large_block_sums_against_offsets(xp, rng, sizes):
    m, n, k = sizes
    (q, values), x = weight(xp, rng, (n, k), "q4_1"), array(xp, np.full((m, k), 3000), "float32")
    assert_product(ao.matmul(x, q.mT, precision="int8"), host(x), values.mT, precision="int8")


@pytest.mark.parametrize("format", ["q5_1", "q2_k", "q4_k", "q5_k"])
def test_large_block_sums_against_the_offsets_of_other_formats(xp, rng, format):
    (q, values), x = weight(xp, rng, (17, 512), format), array(xp, np.full((1, 512), 3000), "float32")
    assert_product(ao.matmul(x, q.mT, precision="int8"), host(x), values.mT, precision="int8")


@pytest.mark.parametrize("precision", ["full", "int8"])
def test_extreme_8_bit_codes_do_not_saturate(xp, rng, sizes, precision):
    m, n, _ = sizes
    codes, x = rng.choice([-128, -127, 127], (n, 32)).astype(np.int8), rng.choice([-127, 127], (m, 32))
    codes[0], x[0] = -128, -127
    blocks = np.concatenate([np.ones((n, 1), np.float16).view(np.uint8), codes.view(np.uint8)], axis=1)
    q = ao.from_bytes(array(xp, blocks), "q8_0", (n, 32))
    got = host(ao.matmul(array(xp, x, "float32"), q.mT, precision=precision))
    np.testing.assert_array_equal(np.rint(got), x @ codes.T.astype(int))


@pytest.mark.parametrize("precision", ["full", "int8"])
@pytest.mark.parametrize("size", [0, 1e-35, 1e-10, 1e10, 1e35])
def test_activations_at_any_scale(xp, rng, sizes, size, precision):
    m, n, k = sizes
    (q, values), x = weight(xp, rng, (n + 16, k)), array(xp, size * rng.standard_normal((m, k)), "float32")
    x = without_subnormals(xp, x) if flushes(xp, ao.matmul, x, q.mT) else x
    assert_product(ao.matmul(x, q.mT, precision=precision), host(x), values.mT, precision=precision)


@pytest.mark.parametrize("precision", ["full", "int8"])
def test_blocks_of_zeros_between_blocks_of_any_size(xp, rng, precision):
    q, values = weight(xp, rng, (96, 256))
    x = array(xp, rng.standard_normal((2, 256)) * np.repeat([1, 0, 1e-30, 1, 1e-8, 0, 1, 0], 32), "float32")
    assert_product(ao.matmul(x, q.mT, precision=precision), host(x), values.mT, precision=precision)


@pytest.mark.parametrize("m", [1, 50])
@pytest.mark.parametrize("precision", ["full", "int8"])
def test_the_longest_rows(xp, rng, precision, m):
    (q, values), x = weight(xp, rng, (17, 32768)), normal(xp, rng, (m, 32768))
    assert_product(ao.matmul(x, q.mT, precision=precision), host(x), values.mT, precision=precision)


@pytest.mark.parametrize("m", [1, 50])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_longest_rows_of_narrow_floats(xp, rng, dtype, m):
    (q, values), x = weight(xp, rng, (17, 32768)), normal(xp, rng, (m, 32768), dtype)
    dense = array(xp, values.mT, dtype)
    assert_product(ao.matmul(x, q.mT), host(x), values.mT, dtype=dtype)
    assert_product(ao.matmul(x, dense), host(x), host(dense), dtype=dtype)


@pytest.mark.parametrize("m", [1, 50])
def test_the_longest_rows_of_equal_terms(xp, m):
    """Their rounding errors all lean one way, and for these values as far as any."""
    q = ao.quantize(array(xp, np.full((17, 32768), 1.4), "float32"), "q4_0")
    x = array(xp, np.full((m, 32768), 1.34), "float32")
    assert_product(ao.matmul(x, q.mT), host(x), host(q).mT)


@pytest.mark.parametrize("m", [1, 50])
def test_the_largest_float32_and_the_least_nan(xp, m):
    """Neither survives a careless cut to 16 bits."""
    values = np.zeros((m + 1, 32), np.float32)
    values[:m, 0], values[m:, 1] = np.finfo(np.float32).max, np.array(0x7F800001, np.uint32).view(np.float32)
    w = array(xp, rows(17, 32, [0.125, 0.125]), "float32")
    got = host(ao.matmul(array(xp, values), w.mT))
    assert np.isnan(got[m]).all()
    np.testing.assert_allclose(got[:m], float(values[0, 0]) / 8, rtol=1e-6)
