"""Awkward input that concerns ops of several kinds."""

import numpy as np
import pytest

import arrayops as ao
from arrayops_conformance.arrays import UNUSUAL_MEMORY, array, host, in_unusual_memory, normal, numpy_only
from arrayops_conformance.bounds import MATMUL, assert_dense, assert_same, relative_error
from arrayops_conformance.oracles import expected
from arrayops_conformance.weights import rounded, weight


@pytest.mark.parametrize("op", ["silu", "max", "softmax", "rms_norm"])
def test_offsets_past_32_bits(xp, rng, op):
    numpy_only(xp, "leaves the untouched pages of an array unallocated")
    x = np.zeros((3, 2**30 + 1), np.float16)[:, -33:]
    x[...] = rng.standard_normal(x.shape)
    options = {"axis": -1} if op == "max" else {}
    assert_dense(getattr(ao, op)(x, **options), expected(op, host(x), **options), "float16")


def test_a_count_past_32_bits(xp):
    numpy_only(xp, "is known to sum a broadcast array as it lies")
    x = np.broadcast_to(np.ones(1 << 10, np.float32), (2**21 + 2**10, 1 << 10))
    assert_dense(ao.sum(x), np.asarray(float(x.size)))


@pytest.mark.parametrize("stored", [(1, 67), (33, 1)], ids=str)
def test_a_broadcast_input(xp, rng, stored):
    x = xp.broadcast_to(normal(xp, rng, stored), (33, 67))
    for op in ("sigmoid", "softmax", "rms_norm"):
        assert_dense(getattr(ao, op)(x), expected(op, host(x)))
    assert_same(ao.quantize(x, "q4_0"), rounded(host(x), "q4_0"), quantized=True)


@pytest.mark.parametrize("kind", UNUSUAL_MEMORY)
def test_moving_values_from_unusual_memory(xp, rng, kind):
    values = rng.standard_normal((17, 33), np.float32)
    x = in_unusual_memory(xp, values, kind)
    for got, want in [
        (ao.take(x, array(xp, [16, -17]), axis=0), values[[16, 0]]),
        (ao.concat([x, x], axis=1), np.tile(values, 2)),
        (ao.stack([x, x]), np.stack([values] * 2)),
        (ao.tile(x, 2), np.tile(values, 2)),
        (ao.assign(array(xp, 0 * values), x, start=0), values),
        (x, values),
    ]:
        assert_same(got, want)


@pytest.mark.parametrize("kind", UNUSUAL_MEMORY)
def test_parts_in_unusual_memory(xp, rng, kind):
    codes, scales = rng.integers(0, 16, (17, 64), np.int32), rng.standard_normal((17, 2), np.float32)
    order = rng.permutation(64).astype(np.int32)
    *parts, permutation = (in_unusual_memory(xp, a, kind) for a in (codes, scales, order))
    want = (np.float32(codes - 8) * np.repeat(scales, 32, axis=1))[:, order.argsort()]
    assert_same(ao.from_parts(*parts, ao.Scheme(4, 32), permutation=permutation), want, quantized=True)


def test_integers_taken_out_of_range(xp, hidden):
    x, indices = array(xp, [[1, 2], [3, 4]], "int32"), array(xp, [1, 2, -3], "int32")
    if hidden:
        assert_same(ao.take(x, indices, axis=0), [[3, 4], [0, 0], [0, 0]])
    else:
        with pytest.raises(IndexError, match="out of range"):
            ao.take(x, indices, axis=0)


@pytest.mark.parametrize("m", [1, 50])
def test_operands_past_float16_give_what_is_right_or_not_finite(xp, rng, m):
    (q, values), rows = weight(xp, rng, (17, 1040)), rng.standard_normal((m, 1040), np.float32)
    rows[:, 7] = 1e5
    got, want = host(ao.matmul(array(xp, rows), q.mT, precision="float16")), rows @ values.mT
    finite = np.isfinite(got)
    assert relative_error(got[finite], want[finite], "float32") <= MATMUL["float16"]["float32"]
