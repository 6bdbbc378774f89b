"""Our ops under JAX's transformations, against the same functions in plain JAX on dense weights."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import arrayops as ao
from arrayops_conformance.arrays import host, normal
from arrayops_conformance.bounds import assert_close, assert_dense, assert_product, assert_same
from arrayops_conformance.schemes import from_parts
from arrayops_conformance.weights import weight

KEEP = np.array([[True] * 5, [True, False] * 2 + [True], [False] * 4 + [True]])
TWINS = {
    "sigmoid": (ao.sigmoid, jax.nn.sigmoid),
    "tanh": (ao.tanh, jnp.tanh),
    "erf": (ao.erf, jax.lax.erf),
    "relu": (ao.relu, jax.nn.relu),
    "leaky_relu": (ao.leaky_relu, jax.nn.leaky_relu),
    "silu": (ao.silu, jax.nn.silu),
    "gelu": (ao.gelu, partial(jax.nn.gelu, approximate=False)),
    "gelu by tanh": (partial(ao.gelu, approximate=True), jax.nn.gelu),
    "multiply": (lambda x: ao.multiply(x, ao.multiply(x[0], 3)), lambda x: x * x[0] * 3),
    "sum": (partial(ao.sum, axis=0), partial(jnp.sum, axis=0)),
    "mean": (ao.mean, jnp.mean),
    "max": (partial(ao.max, axis=1), partial(jnp.max, axis=1)),
    "min": (partial(ao.min, axis=0, keepdims=True), partial(jnp.min, axis=0, keepdims=True)),
    "logsumexp": (partial(ao.logsumexp, axis=1), partial(jax.nn.logsumexp, axis=1)),
    "softmax": (lambda x: ao.softmax(x, where=jnp.asarray(KEEP)), partial(jax.nn.softmax, where=KEEP)),
    "log_softmax": (partial(ao.log_softmax, axis=0), partial(jax.nn.log_softmax, axis=0)),
    "exp_sum": (lambda x: ao.exp_sum(x, x[0])[1], lambda x: jnp.exp(x - x[0]).sum(-1)),
    "rms_norm": (
        lambda x: ao.rms_norm(x, x[1]),
        lambda x: x * jax.lax.rsqrt((x * x).mean(-1)[:, None] + 1e-6) * x[1],
    ),
    "layer_norm": (lambda x: ao.layer_norm(x, x[1], x[2]), lambda x: jax.nn.standardize(x) * x[1] + x[2]),
    "matmul": (
        lambda x: ao.matmul(x, x.mT, bias=x[0, :3], activation=ao.silu),
        lambda x: jax.nn.silu(x @ x.mT + x[0, :3]),
    ),
    "lookup": (
        lambda x: ao.lookup(jnp.resize(x, 256), jnp.uint8([3, 200])),
        lambda x: x.ravel()[np.array([3, 5])],
    ),
}


def loss(f):
    return lambda *args: jnp.sum(jnp.sin(f(*args)))


def everything(f, x):
    """Each transformation over and under some others."""

    def scanned(x):
        return jax.lax.scan(lambda total, x: (total + jax.checkpoint(loss(f))(x), None), 0.0, x)[0]

    return {
        "vmap": jax.vmap(jax.vmap(f, 1), 3)(jnp.stack([jnp.moveaxis(x, 0, 1)] * 2, 3)),
        "jvp": jax.jvp(jax.vmap(f), [x], [jnp.cos(x)])[1],
        "grad": jax.vmap(jax.grad(loss(f)))(x),
        "scan": jax.grad(scanned)(x),
        "hessian": jax.hessian(loss(jax.jit(f)))(x[0]),
    }


def assert_transforms_alike(ours, theirs, x, bound=2e-5):
    got, want = (jax.jit(partial(everything, f))(x) for f in (ours, theirs))
    for name in want:
        assert_close(got[name], host(want[name]), bound)


@pytest.mark.parametrize("op", TWINS)
def test_dense_ops(rng, op):
    assert_transforms_alike(*TWINS[op], normal(jnp, rng, (2, 3, 5)).at[:, 0, 0].set(0))


@pytest.mark.parametrize("op", ["gelu", "layer_norm", "matmul"])
def test_with_x64(rng, op):
    with jax.enable_x64():
        assert_transforms_alike(*TWINS[op], normal(jnp, rng, (2, 3, 5), "float64"), 1e-12)


PRODUCTS = {
    "plain": lambda product, x, w: product(x, w[0].mT),
    "weight first": lambda product, x, w: product(w, x[1]),
    "ungrouped axis": lambda product, x, w: product(x[:, :19], w[1]),
    "epilogue": lambda product, x, w: product(x, w.mT, scale=x[0, 0], bias=x[1, :19], activation=ao.tanh),
    "routes": lambda product, x, w: product(x[:, None, None, :], w.mT, index=jnp.array([[1, 0], [1, 1]])),
}


def plain_product(x1, x2, scale=1, bias=0, activation=None, index=None):
    y = scale * (x1 @ (x2 if index is None else x2[index])) + bias
    return jnp.tanh(y) if activation else y


@pytest.mark.parametrize("case", PRODUCTS)
def test_quantized_products(rng, lowered, case):
    q, values = weight(jnp, rng, (2, 19, 40))
    ours, theirs = partial(PRODUCTS[case], ao.matmul), partial(PRODUCTS[case], plain_product)
    x = normal(jnp, rng, (2, 2, 40)) / 8
    assert_transforms_alike(partial(ours, w=q), partial(theirs, w=jnp.asarray(values)), x)


def test_eager_transformations(rng):
    (q, values), x = weight(jnp, rng, (19, 64)), normal(jnp, rng, (3, 64))
    for transform in (jax.vmap, jax.jacfwd, jax.jacrev):
        want = transform(lambda x: jax.nn.softmax(x @ values.mT))(x)
        assert_close(transform(lambda x: ao.softmax(x @ q.mT))(x), host(want), 1e-5)
    with jax.disable_jit():
        assert_product(x @ q.mT, host(x), values.mT)
    (back,) = jax.linear_transpose(lambda x: ao.matmul(x, q.mT, scale=2), x)(x[:, :19])
    assert_product(back, host(x)[:, :19], values, scale=2)


@pytest.mark.parametrize(
    ("dtype", "precision"), [("float32", "int8"), ("float16", "full"), ("bfloat16", "full")]
)
def test_the_gradient_is_that_of_the_dequantized_product(rng, dtype, precision):
    (q, values), x = weight(jnp, rng, (83, 256), "q4_k"), normal(jnp, rng, (5, 256), dtype)
    cotangent = normal(jnp, rng, (5, 83), dtype)
    (got,) = jax.vjp(lambda x: ao.matmul(x, q.mT, precision=precision), x)[1](cotangent)
    assert got.dtype == x.dtype
    assert_product(got, host(cotangent), values, dtype=dtype)


@pytest.mark.parametrize(
    "f",
    [
        lambda x, keep: ao.softmax(x, where=keep),
        lambda x, keep: ao.log_softmax(x, where=keep),
        lambda x, keep: ao.logsumexp(jnp.where(keep, 0, -jnp.inf) + x, axis=1, keepdims=True),
        lambda x, keep: ao.exp_sum(y := jnp.where(keep, 0, -jnp.inf) + x, ao.max(y, axis=1, keepdims=True))[
            0
        ],
    ],
)
def test_derivatives_are_finite_on_masked_rows(rng, f):
    x, keep = normal(jnp, rng, (3, 5)), jnp.asarray(KEEP).at[2].set(False)
    total = loss(lambda x: jnp.where(keep, f(x, keep), 0))
    gradient, hessian = jax.jit(lambda x: (jax.grad(total)(x), jax.hessian(total)(x)))(x)
    assert np.isfinite(hessian).all()
    assert ((gradient != 0) <= keep).all()
    assert gradient[0].any()


def test_a_stack_under_scan_vmap_and_index(rng, lowered):
    (q, values), x = weight(jnp, rng, (3, 40, 40)), normal(jnp, rng, (3, 2, 40))
    assert_product(jax.vmap(lambda x, q: x @ q.mT)(x, q), host(x), values.mT)
    assert_product(jax.vmap(lambda q: x[0] @ q.mT)(q), host(x)[0], values.mT)
    assert_product(jax.vmap(lambda i: ao.matmul(x[0], q.mT, index=i))(jnp.arange(3)), host(x)[0], values.mT)
    assert_product(jax.vmap(lambda s: ao.matmul(x, q.mT, scale=s))(jnp.ones(1))[0], host(x), values.mT)
    assert_same(jax.vmap(ao.dequantize)(q), values)
    rows = jnp.array([[39, 0], [1, -1], [5, 5]])
    assert_same(jax.vmap(lambda i: ao.take(q, i, axis=1))(rows), values[:, rows].swapaxes(0, 1))
    assert_same(jax.vmap(partial(ao.take, axis=0))(q, rows), values[np.arange(3)[:, None], rows])
    want = host(x)[0] @ values[0].mT @ values[1].mT @ values[2].mT
    assert_close(jax.lax.scan(lambda y, layer: (y @ layer.mT, None), x[0], q)[0], want, 1e-5)
    assert_close(jax.lax.fori_loop(0, 3, lambda i, y: ao.matmul(y, q.mT, index=i), x[0]), want, 1e-5)


def test_traced_indices_out_of_range_give_blanks(rng, lowered):
    (q, values), x, index = weight(jnp, rng, (2, 17, 32)), jnp.ones((1, 32)), jnp.array([-3, 1, 2])
    blanked = np.where(np.array([False, True, False])[:, None, None], values[[1, 1, 1]], np.nan)
    assert_dense(jax.jit(ao.matmul)(x, q.mT, index=index), np.ones((1, 32)) @ blanked.mT, size=1)
    assert_same(jax.jit(lambda q, i: q[i])(q, index), blanked, quantized=True)
    assert np.isnan(jax.jit(lambda q, i: q[0, i])(q, 17)).all()
    ones = jnp.ones((2, 32, 32), jnp.int8)
    assert jax.jit(ao.matmul)(ones[0], ones, index=index).max(axis=(1, 2)).tolist() == [0, 32, 0]
    assert jax.jit(ao.take)(jnp.array([7, 8]), index).tolist() == [0, 8, 0]


def test_numbers_that_jit_has_traced_are_still_numbers(rng):
    x = normal(jnp, rng, (3, 40), "float16")
    assert jax.jit(ao.multiply)(x, 1e5).dtype == x.dtype
    assert_same(jax.jit(ao.leaky_relu)(x, negative_slope=0.5), host(ao.leaky_relu(x, negative_slope=0.5)))
    assert_same(jax.jit(ao.rms_norm)(x, eps=0.5), host(ao.rms_norm(x, eps=0.5)))


@pytest.mark.parametrize("quantized", [False, True])
def test_assign_at_traced_places(rng, quantized):
    (target, values), (source, new) = weight(jnp, rng, (3, 35, 32)), weight(jnp, rng, (2, 32))
    if not quantized:
        target, source = map(ao.dequantize, (target, source))
    write = jax.jit(lambda target, layer, start: ao.assign(target, source, index=layer, start=start))
    for layer, start in ((0, -1), (0, 34), (3, 0), (-4, 0)):
        assert_same(write(target, layer, start), values, quantized=quantized)
    target, values[2, 15:17] = write(target, -1, 15), new
    assert_same(target, values, quantized=quantized)
    target, values[0] = jax.jit(lambda i: ao.assign(target, target[2], index=i))(0), values[2]
    target, values[1:2] = jax.jit(lambda i: ao.assign(target, target[:1], start=i))(1), values[:1]
    target, values[1, 33] = jax.jit(lambda i: ao.assign(target, source[:1], index=(1, i)))(33), new[0]
    assert_same(target, values, quantized=quantized)


def test_the_portable_lowering_holds_the_bounds(rng, monkeypatch):
    monkeypatch.setattr("arrayops_jax.lowering.custom_call", lambda *_: None)
    jax.clear_caches()
    for shape in ((10**6,), (10**6, 2)):
        got = ao.sum(jnp.full(shape, 0.1, jnp.float32), axis=0)
        assert_dense(got, np.full(got.shape, 1e6 * float(np.float32(0.1))))
    assert np.isnan(ao.max(jnp.zeros((64, 64)).at[31, 5].set(jnp.nan)))
    assert ao.sum(jnp.ones((5000, 3), jnp.float16), axis=0).tolist() == [5000] * 3
    (q, values), x = weight(jnp, rng, (300, 512), "q6_k"), normal(jnp, rng, (3, 512))
    assert_product(x @ q.mT, host(x), values.mT)
    assert_product(x[:, :300] @ q, host(x)[:, :300], values)
    jax.clear_caches()


def test_a_stack_of_layers_that_each_permute_their_columns(rng):
    (q, values), x = from_parts(jnp, rng, "zeros", (3, 40, 40), permuted=True), normal(jnp, rng, (2, 40))

    def layers(x, w):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w.mT), None), x, w)[0]

    dense = jnp.float32(values)
    assert_close(jax.jit(jax.grad(loss(layers)))(x, q), host(jax.grad(loss(layers))(x, dense)), 2e-5)
    assert_product(jax.vmap(lambda w: x @ w.mT)(q), host(x), values.mT)
    assert_product(jax.jit(lambda x: x @ ao.to_device(q, xp=np).mT)(x), host(x), values.mT)
