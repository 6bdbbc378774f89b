"""What calls allocate, and what they keep."""

import gc
import tracemalloc
import weakref

import array_api_strict
import numpy as np
import pytest

import arrayops as ao
from arrayops import _dispatch
from arrayops_conformance.arrays import host, normal
from arrayops_conformance.bounds import assert_product, assert_same
from arrayops_conformance.weights import random_blocks, weight
from arrayops_kernels.cpu import compiler

SIZE = 4096


def peak_bytes(call):
    call()  # Compiling allocates too.
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


CALLS = {
    "one row": lambda q, x: ao.matmul(x[0, :], q.mT),
    "many rows": lambda q, x: ao.matmul(x, q.mT),
    "int8": lambda q, x: ao.matmul(x, q.mT, precision="int8"),
    "weight first": lambda q, x: q @ x.mT,
    "ungrouped axis": lambda q, x: ao.matmul(x, q),
    "float64": lambda q, x: ao.matmul(x, q.mT, dtype=np.float64),
    "index": lambda q, x: ao.matmul(x, q[None], index=np.zeros(2, int)),
    "both quantized": lambda q, x: q @ q[:16].mT,
    "take rows": lambda q, x: ao.take(q, np.arange(3), axis=0),
    "take columns": lambda q, x: ao.take(q, np.arange(3), axis=1),
    "a row": lambda q, x: q[5],
}


@pytest.mark.parametrize("name", CALLS)
def test_the_dense_weight_is_never_built(rng, name):
    q = ao.from_bytes(random_blocks(rng, "q4_0", (SIZE, SIZE)), "q4_0", (SIZE, SIZE))
    x = normal(np, rng, (24, SIZE))
    assert peak_bytes(lambda: CALLS[name](q, x)) < 4 * q.size / 3


def test_nor_does_the_portable_product_build_it(rng):
    blocks = array_api_strict.asarray(random_blocks(rng, "q4_0", (SIZE, SIZE)))
    q, x = ao.from_bytes(blocks, "q4_0", (SIZE, SIZE)), normal(array_api_strict, rng, (2, SIZE))
    assert peak_bytes(lambda: ao.matmul(x, q.mT)) < 4 * q.size / 3


OTHER_CALLS = {
    "softmax": lambda q, x: ao.softmax(x),
    "sum": lambda q, x: ao.sum(x, axis=0),
    "quantize": lambda q, x: ao.quantize(x, "q4_0"),
    "pack": lambda q, x: ao.pack(x),
    "dequantize": lambda q, x: ao.dequantize(q),
    "concat": lambda q, x: ao.concat([q[1:], q]),
    "assign": lambda q, x: ao.assign(x, q[:2], start=1),
    "a plan": lambda q, x: ao.plan(ao.matmul, x, q.mT, bias=x)(x, q.mT),
    "the namespace": lambda q, x: ao.array_namespace(x, q).add(x[:1, :], q),
}


@pytest.mark.parametrize("name", CALLS | OTHER_CALLS)
def test_arrays_are_freed_with_their_last_reference(rng, name):
    _dispatch.forget_plans()
    gc.disable()  # A cycle would hold a weight's memory until some later collection.
    try:
        (q, _), x = weight(np, rng, (64, 64)), normal(np, rng, (24, 64))
        result = (CALLS | OTHER_CALLS)[name](q, x)
        references = [weakref.ref(a) for a in (q, q.mT, x, result, *q.buffers, *(b.base for b in q.buffers))]
        del q, x, result
        assert [reference() for reference in references] == [None] * len(references)
    finally:
        gc.enable()


def test_calls_leak_nothing_even_when_they_fail(rng):
    (q, _), x = weight(np, rng, (2, 1024, 32)), normal(np, rng, (1, 32))

    def calls():
        for _ in range(300):
            ao.matmul(x, q.mT, index=1)
            with pytest.raises(IndexError):
                ao.matmul(x, q.mT, index=2)
            gc.collect(0)

    assert peak_bytes(calls) < 100 * 4 * 1024  # A third of the results of either kind.


def test_a_weight_of_more_than_2_to_the_31_bytes(rng):
    """Only its last matrix is written, so the system allocates no pages for the rest."""
    (last, values), x = weight(np, rng, (1024, 1024), "q8_0"), normal(np, rng, (2, 1024))
    buffers = []
    for part in last.buffers:
        memory = np.empty(2049 * part.size + 64, np.uint8)
        buffers.append(np.ndarray((2049, *part.shape), np.uint8, memory, -memory.ctypes.data % 64))
    stack = ao.assign(last._with(buffers), last, index=-1)
    assert_product(ao.matmul(x, stack.mT, index=2048), host(x), values.mT)
    tall = last._with([buffer.reshape(-1, *buffer.shape[2:]) for buffer in buffers], (2049 * 1024, 1024))
    assert_same(ao.take(tall, np.array([-1], np.int32), axis=0), values[-1:])


def test_the_plan_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(_dispatch, "_MAX_PLANS", 8)
    _dispatch.forget_plans()
    for k in [*range(1, 30), 1]:
        assert ao.matmul(np.ones(k), np.ones(k)) == k
    assert len(_dispatch._plans) == 8


def test_new_row_counts_compile_nothing_new(rng):
    q, _ = weight(np, rng, (17, 32))

    def kernels_after(counts):
        for rows in counts:
            ao.matmul(normal(np, rng, (rows, 32)), q.mT)
        return len(compiler._compiled)

    assert kernels_after(range(1, 40)) == kernels_after(range(40, 140))


def test_a_thousand_shapes_neither_compile_without_end_nor_grow(python):
    program = """
import gc, sys, numpy as np, arrayops as ao
from arrayops_kernels.cpu import compiler

rng = np.random.default_rng(0)
for _ in range(5):  # The bounded caches are full after three.
    for m, n, k in (2 ** rng.uniform(0, (6, 8, 8), (1000, 3))).astype(int):
        y = np.ones((m, k), np.float32) @ ao.quantize(np.ones((n, k), np.float32), "q4_0").mT
        assert (y == k).all() and np.allclose(ao.softmax(y), 1 / n)
    gc.collect()
    print(len(compiler._compiled), sys.getallocatedblocks())
"""
    kernels, blocks = np.array(python("-c", program).split(), int).reshape(5, 2).T
    assert kernels[4] == kernels[1] < 50
    assert blocks[4] < blocks[3] + 1000
