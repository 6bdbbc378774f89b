"""`stack`, `split` and `tile`, and rows that move at every offset."""

import array_api_compat
import numpy as np
import pytest

import arrayops as ao
from arrayops_conformance.arrays import array, dtype_of, host, normal, numpy_only, only_if_asked
from arrayops_conformance.bounds import assert_product, assert_same
from arrayops_conformance.schemes import from_parts
from arrayops_conformance.weights import weight


@pytest.fixture(autouse=True)
def _one_mode_of_jax(request, xp, traced):
    if array_api_compat.is_jax_namespace(xp) and not traced:
        only_if_asked(request, "eager JAX compiles each step of what `jit` tests")


@pytest.mark.parametrize("axis", [0, 1, 2, -2, -4])
def test_stack_keeps_the_values(xp, rng, axis):
    qs, values = zip(*(weight(xp, rng, (2, 17, 32)) for _ in range(3)), strict=True)
    assert_same(ao.stack(qs, axis=axis), np.stack(values, axis), quantized=True)
    assert_same(ao.stack([ao.dequantize(q) for q in qs], axis=axis), np.stack(values, axis))
    if axis % 4 < 2:
        assert_same(ao.stack([q.mT for q in qs], axis=axis), np.stack(values, axis).mT, quantized=True)


def test_stack_promotes(xp, rng):
    xs = [normal(xp, rng, (2, 32), "float16"), normal(xp, rng, (2, 32), "bfloat16")]
    assert (
        ao.stack(xs).dtype == ao.stack([ao.quantize(x, "q4_0") for x in xs]).dtype == dtype_of(xp, "float32")
    )


def test_stack_refusals(xp, rng):
    q = weight(xp, rng, (32, 32))[0]
    for xs, axis, error, message in [
        ([q, weight(xp, rng, (32, 32), "q8_0")[0]], 0, ValueError, "stack cannot mix q4_0 and q8_0"),
        ([q, ao.dequantize(q)], 0, ValueError, "q4_0 and dense: `dequantize`"),
        ([q, q[:5]], 0, ValueError, r"one shape.*\(5, 32\)"),
        ([q, q], -1, ValueError, "dequantize"),
        ([q.mT, q.mT], 1, ValueError, "dequantize"),
        ([q, q], 3, ValueError, "axis 3"),
        ([], 0, TypeError, "at least one"),
    ]:
        with pytest.raises(error, match=message):
            ao.stack(xs, axis=axis)


@pytest.mark.parametrize(
    ("axis", "parts"),
    [(0, 2), (0, [1, 1, 9]), (1, 5), (1, [16, 21, -1]), (-2, []), (2, 1), (2, [32, 32, 64]), (-1, [0, 99])],
    ids=str,
)
def test_split_keeps_the_values(xp, rng, axis, parts):
    q, values = weight(xp, rng, (2, 35, 70))
    wanted = np.split(values, parts, axis)
    for x, along, turn in ((q, axis, False), (q.mT, (0, 2, 1)[axis], True), (ao.dequantize(q), axis, False)):
        for got, want in zip(ao.split(x, parts, axis=along), wanted, strict=True):
            assert_same(got, want.mT if turn else want, quantized=isinstance(x, ao.QuantizedArray))


def test_split_refusals(xp, rng):
    q = weight(xp, rng, (6, 64))[0]
    for x, parts, axis, error, message in [
        (q, 4, 0, ValueError, "size 6.*4 equal"),
        (q, 0, 0, ValueError, "0 equal"),
        (q, [4, 2], 0, ValueError, "in order"),
        (q, 2.0, 0, TypeError, "integer"),
        (q, [1.5], 0, TypeError, "integers"),
        (q, 2, 2, ValueError, "axis 2"),
        (q, 4, 1, ValueError, "multiples of 32.*dequantize"),
        (from_parts(xp, rng, "int8 rows", (2, 256))[0], 2, 1, ValueError, "each row.*dequantize"),
        (from_parts(xp, rng, "zeros", (2, 256), permuted=True)[0], 2, 1, ValueError, "permuted.*dequantize"),
    ]:
        with pytest.raises(error, match=message):
            ao.split(x, parts, axis=axis)


@pytest.mark.parametrize(
    "reps", [(), 1, 2, (3, 1), (2, 1, 1), (2, 1, 2, 2), (1, 1, 1, 1), (0, 1), (2, 0)], ids=str
)
def test_tile_keeps_the_values(xp, rng, reps):
    q, values = weight(xp, rng, (2, 5, 32))
    assert_same(ao.tile(q, reps), np.tile(values, reps), quantized=True)
    assert_same(ao.tile(q.mT, reps), np.tile(values.mT, reps), quantized=True)
    assert_same(ao.tile(ao.dequantize(q), reps), np.tile(values, reps))


def test_tile_refusals(xp, rng):
    q = weight(xp, rng, (2, 33))[0]
    for reps, error, message in [
        (2, ValueError, "dequantize"),
        (-1, ValueError, "negative"),
        (1.0, TypeError, "reps"),
    ]:
        with pytest.raises(error, match=message):
            ao.tile(q, reps)


def test_new_arrays_have_memory_of_their_own(xp, rng):
    (q, values), (other, _) = weight(xp, rng, (16, 32)), weight(xp, rng, (16, 32))
    for result in (ao.tile(q, 1), ao.concat([q]), ao.stack([q])):
        ao.assign(result, other)
        assert_same(q, values, quantized=True)


def test_permuted_columns_stay_with_their_rows(xp, rng):
    (a, first), (b, second) = (from_parts(xp, rng, "zeros", (5, 128), permuted=True) for _ in range(2))
    a_values, b_values = host(a), host(b)
    np.testing.assert_allclose([a_values, b_values], [first, second], atol=1e-6)
    assert_same(ao.stack([a, b]), np.stack([a_values, b_values]), quantized=True)
    assert_same(ao.stack([a, a], axis=1), np.stack([a_values] * 2, 1), quantized=True)
    assert_same(ao.tile(a, (2, 3, 2)), np.tile(a_values, (2, 3, 2)), quantized=True)
    assert_same(ao.split(a, [2])[1], a_values[2:], quantized=True)


def test_fusing_and_parting_projections(xp, rng):
    qs, values = zip(*(weight(xp, rng, (n, 256), "q4_k") for n in (40, 9, 9)), strict=True)
    fused, x = ao.concat(qs), normal(xp, rng, (2, 256))
    assert_product(ao.matmul(x, fused.mT), host(x), np.concatenate(values).T)
    assert [part.to_bytes() for part in ao.split(fused, [40, 49])] == [q.to_bytes() for q in qs]


@pytest.mark.parametrize(
    ("format", "shape"), [("q4_0", (2, 300, 4096)), ("mxfp4", (70_000, 32)), ("q6_k", (700, 2048))], ids=str
)
def test_long_runs_of_rows_move_at_every_offset(xp, rng, format, shape):
    numpy_only(xp, "moves long runs in another way than short ones")
    q, n = weight(xp, rng, shape, format)[0], shape[-2]
    rows = np.frombuffer(q.to_bytes(), np.uint8).reshape(*shape[:-1], -1)
    for offset in range(1, 17):
        assert q[..., offset:, :].to_bytes() == rows[..., offset:, :].tobytes()
        assert ao.concat(ao.split(q, [offset], axis=-2), axis=-2).to_bytes() == rows.tobytes()
        want, first = rows.copy(), (0,) * (q.ndim - 2)
        want[..., offset : n - 3, :] = rows[first][: n - 3 - offset]
        got = ao.assign(ao.tile(q, 1), q[first][: n - 3 - offset], index=np.s_[..., offset : n - 3, :])
        assert got.to_bytes() == want.tobytes()


def test_to_device_takes_a_layout(xp, rng):
    q, values = weight(xp, rng, (17, 32))
    assert_same(ao.to_device(q, layout="tiled"), values, quantized=True)
    with pytest.raises(ValueError, match=r"'rows'.*\('tiled',\)"):
        ao.to_device(q, layout="rows")
    with pytest.raises(ValueError, match="only a quantized array"):
        ao.to_device(array(xp, values, "float32"), layout="tiled")
