"""Plans: what they foretell is what a call gives, and every kernel that they can force is right."""

from functools import partial

import numpy as np
import pytest

import arrayops as ao
from arrayops_conformance.arrays import array, dtype_of, host, normal
from arrayops_conformance.bounds import DENSE, MATMUL, assert_close, assert_product, assert_same
from arrayops_conformance.oracles import ORACLES, expected
from arrayops_conformance.schemes import from_parts
from arrayops_conformance.weights import weight

LONG = 50_001  # A row that every adapter gives to its own kernels.


def assert_foretells(plan, got):
    assert (plan.shape, plan.dtype) == (tuple(got.shape), got.dtype)


def forced(xp, op, *args, **options):
    """A plan for each kernel that accepts the call."""
    shown = str(ao.plan(op, *args, **options))
    lines = dict(line.split(maxsplit=1) for line in shown.splitlines()[2:])
    names = [name for name, verdict in lines.items() if not verdict.startswith("refused")]
    assert "portable" in names
    assert set(names) <= set(ao.kernels(op, xp=xp))
    plans = [ao.plan(op, *args, kernel=name, **options) for name in names]
    assert [plan.kernel for plan in plans] == names
    return plans


@pytest.mark.parametrize("op", ORACLES)
def test_each_dense_op(xp, rng, op):
    x = normal(xp, rng, (3, 17))
    plan = ao.plan(getattr(ao, op), x)
    assert_foretells(plan, got := plan(x))
    assert plan.error_bound <= DENSE["float32"]
    size = np.linalg.norm(expected(op, np.abs(host(x)))) if op in ("sum", "mean") else 0
    assert_close(got, expected(op, host(x)), plan.error_bound, size=size)
    assert (plan.flops, plan.nbytes) == (51, 4 * (51 + host(got).size))


@pytest.mark.parametrize("precision", ["full", "int8"])
def test_each_kernel_of_a_quantized_product(xp, rng, precision):
    (q, values), x = weight(xp, rng, (17, 512)), normal(xp, rng, (1, 512))
    for plan in forced(xp, ao.matmul, x, q.mT, precision=precision):
        assert_foretells(plan, got := plan(x, q.mT))
        assert_product(got, host(x), values.mT, precision=precision)
        assert (plan.flops, plan.nbytes) == (2 * 17 * 512, q.nbytes + 4 * (512 + 17))
        assert plan.error_bound == MATMUL[precision]["float32"]


def test_each_kernel_of_a_dense_product(xp, rng):
    x, w = normal(xp, rng, (2, 5, 33)), normal(xp, rng, (33, 17))
    for plan in forced(xp, ao.matmul, x, w):
        assert_product(plan(x, w), host(x), host(w))
        assert plan.flops == 2 * 10 * 17 * 33


def test_each_kernel_of_a_softmax(xp, rng):
    x = normal(xp, rng, (1, LONG))
    for plan in forced(xp, ao.softmax, x):
        assert_close(plan(x), expected("softmax", host(x)), DENSE["float32"])


def test_each_kernel_of_a_lookup(xp, rng):
    table, codes = normal(xp, rng, 256), rng.integers(0, 256, (33, 67), np.uint8)
    for plan in forced(xp, ao.lookup, table, array(xp, codes)):
        assert_foretells(plan, got := plan(table, array(xp, codes)))
        assert_same(got, host(table)[codes])


def test_each_kernel_that_decodes(xp, rng):
    (q, values), rows = weight(xp, rng, (17, 64)), array(xp, [16, 0], "int32")
    for plan in forced(xp, ao.dequantize, q):
        assert_foretells(plan, got := plan(q))
        assert_same(got, values)
        assert plan.error_bound == 0
    for plan in forced(xp, ao.take, q, rows, axis=0):
        assert_foretells(plan, got := plan(q, rows))
        assert_same(got, values[[16, 0]])
        assert plan.nbytes == 2 * q.nbytes // 17 + 8 + 2 * 64 * 4


def test_permuted_columns(xp, rng):
    (q, values), x = from_parts(xp, rng, "zeros", (17, 256), permuted=True), normal(xp, rng, (2, 256))
    default = ao.plan(ao.matmul, x, q.mT)
    for plan in (default, ao.plan(ao.matmul, x, q.mT, kernel=default.kernel)):
        assert_foretells(plan, got := plan(x, q.mT))
        assert_product(got, host(x), values.mT)
    assert ao.plan(ao.dequantize, q.mT).shape == (256, 17)


@pytest.mark.parametrize(
    ("op", "dtypes", "options"),
    [
        ("sum", ["int8"], {"axis": 0}),
        ("sum", ["uint8"], {"axis": (0, -1), "keepdims": True}),
        ("sum", ["int8"], {"dtype": "int16"}),
        ("max", ["int16"], {"axis": 1}),
        ("mean", ["complex64"], {}),
        ("tanh", ["complex64"], {}),
        ("multiply", ["uint8", "int8"], {}),
        ("take", ["int16", "uint8"], {"axis": 0}),
        ("dequantize", ["float32"], {}),
    ],
    ids=str,
)
def test_calls_that_are_left_to_the_library(xp, op, dtypes, options):
    args = [array(xp, np.ones((2, 3)), dtype) for dtype in dtypes]
    options = {name: dtype_of(xp, x) if name == "dtype" else x for name, x in options.items()}
    plan = ao.plan(getattr(ao, op), *args, **options)
    assert plan.kernel == "portable"
    assert_foretells(plan, plan(*args))


def test_two_results(xp, rng):
    x = normal(xp, rng, (3, 17))
    plan = ao.plan(ao.exp_sum, ao.Spec((None, 17), x.dtype), 1.0)
    assert (plan.shape, plan.dtype) == (((None, 17), (None,)), (x.dtype, x.dtype))
    assert_close(plan(x, 2.0)[1], np.exp(host(x) - 2).sum(-1), DENSE["float32"])


def test_a_stream_of_chunks(xp, rng):
    q, values = weight(xp, rng, (17, 64))
    plan = ao.plan(ao.matmul, ao.Spec((None, 64), xp.float32), q.mT)
    assert (plan.shape, plan.dtype, plan.flops, plan.nbytes) == ((None, 17), xp.float32, None, None)
    for each in (plan, ao.plan(ao.matmul, ao.Spec((None, 64), "float32"), q.mT, kernel=plan.kernel)):
        for rows in (2, 0, 1, 2):
            x = normal(xp, rng, (rows, 64))
            assert_product(each(x, q.mT), host(x), values.mT)


def test_arrays_that_do_not_match_are_refused(xp, rng):
    (q, _), x = weight(xp, rng, (17, 64)), normal(xp, rng, (2, 64))
    plan = ao.plan(ao.matmul, ao.Spec((None, 64), "float32"), q.mT)
    for args, error, message in [
        ((x[:, :32], q.mT), ValueError, r"x1 must be float32 \(None, 64\), not float32 \(2, 32\)"),
        ((x[0, :], q.mT), ValueError, r"x1 must be .*, not float32 \(64,\)"),
        ((array(xp, np.ones((2, 64)), "int32"), q.mT), TypeError, "x1 must be float32 .*, not int32"),
        ((x, weight(xp, rng, (17, 64), "q8_0")[0].mT), ValueError, "x2 must be q4_0.*, not q8_0"),
        ((x, normal(xp, rng, (64, 17))), ValueError, "x2 must be q4_0"),
        ((x,), TypeError, "x2"),
    ]:
        with pytest.raises(error, match=message):
            plan(*args)


def test_options_are_kept_and_may_be_passed_again(xp, rng):
    (q, values), x = weight(xp, rng, (3, 17, 32)), normal(xp, rng, (2, 32))
    plan = ao.plan(ao.matmul, x, q.mT, scale=2.5, bias=1, index=2)
    assert plan.nbytes == q.nbytes // 3 + 4 * 2 * (32 + 17)
    assert_product(plan(x, q.mT), host(x), values[2].mT, scale=2.5, bias=1)
    assert_product(plan(x, q.mT, index=0, scale=-1.0), host(x), values[0].mT, scale=-1, bias=1)
    with pytest.raises(IndexError, match="3 is out of range"):
        plan(x, q.mT, index=3)


def test_equal_calls_have_equal_plans(xp, rng):
    weights = {format: weight(xp, rng, (17, 64), format)[0] for format in ("q4_0", "q8_0")}

    def plan(rows=2, format="q4_0", **options):
        return ao.plan(ao.matmul, normal(xp, rng, (rows, 64)), weights[format].mT, **options)

    def variants():
        gelu = partial(ao.gelu, approximate=True)
        options = [{"scale": 2.0}, {"scale": 3.0}, {"precision": "int8"}, {"activation": gelu}]
        return [plan(), plan(3), plan(format="q8_0"), plan(kernel="portable"), *(plan(**o) for o in options)]

    assert variants() == variants()
    assert len({*variants(), *variants()}) == 8


def test_a_kernel_that_is_unknown_or_refuses(xp, rng):
    x = normal(xp, rng, (32, 32))
    with pytest.raises(ValueError, match=r"no kernel named 'fastest'.*portable"):
        ao.plan(ao.matmul, x, x, kernel="fastest")
    empty = ao.Spec((0, 32), x.dtype), x
    assert ao.plan(ao.matmul, *empty).kernel == "portable"
    for name in ao.kernels(ao.matmul, xp=xp)[:-1]:
        with pytest.raises(ValueError, match=f"{name}.* refuses.*empty"):
            ao.plan(ao.matmul, *empty, kernel=name)
