"""Bytes, values and the array type."""

import copy
import pickle

import array_api_compat
import numpy as np
import pytest

import arrayops as ao
from arrayops_conformance.arrays import (
    FLOATS,
    array,
    dtype_of,
    flushes,
    host,
    host_dtype,
    in_unusual_memory,
    normal,
)
from arrayops_conformance.bounds import assert_same
from arrayops_conformance.weights import (
    FORMATS,
    RARE_FORMATS,
    READ_ONLY,
    block_columns,
    gguf_values,
    random_blocks,
    weight,
)


def test_every_format_has_an_oracle():
    assert set(ao.formats()) == {*FORMATS, *RARE_FORMATS, "nf4", "fp8", "int8"}


@pytest.mark.parametrize("shape", [(1, 256), (17, 512), (2, 3, 5, 256), (96, 1280)], ids=str)
@pytest.mark.parametrize("format", FORMATS)
def test_values_and_bytes_are_those_of_gguf(xp, rng, format, shape):
    blocks = random_blocks(rng, format, shape)
    q = ao.from_bytes(array(xp, blocks), format, shape)
    assert_same(ao.dequantize(q), gguf_values(blocks, format))
    assert q.to_bytes() == blocks.tobytes()


@pytest.mark.parametrize("format", RARE_FORMATS)
def test_the_rarer_formats_have_the_values_of_gguf(xp, rng, format):
    blocks = random_blocks(rng, format, (2, 33, 1024))
    q = ao.from_bytes(array(xp, blocks), format, (2, 33, 1024))
    assert q.format == format
    assert_same(q, gguf_values(blocks, format), quantized=True)
    assert_same(pickle.loads(pickle.dumps(q)), gguf_values(blocks, format), quantized=True)
    if format in READ_ONLY:
        with pytest.raises(ValueError, match="cannot be written back"):
            q.to_bytes()
    else:
        assert q.to_bytes() == blocks.tobytes()


@pytest.mark.parametrize("format", FORMATS)
def test_memory_is_within_8_percent_of_the_file(xp, rng, format):
    q, _ = weight(xp, rng, (64, 512), format)
    assert len(q.to_bytes()) <= q.nbytes <= 1.08 * len(q.to_bytes())


@pytest.mark.parametrize(("format", "scale_bytes"), [("q4_0", 2), ("mxfp4", 1), ("nvfp4", 1)])
def test_every_stored_scale(xp, rng, format, scale_bytes):
    shape = (256**scale_bytes, block_columns(format))
    blocks = random_blocks(rng, format, shape)
    blocks[:, :scale_bytes] = np.arange(shape[0], dtype=f"<u{scale_bytes}")[:, None].view(np.uint8)
    with np.errstate(all="ignore"):
        want = gguf_values(blocks, format)
    q = ao.from_bytes(array(xp, blocks), format, shape)
    if format == "mxfp4" and flushes(xp, ao.dequantize, q):
        want[:2] = 0  # Their scales are subnormal.
    assert_same(ao.dequantize(q), want)
    assert q.to_bytes() == blocks.tobytes()


@pytest.mark.parametrize("dtype", FLOATS)
def test_dequantize_rounds_once_to_the_dtype(xp, rng, dtype):
    q, values = weight(xp, rng, (2, 17, 33))
    for source, want in ((q, values), (q.mT, values.mT)):
        got = ao.dequantize(source, dtype=dtype_of(xp, dtype))
        assert got.dtype == dtype_of(xp, dtype)
        assert_same(got, want.astype(host_dtype(dtype)))


def test_dequantize_passes_a_dense_array_through(xp, rng, traced):
    x = normal(xp, rng, (2, 3))
    assert traced or ao.dequantize(x) is x
    assert ao.dequantize(x, dtype=dtype_of(xp, "float64")).dtype == xp.float64


def test_dequantize_refuses_an_integer_dtype(xp, rng):
    with pytest.raises(TypeError, match="int32"):
        ao.dequantize(weight(xp, rng, (2, 32))[0], dtype=xp.int32)


@pytest.mark.parametrize("shape", [(0, 32), (3, 0), (0, 3, 32), (2, 0, 0)], ids=str)
def test_empty_arrays(xp, rng, shape):
    q, values = weight(xp, rng, shape)
    assert_same(q, values, quantized=True)
    assert_same(pickle.loads(pickle.dumps(q.mT)), values.mT, quantized=True)
    assert q.to_bytes() == b""
    assert ao.from_bytes(b"", "q4_0", shape).shape == shape


@pytest.mark.parametrize("wrap", [bytes, bytearray, memoryview, lambda data: memoryview(data).cast("H")])
def test_from_any_buffer(rng, wrap):
    blocks = random_blocks(rng, "q4_0", (3, 64))
    assert_same(
        ao.from_bytes(wrap(blocks.tobytes()), "Q4_0", [3, 64]), gguf_values(blocks, "q4_0"), quantized=True
    )


@pytest.mark.parametrize("kind", ["transposed", "strided", "reversed", "offset", "read-only"])
def test_from_bytes_in_unusual_memory(xp, rng, kind):
    blocks = random_blocks(rng, "q4_0", (17, 64))
    assert ao.from_bytes(in_unusual_memory(xp, blocks, kind), "q4_0", (17, 64)).to_bytes() == blocks.tobytes()


def test_from_bytes_copies(rng):
    blocks = random_blocks(rng, "q8_0", (1, 32))
    q, want = ao.from_bytes(blocks, "q8_0", (1, 32)), blocks.tobytes()
    blocks[...] = 0
    assert q.to_bytes() == want


@pytest.mark.parametrize(
    ("size", "shape", "message"),
    [
        (35, (2, 32), "36 bytes, not 35"),
        (18, (32,), "2 dimensions"),
        (18, (-1, -32), "negative"),
        (18, (2, 16), "multiple of 32"),
    ],
)
def test_from_bytes_refuses_a_shape_that_does_not_fit(xp, size, shape, message):
    with pytest.raises(ValueError, match=message):
        ao.from_bytes(xp.zeros(size, dtype=xp.uint8), "q4_0", shape)


def test_from_bytes_refuses_what_is_not_bytes(xp):
    for data in (xp.zeros(18, dtype=xp.float32), [0] * 18, None):
        with pytest.raises(TypeError, match="buffer or a uint8 array"):
            ao.from_bytes(data, "q4_0", (1, 32))


def test_to_bytes_refuses_what_blocks_cannot_hold(xp, rng):
    with pytest.raises(ValueError, match=r"mT\.to_bytes"):
        weight(xp, rng, (32, 32))[0].mT.to_bytes()
    with pytest.raises(ValueError, match="multiple of 32"):
        weight(xp, rng, (2, 33))[0].to_bytes()


def test_format_names(xp, rng):
    blocks = array(xp, random_blocks(rng, "q4_k", (1, 256)))
    assert ao.from_bytes(blocks, "Q4_K", (1, 256)).format == "q4_k"
    with pytest.raises(ValueError, match=r"q9_9.*q4_0.*mxfp4"):
        ao.from_bytes(blocks, "q9_9", (1, 256))


def test_attributes(xp, rng):
    q, values = weight(xp, rng, (3, 17, 33))
    assert (q.shape, q.ndim, q.size, len(q), q.dtype) == (values.shape, 3, values.size, 3, xp.float32)
    assert (q.mT.shape, q.mT.mT.shape, q[0].T.shape) == ((3, 33, 17), q.shape, (33, 17))
    assert q.device == array_api_compat.device(xp.zeros(1))
    assert "(3, 17, 33)" in repr(q)
    assert "q4_0" in repr(q)
    np.testing.assert_array_equal(
        np.asarray(ao.to_device(q, xp=np) if array_api_compat.is_cupy_namespace(xp) else q), values
    )
    with pytest.raises(ValueError, match="mT"):
        _ = q.T


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda q: pickle.loads(pickle.dumps(q))])
@pytest.mark.parametrize("axis", [-1, -2])
def test_pickles_and_copies_are_independent_and_stay_quantized(xp, rng, clone, axis):
    q = ao.quantize(normal(xp, rng, (2, 17, 33), "float64"), "q4_1", axis=axis)
    other, values = clone(q), host(q)
    ao.assign(q, q[1], index=0)
    assert_same(other, values, quantized=True)
    assert (other.format, other.dtype) == ("q4_1", xp.float64)


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_pickles(xp, rng, format):
    q, values = weight(xp, rng, (17, 256), format)
    assert_same(pickle.loads(pickle.dumps(q)), values, quantized=True)


def test_a_pickle_of_some_rows_holds_nothing_of_the_others(xp, rng):
    (q, values), (other, _) = (weight(xp, rng, (32, 64)) for _ in range(2))
    copies = [
        pickle.loads(pickle.dumps(whole[:19, :])) for whole in (q, ao.concat([q[:19, :], other[:13, :]]))
    ]
    assert_same(copies[0], values[:19], quantized=True)
    for first, second in zip(*(copied.buffers for copied in copies), strict=True):
        assert_same(first, host(second))
