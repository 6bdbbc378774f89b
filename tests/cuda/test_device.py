"""What only a real GPU can show. Without one, all of it is skipped."""

import gc
import threading
from importlib.util import find_spec

import numpy as np
import pytest

import arrayops as ao
from arrayops_conformance.arrays import array, host, normal
from arrayops_conformance.bounds import assert_product, assert_same
from arrayops_conformance.weights import FORMATS, weight
from kernel_cases import *  # noqa: F403


@pytest.fixture
def jax(cupy):
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("JAX has no GPU")
    return jax


def calls(cupy, rng):
    """Every kind of op, as functions of one array."""
    (q, _), (stack, _), w = (
        weight(cupy, rng, (96, 2048)),
        weight(cupy, rng, (3, 32, 2048)),
        normal(cupy, rng, (2048, 512), "float16"),
    )
    start, routes, cache = cupy.asarray(3), cupy.arange(64) % 3, cupy.zeros((80, 2048), "float16")
    return [
        lambda x: x[:1] @ q.mT,
        lambda x: ao.matmul(x, q.mT, scale=0.5, activation=ao.silu),
        lambda x: ao.matmul(x[:, None], stack.mT, index=routes),
        lambda x: ao.matmul(x, w),
        lambda x: ao.softmax(x, axis=None),
        lambda x: ao.rms_norm(x),
        lambda x: ao.take(ao.quantize(x, "q8_0"), routes, axis=0),
        lambda x: ao.dequantize(ao.concat([ao.quantize(x, "mxfp4")[1:]] * 2)),
        lambda x: ao.take(x, routes, axis=0),
        lambda x: ao.assign(cache, x, start=start),
    ]


def test_a_graph_replays_on_new_values_and_keeps_to_its_own_memory(cupy, rng):
    """A capture fails on any wait for the device, and the first call is inside it."""
    x, functions = normal(cupy, rng, (64, 2048), "float16"), calls(cupy, rng)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        for function in functions[:6]:
            stream.begin_capture()
            result = function(x)
            graph = stream.end_capture()
            bystanders = [cupy.full(1 << size, 7, "uint8") for size in range(9, 24) for _ in range(3)]
            x[...] = normal(cupy, rng, x.shape, "float16")
            graph.launch()
            assert_same(result, host(function(x)))
            assert all(bool((block == 7).all()) for block in bystanders)


def test_portable_ops_can_be_captured(cupy, rng):
    x, functions = normal(cupy, rng, (64, 2048), "float16"), calls(cupy, rng)[6:]
    cupy.cuda.Device().synchronize()
    with (
        cupy.cuda.Stream(non_blocking=True) as stream,
        cupy.cuda.using_allocator(cupy.cuda.MemoryPool().malloc),
    ):
        stream.begin_capture()
        results = [function(x) for function in functions]
        graph = stream.end_capture()
        x[...] = 2 * x[::-1]
        graph.launch()
        for got, function in zip(list(map(host, results)), functions, strict=True):
            np.testing.assert_array_equal(got, host(function(x)))


def test_a_destroyed_graph_lets_go_of_its_scratch(cupy):
    pool, x = cupy.cuda.MemoryPool(), cupy.ones(1 << 20, "float32")
    with cupy.cuda.Stream(non_blocking=True) as stream, cupy.cuda.using_allocator(pool.malloc):
        stream.begin_capture()
        ao.sum(x)
        graph = stream.end_capture()
        assert pool.used_bytes() > 0
        del graph
        for _ in range(1000):  # CUDA tells of it from a thread of its own.
            gc.collect(0), cupy.cuda.Device().synchronize(), ao.sum(x)
        assert pool.used_bytes() == 0


def test_work_follows_the_callers_stream_in_any_thread(cupy, rng):
    (q, values), found = weight(cupy, rng, (96, 2048)), {}
    cupy.cuda.Device().synchronize()

    def work(i):
        with cupy.cuda.Stream(non_blocking=True):
            x = cupy.zeros((1 << 14, 2048), "float16")
            for _ in range(20):  # Long enough that a product on another stream would come too early.
                x += i
            found[i] = host(x[-40:] @ q.mT)

    threads = [threading.Thread(target=work, args=(i,)) for i in range(1, 9)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for i in range(1, 9):
        assert_product(found[i], np.full((40, 2048), 20.0 * i), values.mT, dtype="float16")


def test_work_follows_the_arrays_device(cupy, rng):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("there is one GPU")
    with cupy.cuda.Device(1):
        x, functions = normal(cupy, rng, (64, 2048), "float16"), calls(cupy, rng)
    for function in functions[1:2] + functions[3:]:
        assert function(x).device.id == 1


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("format", FORMATS)
def test_a_full_card_on_each_tile(cupy, rng, format, dtype):
    """Races between a kernel's warps show only when the multiprocessors are crowded."""
    some, values = weight(cupy, rng, (64, 2048), format)
    for copies, m in ((224, 1), (224, 16), (224, 32), (448, 64), (224, 512), (64, 1100)):
        x = normal(cupy, rng, (m, 2048), dtype)
        got = (x @ ao.concat([some] * copies).mT).reshape(m, copies, 64)
        assert bool((got.view("uint16") == got[:, :1].view("uint16")).all()) or m > 1000
        assert_product(got[:, -1], host(x), values.mT, dtype=dtype)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_a_full_card_on_the_other_products(cupy, rng, dtype):
    (q, values), x = weight(cupy, rng, (1024, 256), "q8_0"), normal(cupy, rng, (500, 1024), dtype)
    wide, want = ao.concat([q] * 56, axis=1), np.tile(values, 56)
    assert_product(x @ wide, host(x), want, dtype=dtype)
    dense = ao.dequantize(wide, dtype=x.dtype)
    for w in (dense, dense.mT.copy().mT, ao.pack(dense)):
        assert_product(ao.matmul(x, w, scale=2), host(x), host(dense), scale=2, dtype=dtype)
    a, b = rng.integers(-128, 128, (500, 1024)), rng.integers(-128, 128, (1024, 14336))
    assert_same(ao.matmul(array(cupy, a, "int8"), array(cupy, b, "int8"), dtype=cupy.int32), a * 1.0 @ b)


def test_offsets_past_32_bits(cupy, rng):
    if cupy.cuda.runtime.memGetInfo()[0] < 24 << 30:
        pytest.skip("it needs 24 GiB of the GPU's memory")
    (q, values), last = weight(cupy, rng, (17, 1024)), normal(cupy, rng, (1, 1024), "float16")
    x = cupy.zeros((2**21 + 3, 1024), "float16")
    x[-1] = last[0]
    assert_product((x @ q.mT)[-1:], host(last), values.mT, dtype="float16")
    assert_same(ao.relu(x)[-1:], np.maximum(host(last), 0))
    assert_same(ao.softmax(x)[-1:], host(ao.softmax(last)))
    assert float(ao.max(x)) == host(last).max()
    assert_same(ao.sum(x, axis=0), host(last)[0])
    tall = ao.concat([q[:16]] * 1024)
    tall = ao.concat([tall] * 256 + [q])
    assert_product((last @ tall.mT)[:, -17:], host(last), values.mT, dtype="float16")
    assert_same(ao.take(tall, array(cupy, [-1]), axis=0), values[-1:])


def test_neither_pytorch_nor_a_c_compiler_is_needed(cupy, python, tmp_path):
    script = """
import sys, cupy, arrayops as ao
x = cupy.ones((40, 64), "float16")
print(float(ao.sum(x @ ao.quantize(x, "q4_0").mT, dtype="float32")), "torch" in sys.modules)
"""
    assert python("-c", script, CC="false", TRITON_CACHE_DIR=tmp_path).split() == ["102400.0", "False"]


def test_without_triton_the_portable_code_runs_and_says_so_once(cupy, python):
    script = """
import sys, warnings, cupy, arrayops as ao
sys.modules["triton"] = None
x = cupy.ones((40, 64), "float16")
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    print(float(ao.sum(x @ ao.quantize(x, "q4_0").mT, dtype="float32")))
for warning in caught:
    print(warning.message)
"""
    total, warning = python("-c", script).splitlines()
    assert total == "102400.0"
    assert "cuda12" in warning


@pytest.mark.parametrize(("m", "dtype"), [(1, "float32"), (40, "float16"), (1100, "bfloat16")])
def test_jit_runs_the_same_kernels(jax, cupy, rng, m, dtype):
    (q, values), x = weight(jax.numpy, rng, (3, 512, 2048)), normal(jax.numpy, rng, (m, 2049), dtype)

    @jax.jit
    def layers(x, q):  # Enough calls for XLA to make a graph of them.
        return [x[:, i % 2 :][:, :2048] @ q[i % 3].mT for i in range(6)]

    assert layers.lower(x, q).as_text().count("custom_call @arrayops") == 6
    for _ in range(3):
        for i, got in enumerate(layers(x, q)):
            assert_product(got, host(x)[:, i % 2 :][:, :2048], values[i % 3].mT, dtype=dtype)


def test_gradients_and_loops_under_jit(jax, rng):
    (q, values), x = weight(jax.numpy, rng, (3, 64, 64)), normal(jax.numpy, rng, (5, 64))

    def total(x):
        return jax.lax.fori_loop(0, 3, lambda i, x: ao.matmul(x, q.mT, index=i), x).sum()

    assert_product(jax.jit(jax.grad(total))(x), np.ones((5, 64)), values[2] @ values[1] @ values[0])


def test_arrays_move_between_the_frameworks(cupy, rng):
    q, values = weight(np, rng, (17, 64))
    for xp in (cupy, *([pytest.importorskip("jax.numpy")] if find_spec("jax") else []), cupy, np):
        q = ao.to_device(q, xp=xp)
        assert_same(q, values, quantized=True)
    assert ao.to_device(q, cupy.cuda.Device(0)).device == cupy.cuda.Device(0)


def address(x):
    return x.unsafe_buffer_pointer() if hasattr(x, "unsafe_buffer_pointer") else x.data.ptr


def test_cupy_and_jax_share_memory(cupy, jax, rng):
    (q, values), x = weight(cupy, rng, (3, 48, 256)), normal(cupy, rng, (4, 256))
    there = ao.to_device(q, xp=jax.numpy)
    back = ao.to_device(there, xp=cupy)
    assert (
        list(map(address, q.buffers)) == list(map(address, there.buffers)) == list(map(address, back.buffers))
    )
    assert_product(ao.to_device(x, jax.devices()[0]) @ there.mT, host(x), values.mT)
    assert_product(x @ back.mT, host(x), values.mT)
    assert_same(ao.to_device(q[1:, 16:], xp=jax.numpy), values[1:, 16:], quantized=True)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int32", "bool"])
def test_any_dense_array_crosses_between_cupy_and_jax(cupy, jax, rng, dtype):
    values = rng.integers(0, 2, (5, 7))
    x = array(cupy, values, dtype)
    for key in (np.s_[...], np.s_[1:], np.s_[::-1, ::2], np.s_[2, 3], np.s_[:0]):
        there = ao.to_device(x[key], xp=jax.numpy)
        back = ao.to_device(there, xp=cupy)
        assert there.dtype == back.dtype == x.dtype
        assert_same(there, values[key])
        assert_same(back, values[key])


def test_assign_leaves_a_jax_array_that_cupy_borrowed(cupy, jax, rng):
    (q, values), (source, rows) = weight(jax.numpy, rng, (40, 64)), weight(cupy, rng, (3, 64))
    want = np.concatenate([values[:5], rows, values[8:]])
    for frozen, new in ((q, source), (ao.dequantize(q), ao.dequantize(source))):
        for options in ({"index": np.s_[5:8]}, {"start": 5}, {"start": cupy.asarray(5)}):
            got = ao.assign(ao.to_device(frozen, xp=cupy), new, **options)
            assert_same(got, want, quantized=frozen is q)
            assert_same(ao.dequantize(frozen) * 1, values)  # JAX keeps a host copy of what it has shown once.


def test_a_move_waits_for_the_stream_that_fills_the_array(cupy, jax):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.zeros(1 << 26, np.float32)
        for _ in range(50):
            x += 1
        there = ao.to_device(x, xp=jax.numpy)
        for _ in range(50):
            there = there + 1
        back = ao.to_device(there, xp=cupy)
        extremes = cupy.stack([back.min(), back.max()])
        stream.synchronize()
    assert_same(extremes, [100, 100])
