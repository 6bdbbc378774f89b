"""Tests that need four devices. `test_sharding.py` runs them in a process that has those."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import arrayops as ao
from arrayops_conformance.arrays import host, normal
from arrayops_conformance.bounds import assert_close, assert_dense, assert_product, assert_same
from arrayops_conformance.oracles import expected
from arrayops_conformance.schemes import from_parts
from arrayops_conformance.weights import weight

SPLITS = {
    "rows": (P("data", None), P("model", None)),
    "k": (P("data", "model"), P(None, "model")),
    "rows and k": (P(), P("data", "model")),
    "batch": (P(("data", "model")), P()),
    "one axis for both": (P("model"), P(("model", "data"), None)),
}


@pytest.fixture(params=["Auto", "Explicit"])
def mesh(request):
    return jax.make_mesh((2, 2), ("data", "model"), (getattr(AxisType, request.param),) * 2)


def put(mesh, x, spec):
    return ao.to_device(x, NamedSharding(mesh, spec))


def run_in_place(function, *args):
    """The result, which must come from our kernels with no bytes of a weight sent anywhere."""
    compiled = jax.jit(function).lower(*args).compile()
    assert not re.findall(
        r"u8\[.* (?:all-gather|all-to-all|all-reduce|collective-permute)", compiled.as_text()
    )
    assert 'custom_call_target="arrayops"' in compiled.as_text()
    return compiled(*args)


@pytest.mark.parametrize("split", SPLITS)
def test_both_passes(rng, mesh, split):
    (q, values), x, bias = (
        weight(np, rng, (128, 512), "q4_k"),
        normal(np, rng, (8, 512)),
        normal(np, rng, 128),
    )
    operands = put(mesh, x, SPLITS[split][0]), put(mesh, q, SPLITS[split][1]), put(mesh, bias, P())

    def layer(x, q, bias):
        return ao.matmul(x, q.mT, bias=bias, activation=ao.relu)

    want = np.maximum(x @ values.mT + bias, 0)
    assert_close(run_in_place(layer, *operands), want, 1e-5)
    assert_close(layer(*operands), want, 1e-5)
    with jax.set_mesh(mesh):
        gradient = run_in_place(jax.grad(lambda *args: layer(*args).sum()), *operands)
    assert_product(gradient, 1.0 * (want > 0), values)


@pytest.mark.parametrize("split", ["rows", "k"])
def test_permuted_columns(rng, mesh, split):
    (q, values), x = from_parts(np, rng, "zeros", (64, 256), permuted=True), normal(np, rng, (8, 256))
    x, q = put(mesh, x, SPLITS[split][0]), put(mesh, q, SPLITS[split][1])
    assert_product(run_in_place(lambda x, q: x @ q.mT, x, q), host(x), values.mT)
    assert_close(q, values, 2e-7)


def test_a_transposed_stack_with_an_index(rng, mesh):
    (q, values), x = weight(np, rng, (3, 64, 40)), normal(np, rng, (4, 1, 1, 40), "float16")
    w, routes = put(mesh, q.mT, P(None, None, "model")), rng.integers(0, 3, (4, 2))
    assert w.device.spec == P(None, None, "model")
    got = run_in_place(
        lambda x, w, i: ao.matmul(x, w, index=i), put(mesh, x, P("data")), w, put(mesh, routes, P("data"))
    )
    assert got.sharding.is_equivalent_to(NamedSharding(mesh, P("data", None, None, "model")), 4)
    assert_product(got, host(x), values[routes].mT, dtype="float16")


def test_a_sum_over_k_is_replicated(rng, mesh):
    (q, values), x = weight(np, rng, (17, 128)), normal(np, rng, (3, 128))
    got = run_in_place(jax.vmap(ao.matmul, (None, 0)), put(mesh, q, P(None, "model")), put(mesh, x, P()))
    assert got.sharding.is_fully_replicated
    assert_product(got, host(x), values.mT)


@pytest.mark.parametrize("axes", [{"data", "model"}, {"model"}], ids=["all", "some"])
def test_shard_map(rng, mesh, axes):
    (up, a), (down, b), x = weight(np, rng, (64, 40)), weight(np, rng, (17, 64)), normal(np, rng, (4, 40))
    specs = P("data" if "data" in axes else None), P("model"), P(None, "model")
    operands = put(mesh, x, P("data")), put(mesh, up, specs[1]), put(mesh, down, specs[2])

    @jax.shard_map(mesh=mesh, in_specs=specs, out_specs=specs[0], axis_names=axes)
    def block(x, up, down):
        return jax.lax.psum(ao.tanh(x @ up.mT) @ down.mT, "model")

    hidden = np.tanh(x @ a.mT)
    with jax.set_mesh(mesh):
        got = run_in_place(block, *operands) if len(axes) == 2 else jax.jit(block)(*operands)
        gradient = jax.jit(jax.grad(lambda *args: block(*args).sum()))(*operands)
    assert_close(got, hidden @ b.mT, 1e-5)
    assert_close(gradient, ((1 - hidden**2) * b.sum(0)) @ a, 1e-5)


@pytest.mark.parametrize("op", ["gelu", "softmax", "logsumexp", "layer_norm"])
def test_dense_ops_gather_nothing(rng, mesh, op):
    values = normal(np, rng, (8, 64))
    compiled = jax.jit(getattr(ao, op)).lower(x := put(mesh, values, P("data", "model"))).compile()
    assert "all-gather" not in compiled.as_text()
    assert_dense(compiled(x), expected(op, host(values)))


def test_dense_products_and_decoding(rng, mesh):
    (q, values), x, rows = weight(np, rng, (64, 64)), normal(np, rng, (4, 64)), np.array([63, 0, 5, 33])
    for spec in (P("model"), P(None, "model")):
        sharded = put(mesh, q, spec)
        assert_same(ao.dequantize(sharded), values)
        assert_same(ao.take(sharded, put(mesh, rows, P("data")), axis=0), values[rows])
        assert_product(ao.matmul(put(mesh, x, P("data")), ao.dequantize(sharded).mT), host(x), values.mT)
        assert_same(ao.to_device(sharded, xp=np), values, quantized=True)


def test_shards_must_be_whole_tiles(rng, mesh):
    q, _ = weight(np, rng, (48, 40))
    with pytest.raises(ValueError, match="multiple of 16"):
        put(mesh, q, P("model"))
    with pytest.raises(ValueError, match="multiple of 32"):
        put(mesh, q.mT, P("model"))
    split = jax.device_put(q, NamedSharding(mesh, P(None, "model")))
    with pytest.raises(ValueError, match="multiple of 32"):
        jax.shard_map(ao.dequantize, mesh=mesh, in_specs=P(None, "model"), out_specs=P(None, "model"))(split)


def test_two_devices_are_both_named(rng):
    q, _ = weight(np, rng, (16, 32))
    with pytest.raises(ValueError, match=r"cpu:0.*cpu:1.*to_device"):
        jnp.ones(32, device=jax.devices()[0]) @ ao.to_device(q, jax.devices()[1]).mT
