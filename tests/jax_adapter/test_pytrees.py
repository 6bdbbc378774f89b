"""A quantized array among other pytrees, and on its way between NumPy and JAX."""

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import arrayops as ao
from arrayops_conformance.arrays import host, normal
from arrayops_conformance.bounds import assert_product, assert_same
from arrayops_conformance.weights import gguf_values, random_blocks, weight


def test_there_and_back(rng):
    q, values = weight(np, rng, (2, 17, 33))
    for there in (ao.to_device(q.mT, xp=jnp), q.mT.to_device(jax.devices()[0]), jax.device_put(q.mT)):
        assert all(isinstance(buffer, jax.Array) for buffer in there.buffers)
        assert there.device == jax.devices()[0]
        assert_same(there, values.mT, quantized=True)
        for back in (ao.to_device(there, xp=np), jax.device_get(there)):
            assert_product(np.ones((1, 33), np.float32) @ back, np.ones((1, 33)), values.mT)
    dense = ao.to_device(values.astype(">f2"), xp=jnp)
    assert (dense.dtype, type(ao.to_device(dense, xp=np))) == (jnp.float16, np.ndarray)


def test_only_a_quantized_weight_may_stay_on_the_host(rng):
    (q, values), x = weight(np, rng, (17, 32)), normal(jnp, rng, (2, 32))
    for product in (lambda x: x @ q.mT, jax.jit(lambda x: (q @ x.mT).mT)):
        assert isinstance(product(x), jax.Array)
        assert_product(product(x), host(x), values.mT)
    assert_same(jax.jit(lambda i: ao.take(q, i, axis=0) + q[i])(jnp.array([3])), 2 * values[[3]])
    for operands in ((x, ao.dequantize(q).mT), (np.asarray(x), ao.to_device(q, xp=jnp).mT)):
        with pytest.raises(TypeError, match=r"(numpy.*jax|jax.*numpy).*to_device"):
            ao.matmul(*operands)


def test_other_leaves_are_carried(rng):
    q, _ = weight(jnp, rng, (17, 33))
    structure = jax.tree.structure(q)
    for other in (jax.eval_shape(lambda: q), jax.tree.map(lambda _: 0, q), jax.tree.map(jnp.float32, q)):
        assert jax.tree.structure(other) == structure
        with pytest.raises(TypeError, match=r"uint8.*q4_0"):
            other @ jnp.ones(33)
    assert jax.eval_shape(lambda q: q @ jnp.ones(33), jax.eval_shape(lambda: q)).shape == (17,)
    assert [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(q)] == [".codes", ".scales"]


def test_load(rng, tmp_path):
    blocks, writer = random_blocks(rng, "q4_k", (17, 256)), gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    writer.add_tensor("w", blocks, raw_dtype=gguf.GGMLQuantizationType.Q4_K)
    writer.add_tensor("b", np.ones(17, np.float16))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    model, x = ao.load(tmp_path / "m.gguf", xp=jnp), normal(jnp, rng, (2, 256))
    assert isinstance(model["w"].buffers[0], jax.Array)
    assert_product(
        ao.matmul(x, model["w"].mT, bias=model["b"]), host(x), gguf_values(blocks, "q4_k").mT, bias=1
    )


def test_float64_needs_x64(rng):
    with pytest.raises(TypeError, match="jax_enable_x64"):
        ao.dequantize(weight(jnp, rng, (16, 32))[0], dtype=np.float64)


def test_an_equinox_module(rng):
    eqx = pytest.importorskip("equinox")

    class Linear(eqx.Module):
        weight: ao.QuantizedArray
        bias: jax.Array

    (q, values), x = weight(jnp, rng, (17, 33)), normal(jnp, rng, (2, 33))

    @eqx.filter_jit
    def step(layer):
        change = eqx.filter_grad(lambda m: ao.matmul(x, m.weight.mT, bias=m.bias).sum())(layer)
        return eqx.apply_updates(layer, change)

    layer = step(Linear(q, jnp.zeros(17)))
    assert_same(layer.weight, values, quantized=True)
    assert_same(layer.bias, np.full(17, 2))


@pytest.mark.parametrize("kind", ["bare", "data", "Variable"])
def test_a_flax_module(rng, kind):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # It can lag behind JAX.
    (q, values), x = weight(jnp, rng, (17, 33)), normal(jnp, rng, (2, 33))

    class Linear(nnx.Module):
        def __init__(self):
            self.weight, self.bias = getattr(nnx, kind, lambda q: q)(q), nnx.Param(jnp.zeros(17))

        def __call__(self, x):
            return ao.matmul(x, self.weight.mT, bias=self.bias[...])

    layer = Linear()
    assert_product(nnx.jit(lambda m: m(x))(layer), host(x), values.mT)
    assert_product(jax.jit(lambda m: m(x))(nnx.merge(*nnx.split(layer))), host(x), values.mT)
    assert_same(nnx.jit(nnx.grad(lambda m: m(x).sum()))(layer)["bias"][...], np.full(17, 2))


def test_off_the_host_only_quantize_waits_for_its_check(monkeypatch):
    monkeypatch.setattr("arrayops_jax.ADAPTER.takes_host_weights", lambda _: False)
    assert np.isnan(ao.take(jnp.ones(3), jnp.array([3]))).all()
    with pytest.raises(ValueError, match=r"nan at \(0, 0\)"):
        ao.quantize(jnp.full((1, 32), jnp.nan), "q4_0")
