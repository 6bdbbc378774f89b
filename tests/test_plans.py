"""Plans on NumPy: which kernel really runs, and what planning leaves alone."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import array_api_strict
import numpy as np
import pytest

import arrayops as ao
from arrayops import _dispatch
from arrayops_conformance.bounds import assert_product
from arrayops_conformance.schemes import from_parts
from arrayops_conformance.watching import Watcher, forget_plans
from arrayops_conformance.weights import weight
from arrayops_numpy import ADAPTER


@pytest.fixture
def ran():
    """Gives the names of the kernels that a call launches."""
    watcher = Watcher()

    def launched(function, *args, **options):
        watcher.launched.clear()
        function(*args, **options)
        return list(watcher.launched)

    forget_plans()
    with watcher.watching(np):
        yield launched
    forget_plans()


@pytest.fixture
def x(rng):
    return rng.standard_normal((2, 256), np.float32)


@pytest.fixture
def q(rng):
    return weight(np, rng, (17, 256))[0]


@pytest.mark.parametrize("kind", ["plain", "permuted", "two quantized", "byte-swapped"])
def test_a_forced_kernel_runs_and_plain_calls_keep_theirs(rng, ran, x, q, kind):
    w = from_parts(np, rng, "int8 rows", (17, 256), permuted=True)[0].mT if kind == "permuted" else q.mT
    x = {"two quantized": ao.quantize(x, "q8_0"), "byte-swapped": x.astype(">f4")}.get(kind, x)
    for _ in range(2):
        for name in (None, "cpu-matmul-tiled", "portable", "cpu-matmul-int8"):
            plan = ao.plan(ao.matmul, x, w, precision="int8", kernel=name)
            assert plan.kernel == (name or "cpu-matmul-int8")
            assert ran(plan, x, w)[-1:] == ([] if name == "portable" else [plan.kernel])
            assert ran(ao.matmul, x, w, precision="int8")[-1] == "cpu-matmul-int8"


def test_a_quantized_operand_of_a_dense_op(ran, q):
    plan = ao.plan(ao.softmax, q)
    assert (plan.kernel, plan.shape, plan.nbytes) == ("cpu-fused", q.shape, q.nbytes + 4 * q.size)
    assert ran(ao.plan(ao.softmax, q, kernel="cpu-fused"), q) == ["cpu-decode", "cpu-fused"]
    assert ran(ao.plan(ao.softmax, q, kernel="portable"), q) == []


def test_another_thread_keeps_its_kernels_while_one_is_forced(ran, monkeypatch, x, q):
    inside, done, stage = threading.Event(), threading.Event(), ADAPTER.stage

    def waiting(definition):
        def call(*operands):
            inside.set()
            assert done.wait(60)
            return definition(*operands)

        return stage(call)

    monkeypatch.setattr(ADAPTER, "stage", waiting)
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(ao.plan(ao.matmul, x, q.mT, kernel="portable"), x, q.mT)
        assert inside.wait(60)
        try:
            assert ran(ao.matmul, x, q.mT) == ["cpu-matmul-tiled"]
        finally:
            done.set()
    assert_product(result.result(), x.astype(float), np.asarray(q, float).mT)
    assert _dispatch.run is _dispatch.direct


def test_planning_builds_and_keeps_nothing(monkeypatch, x, q):
    unbuildable = [replace(kernel, build=None) for kernel in ADAPTER.kernels(x)]
    monkeypatch.setattr(ADAPTER, "kernels", lambda _: unbuildable)
    before, huge = list(_dispatch._plans), ao.Spec((2**40, 256), np.float16)
    plan = ao.plan(ao.matmul, huge, q.mT, activation=ao.silu, dtype=np.float32)
    assert (plan.shape, plan.dtype, plan.flops) == ((2**40, 17), np.float32, 2**41 * 17 * 256)
    assert ao.plan(ao.logsumexp, huge, axis=0).shape == (256,)
    assert ao.plan(ao.sigmoid, q).kernel == "cpu-fused"
    assert list(_dispatch._plans) == before


def test_a_plan_keeps_only_its_options(rng):
    x, w, bias = (rng.standard_normal(shape, np.float32) for shape in ((2, 32), (32, 17), 17))
    plan = ao.plan(ao.matmul, x, w, bias=bias)
    assert plan == ao.plan(ao.matmul, x + 1, w, bias=bias) != ao.plan(ao.matmul, x, w, bias=bias + 1)
    assert_product(plan(x, w), x.astype(float), w.astype(float), bias=bias)
    alive = list(map(weakref.ref, (x, w, bias)))
    del x, w, bias
    assert [ref() is None for ref in alive] == [True, True, False]
    del plan
    gc.collect()
    assert alive[-1]() is None


def test_an_option_that_is_a_spec_must_be_passed(x):
    mask = np.arange(512).reshape(2, 256) < 257
    plan = ao.plan(ao.softmax, ao.Spec((None, 256), "float32"), where=ao.Spec((None, 256), bool))
    assert plan(x, where=mask)[1].tolist() == [1] + [0] * 255
    with pytest.raises(TypeError, match="where"):
        plan(x)


def test_the_choice_may_change_with_the_rows():
    w, rows = np.ones((512, 512), np.float32), ao.Spec((None, 512), np.float32)
    few, many = str(ao.plan(ao.matmul, rows, w)).split("with 4096 rows")
    assert "cpu-matmul-dense  chosen" in few
    assert "cpu-matmul-dense  refused: the framework's own float32 product is as fast" in many
    assert "portable          chosen, as no kernel accepts" in many
    plan = ao.plan(ao.matmul, rows, w, kernel="cpu-matmul-dense")
    assert (plan(w[:2], w) == 512).all()
    with pytest.raises(ValueError, match="'cpu-matmul-dense' refuses this call: the framework's own"):
        plan(w, w)


def test_a_dtype_tells_the_library():
    plan = ao.plan(ao.silu, ao.Spec((3,), array_api_strict.float32))
    assert (plan.kernel, plan.dtype) == ("portable", array_api_strict.float32)
    with pytest.raises(ValueError, match=r"in numpy, not float32 .* in array_api_strict"):
        ao.plan(ao.silu, np.ones(3, np.float32))(array_api_strict.ones(3, dtype=array_api_strict.float32))


@pytest.mark.parametrize(
    ("op", "dtype", "options", "bound"),
    [
        (ao.sigmoid, "float32", {}, 4 * 2**-23),
        (ao.erf, "bfloat16", {}, 2**-7),
        (ao.softmax, "float16", {}, 1e-3),
        (ao.max, "float16", {}, 0),
        (ao.sum, "int32", {}, 0),
        (ao.dequantize, "float32", {"dtype": np.float16}, 2**-11),
        (ao.dequantize, "float16", {"dtype": np.float32}, 0),
    ],
)
def test_error_bounds(op, dtype, options, bound):
    assert ao.plan(op, ao.Spec((4, 4), dtype), **options).error_bound == bound


def test_filters():
    def names(*args, **filters):
        *found, last = ao.kernels(*args, xp=np, **filters)
        assert last == "portable"
        return [name.removeprefix("cpu-") for name in found]

    assert names(ao.matmul) == ["matmul-small", "matmul-int8", "matmul-tiled", "matmul-dense"]
    assert names(ao.matmul, format="Q4_K", precision="int8") == ["matmul-int8", "matmul-tiled"]
    assert names(ao.matmul, format="q4_k", precision="full") == ["matmul-tiled"]
    assert names(ao.matmul, format="fp8") == names(ao.matmul, format="float16") == ["matmul-tiled"]
    assert names(ao.matmul, format=ao.Scheme(6, 32, np.linspace(-1, 2, 64) ** 3)) == []
    assert names(ao.matmul, dtype=np.int8) == ["matmul-dense"]
    assert names(ao.matmul, dtype="float64") == names(ao.softmax, dtype=np.int32) == []
    assert names(format="q8_0", precision="full") == ["matmul-tiled", "decode"]
    assert names(ao.dequantize) == names(ao.take) == ["decode"]
    assert [f"cpu-{name}" for name in names()] == [kernel.name for kernel in ADAPTER.kernels(None)]
    assert set(ao.kernels(xp=np)) <= set(ao.kernels())
    assert ao.kernels(xp=array_api_strict) == ("portable",)


def test_a_kernel_for_unusual_sizes_is_listed(monkeypatch):
    (dense,) = (kernel for kernel in ADAPTER.kernels(None) if kernel.name == "cpu-matmul-dense")
    odd = replace(dense, name="odd", refusal=lambda p: None if p.x.shape[-1] == 77 else "it needs K = 77")
    monkeypatch.setattr(ADAPTER, "kernels", lambda _: [odd])
    assert ao.kernels(ao.matmul, xp=np) == ("odd", "portable")
    assert ao.kernels(ao.silu, xp=np) == ("portable",)


def test_every_format_has_a_layout_and_kernels():
    for format in (*ao.formats(), ao.Scheme(3, "row"), ao.Scheme(4, 7, symmetric=False)):
        assert ao.layouts(format) == ("tiled",)
        assert "cpu-matmul-tiled" in ao.kernels(ao.matmul, format=format)


def test_bad_arguments(x, q):
    for call, error, message in [
        (lambda: ao.plan(np.matmul, x, x), TypeError, "op must be one of arrayops' functions matmul"),
        (lambda: ao.plan("matmul", x, x), TypeError, "not 'matmul'"),
        (lambda: ao.plan(ao.matmul, x), TypeError, "cannot plan matmul.*x2"),
        (lambda: ao.plan(ao.matmul, x, q), ValueError, r"did you mean `x2.mT`"),
        (lambda: ao.plan(ao.matmul, ao.Spec((None, 5), "float32"), q.mT), ValueError, "inner sizes"),
        (lambda: ao.plan(ao.silu, [1.0]), TypeError, "asarray"),
        (lambda: ao.plan(ao.silu, None), TypeError, "asarray"),
        (lambda: ao.plan(ao.silu, ao.Spec((2,), "int8")), TypeError, "int8"),
        (lambda: ao.plan(ao.silu, x, kernel="cpu-decode"), ValueError, "names are cpu-fused, portable"),
        (lambda: ao.plan(ao.matmul, x, q.mT, kernel="cpu-matmul-int8"), ValueError, "needs precision='int8'"),
        (lambda: ao.Spec((-1, 2), "float32"), ValueError, "None stands for any"),
        (lambda: ao.Spec(3, "float32"), TypeError, "shape must be"),
        (lambda: ao.Spec((3,), "float"), TypeError, "dtype must be"),
        (lambda: ao.Spec((3,), None), TypeError, "dtype"),
        (lambda: ao.kernels(precision="int4"), ValueError, "precision"),
        (lambda: ao.kernels(format="q9"), ValueError, "q4_0"),
        (lambda: ao.layouts("q9"), ValueError, "q4_0"),
        (lambda: ao.layouts(4), TypeError, "Scheme"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert _dispatch.run is _dispatch.direct
