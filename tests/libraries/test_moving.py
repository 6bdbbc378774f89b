"""Arrays that move between libraries, devices and processes."""

import pickle
import tracemalloc

import array_api_strict
import numpy as np
import pytest

import arrayops as ao
from arrayops._formats.layout import serial
from arrayops._ops import packing, pickling
from arrayops_conformance.arrays import host
from arrayops_conformance.bounds import assert_product, assert_same
from arrayops_conformance.weights import rounded, weight

DEVICES = array_api_strict.__array_namespace_info__().devices()


@pytest.mark.parametrize("device", DEVICES, ids=str)
def test_every_device_of_array_api_strict(tmp_path, rng, device):
    xp, values = array_api_strict, rng.standard_normal((17, 64), np.float32)
    ao.save(tmp_path / "model.gguf", {"q": ao.quantize(values, "q8_0"), "x": values})
    model = ao.load(tmp_path / "model.gguf", xp=xp, device=device)
    q, x, want = model["q"], model["x"], rounded(values, "q8_0")
    codes, scales, scheme, *_ = q.to_parts()
    ours = ao.array_namespace(q)
    for made in (
        ao.from_parts(codes, scales, scheme),
        ao.concat(ao.split(q, [5])),
        ao.stack([q, q])[1],
        ao.tile(q, (2, 1))[17:],
    ):
        assert made.device == device
        assert_same(ao.to_device(made, xp=np), want, quantized=True)
    results = [ao.matmul(x, q.mT), ao.softmax(q), ao.layer_norm(x), ao.gelu(x), ao.logsumexp(x), q * 2, q[3]]
    results += [ours.zeros_like(q), ours.exp(q), ao.pack(x), ao.quantize(x, "iq4_nl")]
    assert {result.device for result in results} == {device}
    assert_product(ao.to_device(results[0], xp=np), host(values), want.T)


@pytest.mark.parametrize("device", DEVICES, ids=str)
def test_quantize_on_every_device_of_array_api_strict(rng, device):
    values = rng.standard_normal((17, 64), np.float32)
    x = array_api_strict.asarray(values, device=device)
    try:
        array_api_strict.argmax(x)
    except ValueError:
        pytest.skip("array-api-strict's own searching functions give int64, which this device lacks")
    for format in ("q4_0", "q8_0", "mxfp4"):
        q = ao.quantize(x, format)
        assert q.device == device
        assert_same(ao.to_device(q, xp=np), rounded(values, format), quantized=True)


def test_our_namespace_names_its_library(rng):
    q, values = weight(np, rng, (2, 32))
    strict = ao.array_namespace(array_api_strict.ones(1))
    for moved in (ao.to_device(q, xp=strict), strict.asarray(q)):
        assert ao.array_namespace(moved) is strict
        assert_same(moved, values, quantized=True)


def test_numpy_and_jax_share_a_weight_that_neither_then_changes(rng):
    jnp = pytest.importorskip("jax.numpy")
    (q, values), (other, _) = weight(np, rng, (32, 64)), weight(np, rng, (32, 64))
    there = ao.to_device(q, xp=jnp)
    back = ao.to_device(there, xp=np)
    if there.buffers[0].device.platform == "cpu":
        assert all(map(np.shares_memory, back.buffers, q.buffers))
        assert ao.array_namespace(q, jnp.ones(1)) is ao.array_namespace(there)
        assert_same(jnp.zeros(64) + q, values)
    assert_same(ao.assign(back, other[:3], start=1)[1:4], host(other)[:3], quantized=True)
    assert_same(there, values, quantized=True)


def test_the_namespace_under_jit(rng):
    jax = pytest.importorskip("jax")
    (q, values), x = weight(jax.numpy, rng, (16, 32)), jax.numpy.ones((2, 32))

    @jax.jit
    def function(x, q):
        xp = ao.array_namespace(x, q)
        return (
            xp.matmul(x, xp.matrix_transpose(q)),
            xp.abs(q) + xp.zeros_like(q),
            -q,
            xp.astype(q, xp.float16),
        )

    product, size, negated, narrow = function(x, q)
    assert_product(product, host(x), values.T)
    assert_same(size, abs(values))
    assert_same(negated, -values)
    assert_same(narrow, values.astype(np.float16), quantized=True)


def test_a_pickle_of_another_layout_is_repacked(rng):
    q, values = weight(np, rng, (17, 256), "q4_k")
    restore, (_, stored, _, *others) = pickle.loads(pickle.dumps(q.mT.__reduce__()))
    other = serial(stored)
    restored = restore(tuple(packing.to_layout(q, other)), stored, pickling.describe(other), *others)
    assert_same(restored, values.T, quantized=True)


@pytest.mark.parametrize("kind", ["quantized", "portable", "transposed", "strided stack"])
def test_take_reads_only_the_rows_that_it_takes(rng, kind):
    q, values = weight(np, rng, (1 << 16, 64))
    rows, table = np.array([3, -1]), q
    if kind == "portable":
        table, rows = (ao.to_device(x, xp=array_api_strict) for x in (q, rows))
    elif kind == "transposed":
        table = np.asfortranarray(values)
    elif kind == "strided stack":
        table, values = ao.stack(ao.split(q, 256))[:, :240], values.reshape(256, 256, 64)[:, :240]
    ao.take(table, rows, axis=0)
    tracemalloc.start()
    try:
        taken, (_, peak) = ao.take(table, rows, axis=0), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < q.nbytes / 10
    assert_same(ao.dequantize(taken), values[[3, -1]])
