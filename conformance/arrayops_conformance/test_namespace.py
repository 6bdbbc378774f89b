"""`array_namespace` and the operators, against the library's own functions on dense values."""

import operator

import array_api_compat
import array_api_strict
import numpy as np
import pytest

import arrayops as ao
from arrayops_conformance.arrays import (
    array,
    dtype_of,
    host,
    is_lazy,
    normal,
    numpy_only,
    on_accelerator,
    only_if_asked,
)
from arrayops_conformance.bounds import assert_product, assert_same
from arrayops_conformance.weights import weight

UNARY = """
abs acos acosh all any argmax argmin argsort asin asinh atan atanh ceil conj cos cosh count_nonzero diff exp
expm1 flip floor isfinite isinf isnan log log10 log1p log2 negative nonzero ones_like positive prod real
reciprocal round sign signbit sin sinh sort sqrt square std tan tril triu trunc unique_counts unique_values
unstack var zeros_like fft.rfft fft.fftshift fft.rfftn linalg.det linalg.diagonal linalg.inv
linalg.matrix_norm linalg.qr linalg.svdvals linalg.trace linalg.vector_norm
"""
BINARY = """
add atan2 broadcast_arrays copysign divide equal floor_divide greater greater_equal hypot less less_equal
logaddexp maximum minimum nextafter not_equal pow remainder subtract tensordot vecdot linalg.solve
"""
CALLS = {
    **{name: lambda f, x, y: f(x) for name in UNARY.split()},
    **{name: lambda f, x, y: (f(x, y), f(y, x), f(x, x)) for name in BINARY.split()},
    "broadcast_to": lambda f, x, y: f(x, (2, 32, 32)),
    "clip": lambda f, x, y: f(y, min=x),
    "cumulative_sum": lambda f, x, y: (f(x, axis=1), f(x, axis=1, dtype=ao.array_namespace(y).float32)),
    "expand_dims": lambda f, x, y: f(x, axis=1),
    "full_like": lambda f, x, y: f(x, 3.0),
    "moveaxis": lambda f, x, y: f(x, 0, 1),
    "permute_dims": lambda f, x, y: f(x, (1, 0)),
    "repeat": lambda f, x, y: f(x, 2, axis=0),
    "reshape": lambda f, x, y: f(x, (-1,)),
    "roll": lambda f, x, y: f(x, 1, axis=0),
    "where": lambda f, x, y: f(y > 0, x, y),
}
OPERATORS = "add sub mul truediv floordiv mod pow lt le gt ge eq ne"
DTYPES = ("bool", "int8", "uint8", "int16", "int32", "int64", "float32", "float64", "complex64", "complex128")


@pytest.fixture(autouse=True)
def _not_compiled(xp, traced):
    if traced and not is_lazy(xp):
        pytest.skip("this mode compiles each of our functions, and a namespace is no result of one")


def values_of(x):
    return np.asarray(ao.to_device(x, xp=np))


def assert_alike(got, want, tolerance=0.0):
    """Of one type, dtype and shape, and with the same values."""
    if isinstance(want, tuple | list):
        for pair in zip(got, want, strict=True):
            assert_alike(*pair)
        return
    assert array_api_compat.array_namespace(got) is array_api_compat.array_namespace(want)
    assert got.dtype == want.dtype
    np.testing.assert_allclose(values_of(got), values_of(want), tolerance, tolerance, strict=True)


def test_it_has_the_standard_and_our_ops(xp, rng):
    q, x = weight(xp, rng, (2, 32))[0], xp.ones(2)
    ours = ao.array_namespace(x, None, q, 1.5)
    assert (
        ours is ao.array_namespace(x) is q.__array_namespace__() is array_api_compat.array_namespace(q, q.mT)
    )
    assert ours is q.__array_namespace__(api_version="2024.12")
    assert ours.__array_api_version__ == xp.__array_api_version__
    assert ours.__array_namespace_info__().default_dtypes() == xp.__array_namespace_info__().default_dtypes()
    pairs = [
        (ours, xp, array_api_strict),
        *((getattr(ours, e), getattr(xp, e), getattr(array_api_strict, e)) for e in ("linalg", "fft")),
    ]
    for mine, theirs, standard in pairs:
        names = {name for name in standard.__all__ if hasattr(theirs, name) and not name.startswith("_")}
        assert len(names) > 5
        assert not [name for name in names if not hasattr(mine, name)]
    assert {*ao.__all__, "add", "float32"} <= set(dir(ours)) & set(ours.__all__)
    assert (ours.float32, ours.pi, ours.newaxis) == (xp.float32, np.pi, None)
    assert not hasattr(ours, "no_such_function")
    assert ao.kernels(xp=ours) == ao.kernels(xp=xp)


def test_what_has_no_namespace_is_refused(xp, rng):
    q, foreign = weight(xp, rng, (2, 32))[0], np if xp is array_api_strict else array_api_strict
    for arrays, message in [
        ((), "at least one"),
        ((1.0, None), "at least one"),
        ((q, [1]), "asarray"),
        ((q, foreign.ones(1)), "to_device"),
    ]:
        with pytest.raises(TypeError, match=message):
            ao.array_namespace(*arrays)
    with pytest.raises(ValueError, match="api_version"):
        q.__array_namespace__(api_version="1999.12")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", CALLS)
def test_functions_decode_a_quantized_array(xp, rng, name):
    (q, values), y = weight(xp, rng, (32, 32)), normal(xp, rng, (32, 32))
    try:
        want = CALLS[name](operator.attrgetter(name)(xp), xp.asarray(ao.dequantize(q)), y)
    except Exception as error:  # Dask lacks some functions, and a GPU may lack the solvers' libraries.
        if not (is_lazy(xp) or on_accelerator(xp)):
            raise
        pytest.skip(f"the library's own {name} fails: {type(error).__name__}")
    assert_same(q, values, quantized=True)
    assert_alike(CALLS[name](operator.attrgetter(name)(ao.array_namespace(q)), q, y), want)


def test_what_stays_quantized(xp, rng):
    (q, values), (other, _) = weight(xp, rng, (17, 32)), weight(xp, rng, (17, 32))
    ours, place = ao.array_namespace(q), array_api_compat.device(q)
    assert ours.asarray(q) is ours.asarray(q, copy=False) is ours.astype(q, xp.float32, copy=False) is q
    assert_same(ours.matrix_transpose(q), values.T, quantized=True)
    assert_same(ours.linalg.matrix_transpose(q), values.T, quantized=True)
    assert_same(array_api_compat.to_device(q, place), values, quantized=True)
    for copy in (
        ours.asarray(q, copy=True),
        ours.astype(q, xp.float32),
        ours.asarray(q, device=place, copy=True),
    ):
        assert_same(copy, values, quantized=True)
        ao.assign(copy, other)
        assert_same(q, values, quantized=True)
    assert_same(ours.astype(q * 100, xp.int32), np.trunc(np.float32(values) * np.float32(100)))
    assert_same(ours.astype(q, xp.bool), values != 0)


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_astype_to_a_float_stays_quantized(xp, rng, dtype):
    (q, values), wanted = weight(xp, rng, (17, 32)), dtype_of(xp, dtype)
    ours = ao.array_namespace(q)
    for got in (ours.astype(q, wanted), ours.asarray(q, dtype=wanted)):
        assert got.dtype == ours.zeros_like(got).dtype == ours.result_type(got, wanted) == wanted
        assert_same(got, values.astype(dtype), quantized=True)
    with pytest.raises(ValueError, match="copy"):
        ours.asarray(q, dtype=wanted, copy=False)


def test_questions_about_the_dtype(xp, rng):
    q = weight(xp, rng, (2, 32))[0]
    ours = ao.array_namespace(q)
    assert ours.finfo(q).bits == 32
    assert ours.result_type(q, xp.complex64) == ours.result_type(xp.complex64, q) == xp.complex64
    assert not ours.can_cast(q, xp.int8)
    assert ours.empty_like(q.mT, dtype=xp.int8).shape == (32, 2)


def test_an_array_like_a_weight_on_the_host(xp, rng):
    got = ao.array_namespace(xp.ones(1)).ones_like(weight(np, rng, (2, 32))[0])
    assert_alike(got, xp.ones((2, 32), dtype=xp.float32))


def test_both_matmuls_take_the_weight_as_it_is(xp, rng):
    (q, values), x = weight(xp, rng, (17, 32)), normal(xp, rng, (2, 32))
    ours = ao.array_namespace(x, q)
    assert ours.linalg.matmul is ours.matmul
    assert_product(ours.matmul(x, q.mT, scale=2), host(x), values.T, scale=2)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", OPERATORS.split())
def test_binary_operators(xp, rng, name):
    (q, _), (other, _), row = weight(xp, rng, (3, 32)), weight(xp, rng, (3, 32)), normal(xp, rng, 32)
    apply, dense = getattr(operator, name), ao.dequantize(q)
    for operand, plain in ((other, ao.dequantize(other)), (row, row), (2, 2), (0.5, 0.5)):
        assert_alike(apply(q, operand), apply(dense, plain))
        if xp is not array_api_strict or operand is not row:  # Its operators raise, and never defer.
            assert_alike(apply(operand, q), apply(plain, dense))


def test_an_operator_in_place_is_refused_and_changes_nothing(xp, rng):
    numpy_only(xp, "is known to refuse these")
    (q, _), x = weight(xp, rng, (32, 32)), np.ones((32, 32), np.float32)
    for apply in (operator.iadd, operator.imatmul):
        with pytest.raises(TypeError, match="QuantizedArray"):
            apply(x, q)
    assert_same(x, np.ones((32, 32)))


def test_other_operators(xp, rng):
    q, values = weight(xp, rng, (3, 32))
    for apply in (operator.neg, operator.pos, abs):
        assert_same(apply(q), apply(values))
    assert (q == "text", q != object(), q in {q}) == (False, True, True)
    with pytest.raises((ValueError, TypeError, RuntimeError), match=r"ambiguous|0 dimensions|scalar"):
        bool(q)
    with pytest.raises(TypeError, match="unsupported operand"):
        q + None
    with pytest.raises(TypeError, match="to_device"):
        q + (np if xp is array_api_strict else array_api_strict).ones(32)
    with pytest.raises(TypeError, match=r"assign.*dequantize"):
        q[0] = 1.0


def sample(xp, rng, shape, dtype):
    """Small whole numbers, so that every order of summation gives the same answer."""
    values = rng.integers(0 if dtype[0] in "bu" else -3, 2 if dtype == "bool" else 4, (2, *shape))
    return array(xp, values[0] + 1j * values[1] if "complex" in dtype else values[0], dtype)


def shared_calls(xp, rng, dtype, other):
    """The calls that the standard defines, as a name, the arguments and the options."""
    numeric, real = dtype != "bool", dtype != "bool" and "complex" not in dtype
    floating = dtype.startswith(("float", "complex"))
    for shape in ((), (3,), (2, 0), (2, 3, 4)):
        x, y = sample(xp, rng, shape, dtype), sample(xp, rng, shape, other)
        if not (is_lazy(xp) and 0 in shape):  # Dask's own functions fail on these.
            axes = [None, *([(), -1, (0,), tuple(range(len(shape)))] if shape else [])]
            options = {"axis": axes[rng.integers(len(axes))], "keepdims": bool(rng.integers(2))}
            yield from [("sum", (x,), options), ("sum", (x,), {**options, "dtype": y.dtype})] * numeric
            yield from [("mean", (x,), options)] * (floating and 0 not in shape)
            yield from [("max", (x,), options), ("min", (x,), options)] * (real and 0 not in shape)
            yield "concat", ([x, y],), {"axis": None}
            yield "tile", (x, (2, 1)), {}
        yield from [("tanh", (x,), {})] * floating
        numbers = [2, *[-0.5, 1j] * floating]
        for factor in [y, sample(xp, rng, (), other), *numbers] * numeric:
            yield "multiply", (x, factor), {}
        yield "stack", ((x, y),), {"axis": -1}
        if shape:
            yield "concat", ((x, y),), {"axis": -1}
            yield "take", (x, array(xp, [1, -1, 0])), {"axis": 0} if len(shape) > 1 else {}
    for shapes in (((3,), (3,)), ((2, 3), (3,)), ((3,), (2, 3, 4)), ((2, 1, 2, 0), (3, 0, 2)))[: 4 * numeric]:
        yield "matmul", (sample(xp, rng, shapes[0], dtype), sample(xp, rng, shapes[1], other)), {}


@pytest.mark.parametrize(
    ("dtype", "other"),
    [
        *zip(DTYPES, DTYPES, strict=True),
        ("int8", "int32"),
        ("uint8", "int16"),
        ("float32", "float64"),
        ("float32", "complex64"),
    ],
)
def test_our_ops_keep_to_the_standard(request, xp, rng, dtype, other):
    """array-api-strict is the oracle of values, since it does only what the standard says."""
    if array_api_compat.is_jax_namespace(xp):
        only_if_asked(request, "JAX compiles each of these many calls")
    ours = ao.array_namespace(xp.ones(1))

    def strictly(x):
        if isinstance(x, list | tuple):
            return type(x)(map(strictly, x))
        return array_api_strict.asarray(values_of(x)) if hasattr(x, "shape") else x

    for name, args, options in shared_calls(xp, rng, dtype, other):
        named = {**options, "dtype": getattr(array_api_strict, other)} if "dtype" in options else options
        got, want = (
            values_of(getattr(ours, name)(*args, **options)),
            getattr(array_api_strict, name)(*strictly(args), **named),
        )
        want = np.from_dlpack(want)
        np.testing.assert_allclose(got, want, 1e-5, 1e-6, err_msg=name)
        assert got.shape == want.shape, name
        if name == "sum" and "int" in dtype and "dtype" not in options:  # The width is the library's choice.
            assert got.dtype == values_of(xp.sum(*args)).dtype
        else:
            assert got.dtype == want.dtype, name


def test_special_values_keep_to_the_standard(xp):
    ours, special = ao.array_namespace(xp.ones(1)), np.array([0.0, -0.0, np.inf, -np.inf, np.nan], np.float32)
    x = array(xp, special)
    with np.errstate(invalid="ignore"):
        pairs = (ours.tanh(x), np.tanh(special)), (ours.multiply(x[:, None], x), special[:, None] * special)
    for got, want in pairs:
        assert_same(got, want)
        np.testing.assert_array_equal(np.signbit(host(got))[want == 0], np.signbit(want)[want == 0])
