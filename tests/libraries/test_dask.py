"""What Dask adds to the conformance suite: chunks on every axis, laziness, and other processes."""

import os

import numpy as np
import pytest

import arrayops as ao
from arrayops_conformance.arrays import host
from arrayops_conformance.bounds import assert_dense, assert_product, assert_same
from arrayops_conformance.oracles import ORACLES
from arrayops_conformance.weights import rounded, weight

dask = pytest.importorskip("dask", reason="Dask is not installed")
da = pytest.importorskip("dask.array", reason="Dask's arrays are not installed")


@pytest.fixture
def values(rng):
    return rng.standard_normal((3, 37, 64), np.float32)


@pytest.fixture
def x(values):
    return da.from_array(values, (2, 20, 50))


def test_no_op_computes_anything(rng, x, values):
    def refuse(*_, **__):
        raise AssertionError("a graph was computed")

    (q, dense), rows = weight(np, rng, (21, 64)), da.from_array(np.array([36, 0, 5]), 2)
    with dask.config.set(scheduler=refuse):
        lazy = ao.quantize(x, "q8_0")
        product, added, taken = x @ q.mT, ao.take(x, rows[1:], axis=1)[0, 0] + q, ao.take(lazy, rows, axis=1)
        joined = ao.concat(ao.split(lazy, [5], axis=1)[::-1], axis=1)
        written = ao.assign(x, x[:, :2], start=rows[2], axis=1)
    stored = rounded(values, "q8_0")
    assert_product(product, host(x), dense.T)
    assert_dense(added, values[0, 0] + dense)
    assert_same(taken, stored[:, [36, 0, 5]])
    assert_same(joined, np.roll(stored, -5, 1), quantized=True)
    assert_same(written, np.concatenate([values[:, :5], values[:, :2], values[:, 7:]], 1))


@pytest.mark.parametrize("op", ["gelu", "mean", "logsumexp", "softmax", "rms_norm"])
def test_a_formula_spans_the_chunks(x, op):
    got = getattr(ao, op)(x)
    assert isinstance(got, da.Array)
    assert_dense(got, np.asarray(ORACLES[op](host(x))), size=1.0 if op == "mean" else 0.0)


def test_a_table_in_chunks_gives_a_product_in_chunks(rng):
    (q, values), queries = weight(np, rng, (50, 64)), rng.standard_normal((2, 64), np.float32)
    table = ao.concat([ao.to_device(part, xp=da) for part in ao.split(q, [32])])
    scores = da.from_array(queries) @ table.mT
    assert scores.chunks == ((2,), (32, 18))
    assert_product(scores, host(queries), values.T)


@pytest.mark.parametrize("kind", ["host", "lazy", "dense"])
def test_routes_and_a_bias_line_up_with_the_chunks(rng, x, kind):
    (q, values), routes = weight(np, rng, (4, 21, 64)), rng.integers(-4, 4, (2, 3))
    lazy = ao.concat([ao.to_device(part, xp=da) for part in ao.split(q, 2)])
    w, bias = {"host": q, "lazy": lazy, "dense": ao.dequantize(lazy)}[kind], da.ones((37, 21), chunks=9)
    got = ao.matmul(
        x, w.mT if kind != "dense" else w.swapaxes(1, 2), index=da.from_array(routes, 1), bias=bias
    )
    assert_product(got, host(x), values[routes].mT, bias=1.0)


def test_files_load_as_dask_arrays(tmp_path, rng):
    q, values = weight(np, rng, (17, 32))
    ao.save(tmp_path / "model.gguf", {"q": q, "norm": np.ones(3, np.float32)})
    model = ao.load(tmp_path / "model.gguf", xp=da)
    assert all(isinstance(x, da.Array) for x in (model["norm"], *model["q"].buffers))
    assert_same(ao.to_device(model["q"], xp=np), values, quantized=True)


def test_an_unknown_shape_is_refused_by_ops_and_left_to_dask_by_the_namespace(x, values):
    positive = x[0, 0][x[0, 0] > 0]
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        ao.sum(positive)
    assert float(ao.array_namespace(x).max(positive)) == values[0, 0].max()


def test_each_chunk_meets_the_cpu_kernel_on_a_cluster(rng):
    distributed = pytest.importorskip("distributed", reason="distributed is not installed")

    def watch():
        """In a worker, count the launches of products."""
        import arrayops_numpy
        from arrayops.extend import Matmul

        adapter = arrayops_numpy.ADAPTER
        bind, adapter.launched = adapter.bind, []

        def counting(problem, *others):
            launch = bind(problem, *others)

            def call(*operands):
                adapter.launched += [(problem.layout.scheme.bits, problem.x.shape[-2])]
                return launch(*operands)

            return call if isinstance(problem, Matmul) else launch

        adapter.bind = counting

    def launched():
        import arrayops_numpy

        return os.getpid(), arrayops_numpy.ADAPTER.launched

    (q, values), x = weight(np, rng, (21, 64)), rng.standard_normal((10, 64), np.float32)
    quiet = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs=quiet,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        client.run(watch)
        y = ao.softmax(da.from_array(x, (4, 32)) @ q.mT).compute()
        pids, launches = zip(*client.run(launched).values(), strict=True)
    assert os.getpid() not in pids
    assert sorted(launch for own in launches for launch in own) == [(4, 2), (4, 4), (4, 4)]
    np.testing.assert_allclose(y, ORACLES["softmax"](x @ values.T), 1e-4)
