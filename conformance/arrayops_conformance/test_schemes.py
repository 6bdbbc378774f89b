"""A user's own schemes: from parts and back, in products, and by rounding."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import arrayops as ao
from arrayops_conformance.arrays import array, host, normal
from arrayops_conformance.bounds import assert_close, assert_product, assert_same
from arrayops_conformance.schemes import CASES, UNEVEN, from_parts
from arrayops_conformance.weights import weight

ROUNDING = 2e-7  # Of a few float32 operations.


def again(q):
    codes, scales, scheme, zeros, offsets, permutation = q.to_parts()
    return ao.from_parts(codes, scales, scheme, zeros=zeros, offsets=offsets, permutation=permutation)


@pytest.mark.parametrize("case", CASES)
def test_values_and_products_are_those_of_the_formula(xp, rng, case):
    (q, values), x = from_parts(xp, rng, case, (2, 17, 300)), normal(xp, rng, (1, 300))
    assert (q.scheme, q.dtype) == (CASES[case].scheme, xp.float32)
    assert_close(q, values, ROUNDING)
    assert_product(ao.matmul(x, q.mT), host(x), values.mT)
    assert_same(again(q), host(q), quantized=True)
    assert again(q).nbytes == q.nbytes


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0, 3, 40), (1, 1), (3, 33)], ids=str)
@pytest.mark.parametrize("case", ["int8 rows", "small groups"])
def test_empty_and_tiny_arrays(xp, rng, case, shape):
    q, values = from_parts(xp, rng, case, shape)
    assert_close(again(q), values, ROUNDING)
    assert_same(pickle.loads(pickle.dumps(q.mT)), host(q).mT, quantized=True)


def test_scales_are_not_rounded_and_may_be_shared(xp):
    codes, third = array(xp, [[0, 1, 2, 3]] * 2, "int32"), np.float32(1 / 3)
    want = np.float32([[-2, -1, 0, 1]] * 2) * third
    for scales in (array(xp, [[third]] * 2), array(xp, [third]), array(xp, third), float(third)):
        q = ao.from_parts(codes, scales, ao.Scheme(2, 2))
        assert_same(q, want, quantized=True)
        assert q.to_parts().scales.shape == (2, 2)


def test_integer_zeros_give_exact_values(xp, rng):
    codes, zeros = rng.integers(0, 256, (3, 64)), rng.integers(0, 256, (3, 2))
    scales = rng.uniform(1, 2, (3, 2)).astype(np.float32)
    scheme = ao.Scheme(8, 32, symmetric=False)
    q = ao.from_parts(array(xp, codes), array(xp, scales), scheme, zeros=array(xp, zeros))
    assert_same(q, np.float32(codes - zeros.repeat(32, 1)) * scales.repeat(32, 1), quantized=True)


@pytest.mark.parametrize("format", ["q4_0", "q5_1", "q4_k", "mxfp4", "nvfp4", "iq2_xs"])
def test_the_parts_of_a_named_format(xp, rng, format):
    q, values = weight(xp, rng, (3, 256), format)
    assert_same(again(q), values, quantized=True)


def test_parts_with_the_scheme_of_a_format_are_that_format(xp, rng):
    q, _ = weight(xp, rng, (3, 64))
    scales = array(xp, host(q.to_parts().scales), "float16")
    assert ao.from_parts(q.to_parts().codes, scales, ao.Scheme(4, 32)).to_bytes() == q.to_bytes()


@pytest.mark.parametrize("case", ["zeros", "real table", "int8 rows", "fp8"])
def test_long_groups_take_little_memory(xp, rng, case):
    q, _ = from_parts(xp, rng, case, (32, 1024))
    assert 8 * q.nbytes <= q.size * (
        q.scheme.bits + 32 / (128 if q.scheme.group == "row" else q.scheme.group)
    )


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"codes": np.full((2, 8), 4)}, ValueError, "0 to 3, and one is 4"),
        ({"codes": np.full((2, 8), -1)}, ValueError, "one is -1"),
        ({"codes": np.ones((2, 8), np.float32)}, TypeError, "codes must be integers"),
        ({"codes": np.ones(8, int)}, ValueError, "2 dimensions"),
        ({"scales": np.ones((2, 3), np.float32)}, ValueError, r"\(2, 3\) do not broadcast to \(2, 2\)"),
        ({"scales": None}, TypeError, "scales must be"),
        ({"zeros": np.ones((2, 2), bool)}, TypeError, "zeros must be real"),
        ({"offsets": np.ones((3, 2, 2), np.float32)}, ValueError, "offsets of shape"),
        ({"permutation": np.arange(7)}, ValueError, r"shape \(8,\)"),
        ({"permutation": np.arange(8) // 2}, ValueError, "each column once"),
        ({"permutation": np.arange(1, 9)}, ValueError, "one is 8"),
        ({"scheme": "q4_0"}, TypeError, "must be a Scheme"),
        ({"scheme": ao.Scheme(2, 4, (0, 1, 5)), "codes": np.full((2, 8), 3)}, ValueError, "one is 3"),
    ],
)
def test_bad_parts(xp, traced, changes, error, message):
    if traced and ("one is" in message or "once" in message):
        pytest.skip("traced values cannot be checked")
    parts = {"codes": np.ones((2, 8), int), "scales": np.ones((2, 2), np.float32), "scheme": ao.Scheme(2, 4)}
    parts = {name: array(xp, x) if isinstance(x, np.ndarray) else x for name, x in (parts | changes).items()}
    with pytest.raises(error, match=message):
        ao.from_parts(parts.pop("codes"), parts.pop("scales"), **parts)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((0, 32), {}, "1 to 8"),
        ((9, 32), {}, "1 to 8"),
        ((4.0, 32), {}, "1 to 8"),
        ((4, 0), {}, "group must"),
        ((4, "column"), {}, "group must"),
        ((2, 32, range(5)), {}, "2 to 4 entries"),
        ((2, 32, [[0, 1]]), {}, "2 to 4 entries"),
        ((1, 32, (0, np.nan)), {}, "finite"),
        ((1, 32, (1, 1)), {}, "not all equal"),
        ((4, 32), {"scale_dtype": "int8"}, "scale_dtype"),
    ],
)
def test_bad_schemes(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        ao.Scheme(*arguments, **options)


def test_schemes_are_values():
    scheme = ao.Scheme(np.int64(2), 64, np.array([-1, 0, 0.5, 2]), scale_dtype=np.float32)
    assert {scheme, pickle.loads(pickle.dumps(scheme))} == {
        ao.Scheme(2, 64, [-1, 0, 0.5, 2], scale_dtype="float32")
    }
    assert repr(scheme) == "Scheme(2, 64, table=(-1.0, 0.0, 0.5, 2.0), scale_dtype='float32')"


def test_joining_keeps_each_scheme_apart(xp, rng):
    (a, left), (b, right) = (from_parts(xp, rng, "unsigned bytes", (3, k)) for k in (96, 50))
    assert_close(again(ao.concat([a, b], axis=1)), np.hstack([left, right]), ROUNDING)
    with pytest.raises(ValueError, match="multiples of 96"):
        ao.concat([b, a], axis=1)
    rows = from_parts(xp, rng, "int8 rows", (3, 128))[0]
    with pytest.raises(ValueError, match="scale for each row"):
        ao.concat([rows, rows], axis=1)
    tables = [ao.quantize(normal(xp, rng, (1, 32)), ao.Scheme(1, 32, (-1, top))) for top in (1, 2)]
    with pytest.raises(ValueError, match=r"cannot mix Scheme.*2\.0.*dequantize"):
        ao.concat(tables)


# Rounding


def nearest(values, levels):
    return np.take(levels, np.abs(values[..., None] - np.asarray(levels)).argmin(axis=-1))


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(
    ("bits", "group"), [(2, 16), (3, 40), (4, 128), (5, 64), (6, "row"), (7, 5), (8, "tensor")]
)
def test_integers_are_within_a_step_of_their_own_group(xp, rng, bits, group, symmetric):
    values = rng.standard_normal((2, 5, 200)) * 10 ** rng.uniform(-1, 2, (2, 1, 1)) + 3 * (not symmetric)
    scheme = ao.Scheme(bits, group, symmetric=symmetric)
    q = ao.quantize(array(xp, values, "float32"), scheme)
    assert q.scheme == scheme
    errors, size = np.abs(host(q) - values), 200 if isinstance(group, str) else group
    for start in range(0, 200, size):
        some, axes = values[..., start : start + size], (1, 2) if group == "tensor" else 2
        peak, spread = np.abs(some).max(axes, keepdims=True), np.ptp(some, axes, keepdims=True)
        bound = peak / 2 ** (bits - 1) if symmetric else spread / (2**bits - 1) / 2
        assert np.all(errors[..., start : start + size] <= bound + 2e-3 * peak)


def test_int8_and_fp8_scale_each_row_by_its_peak(xp, rng):
    values = rng.standard_normal((5, 300), np.float32) * np.float32(10 ** rng.uniform(-9, 9, (5, 1)))
    peaks = np.abs(values).max(axis=1, keepdims=True)
    for format, top, rounded in (
        ("int8", 127, np.round),
        ("fp8", 448, lambda x: x.astype(ml_dtypes.float8_e4m3fn).astype(np.float32)),
    ):
        q, scales = ao.quantize(array(xp, values), format), peaks / np.float32(top)
        assert q.format == format
        np.testing.assert_allclose(host(q), rounded(values / scales) * scales, rtol=1e-6)


def test_fp8_has_every_value_and_clamps_past_its_range(xp):
    every = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    every = np.sort(every[np.isfinite(every)])
    ties = (every[1:] + every[:-1]) / 2
    values = np.concatenate([every, ties])[None]
    assert_same(ao.quantize(array(xp, values), "fp8"), values.astype(ml_dtypes.float8_e4m3fn), quantized=True)
    # A float16 scale this small is 4% too low, so the peak becomes 465.
    scheme = ao.Scheme(8, "row", ao.quantize(np.ones((1, 1)), "fp8").scheme.table)
    assert_same(
        ao.dequantize(ao.quantize(array(xp, [[465 * 2.0**-24]], "float32"), scheme)), [[448 * 2.0**-24]]
    )


def test_tables_take_the_nearest_entry(xp, rng):
    values = rng.standard_normal((3, 2, 64), np.float32)
    for format in ("nf4", ao.Scheme(4, 64, UNEVEN[::-1]), ao.Scheme(6, 64, np.linspace(-1, 1, 50) ** 3)):
        q = ao.quantize(array(xp, values.reshape(3, 128)), format)
        table, scales = q.scheme.table, host(q.to_parts().scales)[..., None]
        least = np.maximum(values.max(-1) / max(table), values.min(-1) / min(table))
        np.testing.assert_allclose(scales[..., 0], least, rtol=5e-4)
        np.testing.assert_allclose(
            host(q).reshape(3, 2, 64), nearest(values / scales, table) * scales, rtol=1e-6
        )


@pytest.mark.parametrize("size", [1e-6, 0.02, 1e5])
def test_nvfp4_has_a_factor_for_each_matrix(xp, rng, size):
    values = np.float32(rng.standard_normal((2, 5, 12, 16)) * size * np.array([1, 1e3])[:, None, None, None])
    factors = np.abs(values).max(axis=(1, 2, 3), keepdims=True) / 6 / 448
    scales = (np.abs(values).max(axis=3, keepdims=True) / 6 / factors).astype(
        ml_dtypes.float8_e4m3fn
    ) * factors
    want = (
        nearest(values / scales, [sign * n for sign in (1, -1) for n in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
        * scales
    )
    q = ao.quantize(array(xp, values.reshape(2, 5, 192)), "nvfp4")
    np.testing.assert_allclose(host(q), want.reshape(2, 5, 192), rtol=1e-6)
    with pytest.raises(ValueError, match="no place for the factor"):
        q.to_bytes()


ROUNDED = ["nf4", "nvfp4", "fp8", "int8", ao.Scheme(3, "tensor"), ao.Scheme(4, 64, symmetric=False)]


@pytest.mark.parametrize("format", ROUNDED, ids=str)
def test_tiny_empty_and_constant_arrays(xp, rng, format):
    for size in (0, 1e-9, 1e-30, 1e-40):
        x = array(xp, size * rng.uniform(-1, 1, (3, 70)), "float32")
        assert np.all(np.abs(host(ao.quantize(x, format))) <= 2 * size)
    assert_close(
        ao.quantize(array(xp, np.full((3, 70), -0.7), "float32"), format), np.full((3, 70), -0.7), 1e-3
    )
    for shape in ((0, 5), (5, 0), (0, 3, 5)):
        assert_same(ao.quantize(xp.ones(shape), format), np.ones(shape), quantized=True)


@pytest.mark.parametrize("bad", [np.nan, -np.inf, 3e38])
@pytest.mark.parametrize("format", ROUNDED, ids=str)
def test_a_value_out_of_range_is_named_or_spoils_its_group(xp, traced, format, bad):
    values = np.ones((2, 3, 70), np.float32)
    values[1, 2, 66] = bad
    if traced:
        got = host(ao.quantize(array(xp, values), format))
        assert np.isnan(got[1, 2, 66])
        np.testing.assert_allclose(got[0], 1, rtol=1e-3)
    else:
        with pytest.raises(ValueError, match=r"\(1, 2, 66\).*finite values from"):
            ao.quantize(array(xp, values), format)
