"""A plan names the kernel that the lowering takes, and a forced one reaches it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import arrayops as ao
from arrayops_conformance.arrays import host, normal
from arrayops_conformance.bounds import assert_product
from arrayops_conformance.weights import weight
from arrayops_jax import ffi
from arrayops_jax.description import describe, understand
from arrayops_kernels.cpu import KERNELS


@pytest.fixture
def lowered(monkeypatch):
    """Gives the kernel of each custom call in a function."""
    if jax.default_backend() != "cpu":
        pytest.skip("the default device is not a CPU")
    names = []

    def prepare(request, context):
        names.append(understand(describe(request)).solver(KERNELS).name)
        return "arrayops", 0, ""

    def kernels(function, *operands):
        names.clear()
        with monkeypatch.context() as patch:
            patch.setattr(ffi, "prepare", prepare)
            jax.jit(lambda *operands: function(*operands)).lower(*operands)
        return list(names)

    return kernels


def test_the_kernel_is_that_of_the_lowering(rng, lowered):
    q, x, square = weight(jnp, rng, (17, 512))[0], normal(jnp, rng, (2, 512)), normal(jnp, rng, (512, 512))
    for op, args, options, name in [
        (ao.matmul, (x, q.mT), {"precision": "int8"}, "cpu-matmul-int8"),
        (ao.matmul, (x, q.mT), {}, "cpu-matmul-tiled"),
        (ao.matmul, (x, square), {}, "cpu-matmul-dense"),
        (ao.matmul, (square, square), {}, "xla-matmul"),
        (ao.silu, (x,), {}, "cpu-fused"),
        (ao.relu, (x,), {}, "xla-fused"),
        (ao.dequantize, (q,), {}, "cpu-decode"),
    ]:
        plan = ao.plan(op, *args, **options)
        assert plan.kernel == name
        assert lowered(plan, *args) == [name] * name.startswith("cpu")


def test_a_forced_kernel_reaches_the_lowering(rng, lowered):
    q, x = weight(jnp, rng, (17, 64))[0], normal(jnp, rng, (2, 64))
    names = ao.kernels(ao.matmul, format="q4_0", xp=jnp)
    assert names == ("cpu-matmul-int8", "cpu-matmul-tiled", "xla-matmul", "portable")
    for name in names:
        plan = ao.plan(ao.matmul, x, q.mT, precision="int8", kernel=name)
        assert lowered(plan, x, q.mT) == [name] * name.startswith("cpu")
    assert lowered(lambda x, w: ao.matmul(x, w, precision="int8"), x, q.mT) == ["cpu-matmul-int8"]


def test_a_forced_kernel_does_not_give_way_on_another_platform(rng):
    x, w = normal(jnp, rng, (2, 512)), normal(jnp, rng, (512, 512))
    plan = ao.plan(ao.matmul, x, w, kernel="cpu-matmul-dense")
    with pytest.raises(ValueError, match="'cpu-matmul-dense' was forced"):
        jax.jit(plan).trace(x, w).lower(lowering_platforms=("tpu",))


def test_plans_under_transformations(rng):
    (q, values), x = weight(jnp, rng, (17, 64)), normal(jnp, rng, (2, 64))
    plan = ao.plan(ao.matmul, ao.Spec((None, 64), jnp.float32), q.mT, scale=2.0, kernel="cpu-matmul-tiled")
    assert_product(jax.jit(plan)(x, q.mT, scale=3.0), host(x), values.mT, scale=3)
    assert_product(jax.vmap(plan, (0, None))(x[:, None], q.mT)[:, 0], host(x), values.mT, scale=2)
    assert_product(jax.grad(lambda x: plan(x, q.mT).sum())(x), np.ones((2, 17)), values, scale=2)
    assert_product(jax.jit(lambda x, w: ao.plan(ao.matmul, x, w)(x, w))(x, q.mT), host(x), values.mT)


def test_a_host_weight(rng):
    (q, values), x = weight(np, rng, (17, 64)), normal(jnp, rng, (2, 64))
    for first in (x, ao.Spec((None, 64), jnp.float32)):
        plan = ao.plan(ao.matmul, first, q.mT, kernel="xla-matmul")
        assert_product(plan(x, q.mT), host(x), values.mT)


def test_the_bound_is_that_of_xla_where_its_function_runs():
    x = ao.Spec((8,), jnp.float32)
    assert ao.plan(ao.tanh, x, kernel="xla-fused").error_bound == 6 * 2**-23
    assert ao.plan(ao.tanh, x, kernel="cpu-fused").error_bound == 4 * 2**-23
