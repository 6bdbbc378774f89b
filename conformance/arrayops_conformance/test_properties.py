"""Generated shapes and keys against NumPy on the dense values. The examples are the same on every run."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import arrayops as ao
from arrayops_conformance.arrays import array, host, is_lazy, normal, numpy_only, on_accelerator
from arrayops_conformance.bounds import assert_product, assert_same
from arrayops_conformance.weights import ENCODED, gguf_blocks, weight

batches = npst.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=3)
sizes = st.sampled_from([17, 33, 0, 1, 2, 16, 32, 50])
shapes = st.builds(lambda batch, n, k: (*batch, n, k), batches, sizes, sizes)


def for_any(**strategies):
    """Hypothesis's `given`, with fewer examples for a library that compiles for each shape."""

    def decorate(check):
        def test(xp):
            count = 15 if xp.__name__.startswith("jax") or on_accelerator(xp) or is_lazy(xp) else 100
            quick = settings(max_examples=count, derandomize=True, database=None, deadline=None)
            quick(given(**strategies)(check))(xp)

        return test

    return decorate


def either_way(xp, shape, transposed):
    q, values = weight(xp, np.random.default_rng(shape), shape)
    return (q.mT, values.mT) if transposed else (q, values)


@for_any(data=st.data(), shape=shapes, transposed=st.booleans())
def test_basic_indexing(xp, data, shape, transposed):
    q, values = either_way(xp, shape, transposed)
    key = data.draw(npst.basic_indices(q.shape, allow_newaxis=True))
    assert_same(ao.dequantize(q[key]), values[key])


@for_any(data=st.data(), transposed=st.booleans())
def test_advanced_indexing(xp, data, transposed):
    numpy_only(xp, "is known to mix index arrays with slices")
    q, values = either_way(xp, (2, 3, 2, 17, 33), transposed)
    parts = st.sampled_from(
        [slice(None), slice(1, None), 0, -1, [1, 0], np.array([[0], [-1], [1]]), np.array(1)]
    )
    key = data.draw(st.lists(parts, max_size=5))
    for extra in data.draw(st.lists(st.sampled_from([None, ...]), unique=True)):
        key.insert(data.draw(st.integers(0, len(key))), extra)
    assert_same(ao.dequantize(q[tuple(key)]), values[tuple(key)])


@for_any(data=st.data(), shape=shapes)
def test_assigning_slices(xp, data, shape):
    q, want = either_way(xp, shape, False)
    key = tuple(data.draw(st.slices(size)) for size in shape[:-1])
    source, want[key] = weight(xp, np.random.default_rng(0), want[key].shape)
    assert_same(ao.assign(q, source, index=key), want, quantized=True)


@for_any(shape=shapes, cuts=st.lists(st.integers(0, 50), max_size=3))
def test_concat_undoes_slicing(xp, shape, cuts):
    (q, values), cuts = either_way(xp, shape, False), sorted(cuts)
    parts = [q[..., start:stop, :] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]
    assert_same(ao.concat(parts, axis=-2), values, quantized=True)


@for_any(
    batch=npst.mutually_broadcastable_shapes(num_shapes=2, max_dims=3, min_side=0, max_side=3),
    m=sizes,
    n=sizes,
    k=sizes,
    transposed=st.booleans(),
    indexed=st.integers(0, 3),
)
def test_products(xp, batch, m, n, k, transposed, indexed):
    rng, (left, right) = np.random.default_rng(0), batch.input_shapes
    x, routes = normal(xp, rng, (*left, m, k)), rng.integers(-2, 2, right[:indexed])
    q, values = either_way(xp, (2, *right[indexed:], *((n, k) if transposed else (k, n))), transposed)
    index, bias = array(xp, routes), normal(xp, rng, (m, 1))
    assert_product(ao.matmul(x, q, index=index, bias=bias), host(x), values[routes], bias=host(bias))
    assert_product(ao.matmul(q.mT, x.mT, index=index), values[routes].mT, host(x).mT)


@for_any(
    format=st.sampled_from(ENCODED),
    values=npst.arrays(np.int32, (2, 32), elements=st.integers(-(2**15), 2**15)),
    exponent=st.integers(-40, 0),
)
def test_encoders_give_the_bytes_of_gguf(xp, format, values, exponent):
    values = np.ldexp(values, exponent).astype(np.float32)
    assert ao.quantize(array(xp, values), format).to_bytes() == gguf_blocks(values, format).tobytes()
