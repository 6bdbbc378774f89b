import re

import numpy as np
import pytest

import arrayops as ao
from arrayops_conformance.arrays import (
    FLOATS,
    UNUSUAL_MEMORY,
    array,
    host,
    in_unusual_memory,
    normal,
    on_accelerator,
)
from arrayops_conformance.bounds import assert_same
from arrayops_conformance.weights import ENCODED, gguf_blocks, rounded

SHAPES = [(1, 32), (17, 96), (150, 1056)]


def assert_refused(xp, traced, values, format, position, message, axis=-1):
    """Where the values cannot be seen, one block is spoilt instead."""
    if traced:
        spoilt = ~np.isfinite(host(ao.quantize(array(xp, values), format, axis=axis)))
        assert spoilt[position]
        assert spoilt.sum() <= 32
    else:
        with pytest.raises(ValueError, match=message):
            ao.quantize(array(xp, values), format, axis=axis)


@pytest.mark.parametrize("shape", [*SHAPES, (2, 3, 5, 64)], ids=str)
@pytest.mark.parametrize("format", ENCODED)
def test_bytes_are_those_of_gguf(xp, rng, format, shape):
    values = (rng.standard_normal(shape) * 10 ** rng.uniform(-8, 4, (*shape[:-1], 1))).astype(np.float32)
    assert ao.quantize(array(xp, values), format).to_bytes() == gguf_blocks(values, format).tobytes()


@pytest.mark.parametrize("format", ENCODED)
def test_ties_and_constant_blocks_give_the_bytes_of_gguf(xp, format):
    halves = np.arange(31) - 15.5
    rows = [
        [peak, *np.clip(halves / step, -abs(peak), abs(peak))] for peak in (127, -16, 8, 6) for step in (1, 2)
    ]
    rows += [[value] * 32 for value in (0, 1, -1, 0.3)] + [[1, -1] * 16, [-1, 1] * 16]
    rows += [[np.nextafter(np.float32(2**power), 0)] * 32 for power in (-9, 0, 1, 10)]
    values = np.array(rows, np.float32)
    assert ao.quantize(array(xp, values), format).to_bytes() == gguf_blocks(values, format).tobytes()


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_dtype_is_that_of_the_input(xp, rng, dtype):
    x = normal(xp, rng, (17, 64), dtype)
    q = ao.quantize(x, "Q8_0")
    assert (q.dtype, ao.dequantize(q).dtype, q.format) == (x.dtype, x.dtype, "q8_0")
    assert q.to_bytes() == gguf_blocks(host(x), "q8_0").tobytes()


@pytest.mark.parametrize("shape", [(1, 1), (17, 33), (2, 96, 1040), (0, 5), (5, 0), (0, 3, 5)], ids=str)
@pytest.mark.parametrize("format", ["q4_0", "q4_1"])
def test_either_axis_at_any_length(xp, rng, format, shape):
    values = rng.uniform(3, 4, shape).astype(np.float32)  # Padding with zeros would widen the range.
    for axis, want in ((-1, rounded(values, format)), (len(shape) - 2, rounded(values.mT, format).mT)):
        q = ao.quantize(array(xp, values), format, axis=axis)
        assert q.format == format
        if on_accelerator(xp):  # Its division may tip a tie, by one step of a code or of a scale.
            np.testing.assert_allclose(host(q), want, rtol=0, atol=0.5 if format == "q4_0" else 1 / 15)
            assert np.count_nonzero(host(q) != want) <= 0.002 * want.size
        else:
            assert_same(q, want, quantized=True)


@pytest.mark.parametrize("kind", UNUSUAL_MEMORY)
def test_input_in_unusual_memory(xp, rng, kind):
    values = rng.standard_normal((17, 64), np.float32)
    x = in_unusual_memory(xp, values, kind)
    assert ao.quantize(x, "q4_0").to_bytes() == gguf_blocks(values, "q4_0").tobytes()
    assert_same(x, values)


def test_a_quantized_input_is_encoded_again(xp, rng):
    q = ao.quantize(normal(xp, rng, (3, 64)), "q8_0")
    assert_same(ao.quantize(q, "q4_0"), rounded(host(q), "q4_0"), quantized=True)


@pytest.mark.parametrize("size", [0, 1e-9, 1e-30, 1e-38, 1e-40])
@pytest.mark.parametrize("format", ENCODED)
def test_tiny_blocks_stay_about_zero(xp, rng, format, size):
    for shape in SHAPES:
        x = array(xp, size * rng.uniform(-1, 1, shape), "float32")
        assert np.all(np.abs(host(ao.quantize(x, format))) <= 2 * size)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 1e39, -1e39])
@pytest.mark.parametrize("format", ENCODED)
def test_a_value_that_is_not_finite_in_float32_is_named(xp, traced, format, bad):
    for shape in [*SHAPES, (2, 3, 33)]:
        for axis in (-1, -2):
            values, position = (
                np.ones(shape, np.float64 if np.isfinite(bad) else np.float32),
                tuple(n - 1 for n in shape),
            )
            values[position] = bad
            assert_refused(xp, traced, values, format, position, re.escape(f"{bad:g} at {position}"), axis)


@pytest.mark.parametrize(
    ("format", "limit"),
    [
        ("q4_0", 8 * 65504),
        ("q5_0", -16 * 65504),
        ("q8_0", 127 * 65504),
        ("q4_1", 15 * 65504),
        ("q5_1", -65504),
    ],
)
def test_the_limit_is_held_and_a_value_past_it_is_named(xp, traced, format, limit):
    values = np.zeros((3, 64), np.float32)
    values[1, 40] = limit
    assert host(ao.quantize(array(xp, values), format))[1, 40] == pytest.approx(limit, rel=1e-3)
    values[1, 40] = 1.01 * limit
    assert_refused(xp, traced, values, format, (1, 40), rf"\(1, 40\).*{re.escape(f'{limit:g}')}")


@pytest.mark.parametrize("format", ["q4_1", "q5_1"])
def test_a_minimum_too_large_for_float16_is_refused(xp, traced, format):
    values = np.zeros((2, 32), np.float32)
    values[1] = 70_000
    assert_refused(xp, traced, values, format, (1, 0), r"\(1, 0\).*65504")


def test_the_largest_floats_stay_finite_in_mxfp4(xp):
    x = array(xp, [[np.finfo(np.float32).max, -3e38] * 16], "float32")
    np.testing.assert_allclose(host(ao.quantize(x, "mxfp4")), host(x), rtol=0.26)


@pytest.mark.parametrize(
    ("shape", "dtype", "format", "axis", "error", "message"),
    [
        ((32,), "float32", "q4_0", -1, ValueError, "2 dimensions"),
        ((2, 2, 32), "float32", "q4_0", 0, ValueError, "last two"),
        ((2, 32), "float32", "q4_0", 2, ValueError, "out of bounds"),
        ((2, 32), "int32", "q4_0", -1, TypeError, "int32"),
        ((2, 32), "float32", "q4", -1, ValueError, "q4_0, q4_1"),
        ((2, 32), "float32", 4, -1, TypeError, "name"),
    ],
)
def test_bad_arguments(xp, shape, dtype, format, axis, error, message):
    with pytest.raises(error, match=message):
        ao.quantize(array(xp, np.ones(shape), dtype), format, axis=axis)


@pytest.fixture
def searching(xp, traced):
    """A search has to see the values."""
    if traced:
        with pytest.raises(TypeError, match="outside `jit`"):
            ao.quantize(array(xp, np.ones((1, 32)), "float32"), "iq4_nl")
        pytest.skip("a search is refused under a trace")


@pytest.mark.usefixtures("searching")
@pytest.mark.parametrize("shape", [(1, 1), (17, 300), (2, 33, 256), (0, 5), (5, 0), (0, 3, 5)], ids=str)
@pytest.mark.parametrize(("format", "weighted"), [("q4_k", False), ("iq4_nl", False), ("q4_0", True)])
def test_a_search_along_either_axis(xp, rng, format, weighted, shape):
    values = rng.standard_normal(shape, np.float32)
    for axis in (-1, -2):
        x, importance = array(xp, values), rng.uniform(1, 2, shape[axis]).astype(np.float32)
        q = ao.quantize(x, format, axis=axis, importance=array(xp, importance) if weighted else None)
        assert (q.format, q.shape, q.dtype, q.device) == (format, shape, x.dtype, x.device)
        assert np.linalg.norm(host(q) - values) <= 0.1 * np.linalg.norm(values)
        on_host = ao.quantize(values, format, axis=axis, importance=importance if weighted else None)
        np.testing.assert_allclose(host(q), host(on_host), rtol=0, atol=1e-6)


@pytest.mark.usefixtures("searching")
@pytest.mark.parametrize("kind", UNUSUAL_MEMORY)
def test_a_search_of_unusual_memory(xp, rng, kind):
    values, importance = rng.standard_normal((17, 64), np.float32), rng.random(64, np.float32)
    x, weights = (in_unusual_memory(xp, a, kind) for a in (values, importance))
    want = ao.quantize(values, "q4_0", importance=importance).to_bytes()
    assert ao.quantize(x, "q4_0", importance=weights).to_bytes() == want
    assert_same(x, values)
    assert_same(weights, importance)


@pytest.mark.usefixtures("searching")
def test_each_matrix_follows_its_own_importance(xp, rng):
    values = rng.standard_normal((2, 3, 20, 256), np.float32)
    importance = np.where(np.arange(256) % 16 == np.arange(2)[:, None, None], 100, 1).astype(np.float32)
    squares = (host(ao.quantize(array(xp, values), "q4_k", importance=array(xp, importance))) - values) ** 2
    for i in range(2):
        assert squares[i, ..., i::16].mean() < 0.3 * squares[i, ..., 1 - i :: 16].mean()


@pytest.mark.usefixtures("searching")
@pytest.mark.parametrize("size", [0, 1e-9, 1e-30, 1e-38, 1e-40])
@pytest.mark.parametrize("format", ["q3_k", "q4_k", "iq4_nl", "iq4_xs"])
def test_tiny_blocks_stay_about_zero_in_a_search(xp, rng, format, size):
    x = array(xp, size * rng.uniform(-1, 1, (17, 300)), "float32")
    assert np.all(np.abs(host(ao.quantize(x, format))) <= 2 * size)


@pytest.mark.usefixtures("searching")
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("format", "levels"), [("q2_k", 15), ("q3_k", 93), ("q4_k", 63), ("iq4_nl", 113), ("iq4_xs", 31 * 113)]
)
def test_a_search_holds_its_limit_and_names_a_value_past_it(xp, format, levels, sign):
    values, limit = np.zeros((3, 300), np.float32), sign * levels * 65504
    values[1, 290] = limit
    assert host(ao.quantize(array(xp, values), format))[1, 290] == pytest.approx(limit, rel=2e-3)
    for bad in (1.01 * limit, sign * np.inf, np.nan):
        values[1, 290] = bad
        assert_refused(xp, False, values, format, None, rf"\(1, 290\).*{re.escape(f'{limit:g}')}")
        assert_refused(xp, False, values.T, format, None, r"\(290, 1\)", axis=-2)


@pytest.mark.usefixtures("searching")
@pytest.mark.parametrize(
    ("format", "importance", "error", "message"),
    [
        ("q4_0", np.ones(31), ValueError, r"shape \(32,\), or broadcast to \(2, 32\), not \(31,\)"),
        ("q4_0", np.ones((3, 32)), ValueError, "shape"),
        ("q4_0", np.ones((2, 3, 32)), ValueError, "shape"),
        ("q4_0", np.ones(()), ValueError, "shape"),
        ("q4_0", 3 - np.arange(32.0), ValueError, r"not negative, not -1 at \(4,\)"),
        ("q4_0", np.full(32, np.nan), ValueError, "finite"),
        ("q4_0", np.ones(32, np.complex64), TypeError, "real"),
        ("mxfp4", np.ones(32), ValueError, "mxfp4 cannot use importance.*scales"),
        ("nvfp4", np.ones(32), ValueError, "scales"),
        ("fp8", np.ones(32), ValueError, "16 entries"),
        ("int8", np.ones(32), ValueError, "256 columns, not 'row'"),
    ],
)
def test_bad_importance(xp, format, importance, error, message):
    weights = array(xp, importance, "float32" if importance.dtype == float else None)
    with pytest.raises(error, match=message):
        ao.quantize(array(xp, np.ones((2, 3, 32)), "float32"), format, importance=weights)
