"""What JAX compiles for us, and how it gets from one process to the next."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import arrayops as ao
from arrayops_conformance.arrays import host, normal
from arrayops_conformance.bounds import assert_product
from arrayops_conformance.weights import random_blocks, weight
from arrayops_jax import ffi, handlers

SIZE = 1024


@pytest.fixture
def q(rng):
    return ao.to_device(ao.from_bytes(random_blocks(rng, "q4_0", (SIZE, SIZE)), "q4_0", (SIZE, SIZE)), xp=jnp)


def largest_floats(compiled):
    return max(
        np.prod([*map(int, shape.split(","))]) for shape in re.findall(r"f32\[([\d,]+)\]", compiled.as_text())
    )


@pytest.mark.parametrize("where", ["argument", "constant", "host constant"])
def test_neither_pass_holds_the_dense_weight(q, lowered, where):
    step = jax.value_and_grad(lambda x, q: jnp.sum(ao.matmul(x, q.mT, activation=ao.silu)))
    x, held = jnp.ones((4, SIZE)), ao.to_device(q, xp=np) if where == "host constant" else q
    staged = jax.jit(step).lower(x, q) if where == "argument" else jax.jit(lambda x: step(x, held)).lower(x)
    compiled = staged.compile()
    assert largest_floats(compiled) <= SIZE * SIZE / 8
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * SIZE * SIZE
    calls = re.findall(r'custom_call_target="(\w+)"', compiled.as_text())
    assert calls == (["arrayops"] * 2 if lowered == "kernels" else [])


def test_other_platforms_get_no_call_of_ours(q):
    def model(x, q):
        return ao.softmax(x @ q.mT + ao.take(q, jnp.array([1]), axis=0))

    exported = jax.export.export(jax.jit(model), platforms=["tpu"])(jnp.ones((4, SIZE)), q)
    assert "custom_call" not in exported.mlir_module()


@pytest.mark.parametrize(
    ("product", "copies"),
    [
        (lambda x, w, q: (x, w.mT), False),
        (lambda x, w, q: (x[1:, :, 8:40], w[::2, 3:50, 64:].mT), False),
        (lambda x, w, q: (x[0, :, :70], w[2]), False),
        (lambda x, w, q: (x[0], q[1, 16:].mT), False),
        (lambda x, w, q: (x[..., ::2], w[0, :48, ::3]), True),
        (lambda x, w, q: (x.reshape(6, 96), jnp.moveaxis(w, 0, 2).reshape(210, 96).mT), True),
    ],
)
def test_slices_and_transposes_are_read_in_place(rng, product, copies):
    x, w = normal(jnp, rng, (3, 2, 96), "float16"), normal(jnp, rng, (3, 70, 96), "float16")
    operands = x, w, weight(jnp, rng, (2, 64, 96))[0]
    compiled = jax.jit(lambda *xs: ao.matmul(*product(*xs))).lower(*operands).compile()
    assert bool(re.findall(r" (?:copy|slice|transpose|fusion)\(", compiled.as_text())) == copies
    assert_product(compiled(*operands), *product(*map(host, operands)), dtype="float16")


def test_compiled_code_follows_the_number_of_threads(rng, q, threads):
    product, x = jax.jit(lambda x, q: x @ q.mT), normal(jnp, rng, (5, SIZE))
    for count in (1, 3):
        threads(count)
        assert_product(product(x, q), host(x), host(q).mT)
        assert {(key, place, count) for key, place in ffi._listed} & set(ffi._programs)


def test_an_unknown_ffi_is_refused(rng, monkeypatch, tmp_path):
    (tmp_path / "xla/ffi/api").mkdir(parents=True)
    (tmp_path / "xla/ffi/api/c_api.h").write_text(
        "#define XLA_FFI_API_MAJOR 1\n#define XLA_FFI_API_MINOR 0\n"
    )
    monkeypatch.setattr(jax.ffi, "include_dir", lambda: tmp_path)
    ffi._register.cache_clear()
    with pytest.raises(RuntimeError, match=r"version 1\.0 of XLA's FFI"):
        jnp.ones((13, 32)) @ weight(jnp, rng, (13, 32))[0].mT


def test_the_frame_is_as_long_as_the_header_says():
    header = re.sub("//.*", "", Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text())

    def members(struct):
        return re.findall(r"(\w+);", re.search(rf"struct XLA_FFI_{struct} {{(.*?)}}", header, re.DOTALL)[1])

    head = members("CallFrame")[:-4]
    assert len([*head, *members("Args"), *members("Rets"), *members("Attrs")]) == len(handlers._Frame._fields)
    assert head.index("api") == handlers._Frame._fields.index("api")
    assert members("Buffer").index("data") == handlers._BUFFER_DATA
    assert members("Scalar").index("value") == handlers._SCALAR_VALUE
    assert members("Stream_Get_Args").index("stream") == handlers._STREAM
    functions = re.findall(r"_STRUCT_FIELD\(XLA_FFI_(\w+)\);", header)
    assert (
        functions.index("Stream_Get") - functions.index("Error_Create")
        == handlers._GET_STREAM - handlers._CREATE_ERROR
    )


PRELUDE = """
import sys, jax, jax.numpy as jnp, numpy as np, arrayops as ao
q, x = ao.quantize(np.full((64, 32), -8, np.float32), "q4_0"), jnp.ones((2, 32))
def model(x, q):
    return ao.sum(x @ q.mT)
"""


def test_the_persistent_cache_serves_another_process(python, tmp_path):
    script = """
jax.monitoring.register_event_listener(lambda event, **_: event.endswith("cache_hits") and print("hit"))
print(jax.jit(model)(x, q))
"""
    settings = {"JAX_COMPILATION_CACHE_DIR": tmp_path, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0}
    assert python("-c", PRELUDE + script, **settings).split() == ["-32768.0"]
    assert python("-c", PRELUDE + script, ARRAYOPS_NUM_THREADS=1, **settings).split() == ["hit", "-32768.0"]


@pytest.mark.parametrize(
    "imports",
    [
        "import jax; import arrayops as ao; q = make()",
        "import arrayops as ao; import jax; q = make()",
        "import arrayops as ao; q = make(); import jax",
        "import arrayops as ao; q = make(); importlib.util.find_spec('jax'); import arrayops_jax, jax",
    ],
)
def test_the_pytree_is_registered_in_any_order(python, imports):
    script = f"""
import importlib.util, numpy as np
make = lambda: ao.quantize(np.ones((16, 32), np.float32), "q8_0")
{imports}
print(len(jax.tree.leaves(q)), type(jax.__loader__).__name__)
"""
    assert python("-c", script).split() == ["2", "SourceFileLoader"]
