"""Products of dense and packed operands, and the fused activation."""

import pickle
from functools import partial
from itertools import product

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
from arrayops_conformance.bounds import MATMUL, assert_close, assert_product, assert_same
from arrayops_conformance.oracles import MAPS, expected
from arrayops_conformance.weights import weight

ROWS = (1, 2, 7, 50)


def in_both_orders(xp, values, dtype):
    return array(xp, values, dtype), xp.matrix_transpose(array(xp, values.mT.copy(), dtype))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("k", "n"), [(1, 1), (33, 17), (1040, 96), (70, 1100), (257, 3)])
def test_either_memory_order(xp, rng, k, n, dtype):
    for w in in_both_orders(xp, rng.standard_normal((k, n)), dtype):
        for m in ROWS:
            for x in in_both_orders(xp, rng.standard_normal((m, k)), dtype):
                got = ao.matmul(x, w)
                assert got.dtype == x.dtype
                assert_product(got, host(x), host(w), dtype=dtype)


@pytest.mark.parametrize(("k", "n"), [(33, 17), (1040, 96)])
@pytest.mark.parametrize("kind", UNUSUAL_MEMORY)
def test_a_weight_in_unusual_memory(xp, rng, kind, k, n):
    values = rng.standard_normal((k, n), np.float32)
    w = in_unusual_memory(xp, values, kind)
    for m in (1, 50):
        x = normal(xp, rng, (m, k))
        assert_product(ao.matmul(x, w), host(x), host(values))
    assert_same(ao.pack(w), values, quantized=True)
    assert_same(w, values)


@pytest.mark.parametrize("stored", [(1, 17), (33, 1), (1, 1)], ids=str)
def test_a_broadcast_weight(xp, rng, stored):
    w = xp.broadcast_to(normal(xp, rng, stored), (33, 17))
    for m in (1, 50):
        x = normal(xp, rng, (m, 33))
        assert_product(ao.matmul(x, w), host(x), host(w))
    assert_same(ao.pack(w), host(w), quantized=True)


@pytest.mark.parametrize("m", [1, 50])
def test_the_longest_rows_of_equal_terms(xp, m):
    x = array(xp, np.full((m, 32768), 1.1), "float32")
    for w in in_both_orders(xp, np.full((32768, 17), 1.3), "float32"):
        assert_product(ao.matmul(x, w), host(x), host(w))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(("rows", "length"), [(1, 1), (3, 67), (3, 300), (70, 70)])
def test_attention_over_part_of_a_cache(xp, rng, rows, length, dtype):
    q, cache = normal(xp, rng, (2, 3, rows, 64), dtype), normal(xp, rng, (3, 320, 64), dtype)[:, :length, :]
    scores = ao.matmul(q, cache.mT, scale=0.125)
    assert_product(scores, host(q), host(cache).mT, scale=0.125, dtype=dtype)
    assert_product(ao.matmul(scores, cache), host(scores), host(cache), dtype=dtype)


@pytest.mark.parametrize("m", [1, 50])
def test_what_lies_beside_an_operand_is_not_read_into_the_result(xp, rng, m):
    def among_nans(values):
        rows, columns = values.shape
        framed = np.pad(values, ((0, 40), (0, 40)), constant_values=np.nan)
        return [x[:rows, :columns] for x in in_both_orders(xp, framed, "float32")]

    for x in among_nans(rng.standard_normal((m, 37))):
        for w in among_nans(rng.standard_normal((37, 21))):
            assert_product(ao.matmul(x, w), host(x), host(w))


@pytest.mark.parametrize("m", [1, 50])
def test_an_infinite_weight_spoils_only_its_column(xp, m):
    values, want = np.ones((37, 21)), np.full((m, 21), 37.0)
    values[36, 20] = want[:, 20] = np.inf
    for w in in_both_orders(xp, values, "float32"):
        for right in (w, ao.pack(w)):
            assert_same(ao.matmul(array(xp, np.ones((m, 37)), "float32"), right), want)


@pytest.mark.parametrize(("left", "right"), list(product(["int8", "uint8"], repeat=2)))
@pytest.mark.parametrize(("k", "n"), [(1, 1), (33, 17), (4100, 70)])
def test_bytes_multiply_exactly(xp, rng, k, n, left, right):
    def extremes(shape, dtype):
        info = np.iinfo(dtype)
        values = rng.integers(info.min, info.max, shape, endpoint=True)
        values[0], values[-1] = info.max, info.min
        return values

    for w in in_both_orders(xp, extremes((n, k), right).T, right):
        for m in ROWS:
            x = array(xp, extremes((m, k), left), left)
            got = ao.matmul(x, w, dtype=xp.int32)
            assert got.dtype == xp.int32
            assert_same(got, host(x) @ host(w))
        wrapped = (host(x) @ host(w)).astype(np.int64).astype(np.result_type(left, right))
        assert_same(ao.matmul(x, w), wrapped)


ACTIVATIONS = [
    *((op, {}) for op in MAPS),
    ("gelu", {"approximate": True}),
    ("leaky_relu", {"negative_slope": 2}),
]


@pytest.mark.parametrize(("op", "options"), ACTIVATIONS)
def test_the_activation_follows_scale_and_bias(xp, rng, op, options):
    (q, values), x, bias = weight(xp, rng, (70, 64)), normal(xp, rng, (7, 64)), normal(xp, rng, 70)
    activation = partial(getattr(ao, op), **options) if options else getattr(ao, op)
    want = expected(op, 3 * host(x) @ values.mT + host(bias), **options)
    for w in (q.mT, ao.dequantize(q).mT):
        assert_close(
            ao.matmul(x, w, scale=3, bias=bias, activation=activation), want, MATMUL["full"]["float32"]
        )


def test_the_activation_comes_before_the_rounding(xp):
    x = array(xp, [[300, 300]], "float16")
    got = ao.matmul(x, -x.mT, activation=partial(ao.leaky_relu, negative_slope=0.01))
    assert_same(got, [[-1800]])


@pytest.mark.parametrize("activation", [abs, ao.softmax, "relu", partial(ao.relu, slope=1)])
def test_other_activations_are_refused(xp, rng, activation):
    with pytest.raises(TypeError, match=r"activation|slope"):
        ao.matmul(normal(xp, rng, (2, 2)), normal(xp, rng, (2, 2)), activation=activation)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(1, 1), (33, 17), (1040, 96), (2, 70, 130), (0, 3), (3, 0)])
def test_pack_changes_no_value(xp, rng, shape, dtype):
    b = normal(xp, rng, shape, dtype)
    packed = ao.pack(b)
    assert packed.dtype == dtype_of(xp, dtype)
    for copy in (packed, pickle.loads(pickle.dumps(packed)), ao.pack(packed)):
        assert_same(copy, host(b), quantized=True)
    for m in ROWS:
        x = normal(xp, rng, (m, shape[-2]), dtype)
        assert_product(ao.matmul(x, packed), host(x), host(b), dtype=dtype)


def test_a_packed_array_acts_like_any_quantized_one(xp, rng):
    b, x = normal(xp, rng, (3, 37, 50)), normal(xp, rng, (2, 37))
    packed, values = ao.pack(b), host(b)
    assert_same(packed[1, :, 3:40], values[1, :, 3:40], quantized=True)
    assert_same(ao.concat([packed, packed], axis=2), np.concat([values, values], axis=2), quantized=True)
    assert_same(ao.take(packed, array(xp, [49, 0]), axis=2), values[..., [49, 0]])
    assert_product(ao.matmul(x, packed, index=2, precision="int8"), host(x), values[2])
    assert_product(ao.matmul(packed.mT, x.mT), values.mT, host(x).mT)


def test_pack_refusals(xp, rng):
    with pytest.raises(ValueError, match="2 dimensions"):
        ao.pack(normal(xp, rng, 3))
    with pytest.raises(TypeError, match="int32"):
        ao.pack(array(xp, [[1]], "int32"))
