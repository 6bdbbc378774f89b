"""Functions of each element."""

import numpy as np
import pytest

import arrayops as ao
from arrayops_conformance.arrays import (
    FLOATS,
    UNUSUAL_MEMORY,
    array,
    dtype_of,
    flushes,
    host,
    host_dtype,
    in_unusual_memory,
    normal,
    without_subnormals,
)
from arrayops_conformance.bounds import DENSE, ULPS, assert_dense, assert_same, ulps
from arrayops_conformance.oracles import MAPS, expected
from arrayops_conformance.weights import weight

BOUNDED = ("sigmoid", "tanh", "erf")
XLA_ULPS = 6  # Its own tanh and erf.
SIZES = (1, 15, 17, 64, 131, 70_001)


def sweep(dtype):
    """Every 16-bit value but NaN. Of wider ones, some with each exponent, and more where the curves bend."""
    if dtype.endswith("16"):
        values = np.arange(2**16, dtype=np.uint16).view(host_dtype(dtype))
    else:
        spread = np.arange(0, 2**32, 8191, dtype=np.uint32).view(np.float32)
        with np.errstate(invalid="ignore"):
            values = np.concatenate([spread, np.linspace(-20, 20, 500_001)]).astype(dtype)
    with np.errstate(invalid="ignore"):
        return values[~np.isnan(values)]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", MAPS)
def test_values_at_any_size(xp, rng, op, dtype):
    for size in SIZES:
        x = array(xp, rng.normal(0, 3, size), dtype)
        got = getattr(ao, op)(x)
        assert got.dtype == x.dtype
        assert_dense(got, expected(op, host(x)), dtype)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("op", BOUNDED)
def test_every_element_is_within_its_bound(xp, op, dtype):
    x = array(xp, sweep(dtype))
    x = without_subnormals(xp, x, dtype) if op == "erf" and flushes(xp, ao.erf, x) else x
    got = getattr(ao, op)(x)
    by_xla = ao.plan(getattr(ao, op), x).kernel == "xla-fused" and dtype == "float32" and op != "sigmoid"
    assert ulps(got, expected(op, host(x)), dtype).max() <= (XLA_ULPS if by_xla else ULPS[dtype])
    assert host(got).min() >= (0 if op == "sigmoid" else -1)
    assert host(got).max() <= 1


@pytest.mark.parametrize("op", ["tanh", "erf"])
def test_float64_stays_float64(xp, op):
    x = array(xp, sweep("float64")[::7])
    assert ulps(getattr(ao, op)(x), expected(op, host(x)), "float64").max() <= ULPS["float64"]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(("op", "options"), [("silu", {}), ("gelu", {}), ("gelu", {"approximate": True})])
def test_gates_hold_their_bound_on_each_stretch(xp, op, options, dtype):
    for low in (-4, -3, -2, -1, -1e-3, 0, 1, 3, 100):
        x = array(xp, np.linspace(low, low + min(1, abs(low) or 1), 1001), dtype)
        assert_dense(getattr(ao, op)(x, **options), expected(op, host(x), **options), dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", MAPS)
def test_infinities_and_nan(xp, op, dtype):
    for value in (np.inf, -np.inf, np.nan, 0.0, 6e4, -6e4):
        x = array(xp, np.full(67, value), dtype)
        assert_dense(getattr(ao, op)(x), expected(op, host(x)), dtype)


def test_the_tail_of_sigmoid(xp):
    assert host(ao.sigmoid(array(xp, -20, "float32"))) == pytest.approx(2.0611536e-9, rel=1e-6)


def test_the_slope_is_read_on_every_call(xp, rng):
    x = normal(xp, rng, 40)
    for slope in (0.2, 3, -1.0, np.float32(0.5), 0):
        assert_dense(ao.leaky_relu(x, negative_slope=slope), expected("leaky_relu", host(x), slope))


@pytest.mark.parametrize("kind", UNUSUAL_MEMORY)
@pytest.mark.parametrize("shape", [(3, 5), (2, 33, 67), (300, 301)])
def test_input_in_unusual_memory(xp, rng, shape, kind):
    values = rng.standard_normal(shape, np.float32)
    x = in_unusual_memory(xp, values, kind)
    assert_same(ao.sigmoid(x), host(ao.sigmoid(array(xp, values))))
    assert_same(ao.multiply(x, array(xp, values)), values * values)
    assert_same(x, values)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1, 1, 1)])
def test_scalar_and_empty_shapes(xp, rng, shape):
    x = normal(xp, rng, shape)
    assert_dense(ao.gelu(x), expected("gelu", host(x)))


def test_a_quantized_input_is_decoded(xp, rng):
    q, values = weight(xp, rng, (17, 64))
    assert_dense(ao.tanh(q), np.tanh(values))
    assert_dense(ao.multiply(2, q.mT), 2 * values.mT)


@pytest.mark.parametrize("op", MAPS)
def test_integers_are_refused(xp, op):
    with pytest.raises(TypeError, match="int32"):
        getattr(ao, op)(array(xp, [1, 2], "int32"))


def test_bad_options(xp, rng):
    with pytest.raises(TypeError, match="approximate"):
        ao.gelu(normal(xp, rng, 3), approximate="none")
    with pytest.raises(TypeError, match="negative_slope"):
        ao.leaky_relu(normal(xp, rng, 3), negative_slope=normal(xp, rng, 3))


def test_tanh_of_complex_numbers(xp):
    got = ao.tanh(array(xp, [1 + 2j], "complex128"))
    assert complex(got[0]) == pytest.approx(np.tanh(1 + 2j), rel=DENSE["float64"])


@pytest.mark.parametrize("dtype", FLOATS)
def test_multiply_by_a_number_keeps_the_dtype(xp, rng, dtype):
    x = array(xp, rng.normal(0, 0.01, 131), dtype)
    for number in (3, 0.1, 1e5, np.float64(2.5)):  # 1e5 itself is too large for float16.
        for got in (ao.multiply(x, number), ao.multiply(number, x)):
            assert got.dtype == x.dtype
            assert_dense(got, host(x) * number, dtype)


@pytest.mark.parametrize(
    ("first", "second"),
    [((70, 1), (33,)), ((2, 1, 67), (5, 1)), ((), (19,)), ((3, 2), (3, 2)), ((0, 1), (4,))],
)
def test_multiply_broadcasts(xp, rng, first, second):
    a, b = normal(xp, rng, first), normal(xp, rng, second)
    assert_same(ao.multiply(a, b), (host(a) * host(b)).astype(np.float32))


@pytest.mark.parametrize(
    ("first", "second", "result"),
    [
        ("float16", "bfloat16", "float32"),
        ("float16", "float16", "float16"),
        ("float32", "float64", "float64"),
        ("int8", "int16", "int16"),
        ("uint8", "int8", "int16"),
        ("complex64", "float32", "complex64"),
    ],
)
def test_multiply_promotes(xp, first, second, result):
    got = ao.multiply(array(xp, [3, 100], first), array(xp, [5, 2], second))
    assert got.dtype == dtype_of(xp, result)
    assert [complex(got[i]) for i in range(2)] == [15, 200]


def test_multiply_elements(xp):
    """NumPy's are scalars, and every other library's are 0-d arrays."""
    a, b = array(xp, [3], "float32")[0], array(xp, [0.1], "float64")[0]
    for x1, x2, dtype, want in ((2.0, a, a.dtype, 6), (a, 2, a.dtype, 6), (a, b, b.dtype, 3 * 0.1)):
        got = ao.multiply(x1, x2)
        assert got.dtype == dtype
        assert_same(got, want)


def test_shapes_that_do_not_broadcast_are_named(xp, rng):
    with pytest.raises(ValueError, match=r"\(3,\).*\(4,\)"):
        ao.multiply(normal(xp, rng, 3), normal(xp, rng, 4))


@pytest.mark.parametrize("dtype", [*FLOATS, "uint8", "int16", "int64", "bool", "complex128"])
def test_lookup(xp, rng, dtype):
    entries = (rng.permutation(256) % (2 if dtype == "bool" else 256)).astype(host_dtype(dtype))
    table = array(xp, entries)
    for shape in [(), (0,), *SIZES, (33, 67)]:
        codes = rng.integers(0, 256, shape, np.uint8)
        got = ao.lookup(table, array(xp, codes))
        assert (got.dtype, got.shape) == (table.dtype, codes.shape)
        assert xp.all(got == array(xp, entries[codes]))


@pytest.mark.parametrize("kind", UNUSUAL_MEMORY)
def test_lookup_in_unusual_memory(xp, rng, kind):
    entries, codes = rng.standard_normal(256, np.float32), rng.integers(0, 256, (33, 67), np.uint8)
    table, indices = (in_unusual_memory(xp, values, kind) for values in (entries, codes))
    assert_same(ao.lookup(table, indices), entries[codes])
    assert_same(ao.lookup(table, array(xp, codes)), entries[codes])


def test_lookup_refusals(xp, rng):
    for shape in (255, 257, (16, 16)):
        with pytest.raises(ValueError, match="256 entries"):
            ao.lookup(normal(xp, rng, shape), array(xp, [1], "uint8"))
    with pytest.raises(TypeError, match="uint8"):
        ao.lookup(normal(xp, rng, 256), array(xp, [1], "int8"))
