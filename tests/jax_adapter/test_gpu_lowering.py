"""What a function becomes for a GPU, on a machine that only pretends to have one."""

import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

import arrayops as ao
from arrayops_conformance.weights import weight
from arrayops_jax import choices, ffi, gpu
from arrayops_jax.description import describe, understand

pytest.importorskip("triton", reason="Triton is only for Linux")
from simulator import CARDS


def lowered(function, *operands):
    return jax.jit(function).trace(*operands).lower(lowering_platforms=("cuda",)).as_text()


@pytest.fixture
def requests(monkeypatch):
    made = []

    def prepare(request, context):
        made.append(understand(describe(request)))
        return "arrayops", 0, ""

    local = SimpleNamespace(local_devices=lambda backend: [SimpleNamespace(local_hardware_id=0)])
    for name, value in (("jax", local), ("card_of", lambda _: CARDS[90]), ("context_of", lambda _: 1)):
        monkeypatch.setattr(gpu, name, value)
    monkeypatch.setattr(ffi, "prepare", prepare)
    return made


def test_scratch_is_a_last_result_and_a_slice_may_be_unaligned(rng, requests):
    q, x = weight(jnp, rng, (64, 2048))[0], jnp.ones((64, 2049), jnp.float16)
    text = lowered(lambda x, q: x[:, 1:] @ q.mT, x, q)
    (request,) = requests
    assert re.search(rf"custom_call @arrayops.*-> \(tensor<64x64xf16>, tensor<{request.scratch}xui8>\)", text)
    assert request.offsets[0] == 2
    assert not request.problem.x.aligned


@pytest.mark.parametrize(
    ("op", "size", "ours"), [(ao.softmax, 50_000, True), (ao.softmax, 1024, False), (ao.silu, 50_000, False)]
)
def test_xla_keeps_what_it_does_as_well(requests, op, size, ours):
    assert ("@arrayops" in lowered(op, jnp.ones((4, size)))) == ours


def test_plans_name_and_force_the_kernels_of_the_gpu(rng, requests, monkeypatch):
    q, x, long = weight(jnp, rng, (64, 2048))[0], jnp.ones((64, 2048), jnp.float16), jnp.ones((4, 50_000))
    monkeypatch.setattr(choices, "_platform", lambda _: "gpu")
    assert ao.kernels(xp=jnp)[:4] == ("cuda-matmul", "xla-matmul", "cuda-fused", "xla-fused")
    assert ao.kernels(ao.silu, xp=jnp) == ("xla-fused", "portable")
    assert [ao.plan(ao.softmax, each).kernel for each in (x, long)] == ["xla-fused", "cuda-fused"]
    for name in ("xla-matmul", "cuda-matmul"):
        lowered(ao.plan(ao.matmul, x, q.mT, kernel=name), x, q.mT)
    lowered(ao.plan(ao.softmax, long, kernel="cuda-fused"), long)
    assert [request.kernel for request in requests] == ["cuda-matmul", "cuda-fused"]


def test_with_no_gpu_here_the_portable_code_is_exported(rng):
    if jax.default_backend() != "cpu":
        pytest.skip("there is a GPU")
    assert "custom_call" not in lowered(
        lambda x, q: x @ q.mT, jnp.ones((2, 32)), weight(jnp, rng, (16, 32))[0]
    )
