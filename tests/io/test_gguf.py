import struct
import tracemalloc

import gguf
import ml_dtypes
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Value

from arrayops._formats import FORMATS
from arrayops._io import FormatError, load, save
from arrayops._io.gguf_types import TENSOR_TYPES
from arrayops._ops.decoding import dequantize

MATRIX = np.arange(15, dtype=np.float32).reshape(3, 5)
FIVE = {f"t{i}": MATRIX + i for i in range(5)}


def blocks(name, shape):
    """Random blocks. With bit 6 of each byte clear, every scale is finite."""
    raw_type = Type[name.upper()]
    size = gguf.quants.quant_shape_to_byte_shape(shape, raw_type)
    return np.random.default_rng(0).integers(0, 256, size, np.uint8) & (
        0x7F if name == "mxfp4" else 0xBF
    ), raw_type


def array_of(type_id, length):
    return struct.pack("<IQ", type_id, length)


def assert_holds(model, arrays):
    assert list(model) == list(arrays)
    for name, array in arrays.items():
        np.testing.assert_array_equal(model[name], array, strict=True)


@pytest.mark.parametrize("raw_type", Type, ids=lambda raw_type: raw_type.name)
def test_types_agree_with_the_gguf_package(raw_type):
    name, block, nbytes = TENSOR_TYPES[raw_type]
    assert name.replace("float", "f").replace("int", "i").removesuffix("fn") == raw_type.name.lower()
    # The package gives q8_1 two float32 fields, where ggml's block has two float16s.
    assert (block, nbytes) == ((32, 36) if name == "q8_1" else gguf.GGML_QUANT_SIZES[raw_type])


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "int16", "int32", "int64"])
def test_dense(write_gguf, dtype):
    shapes = [(7,), (3, 5), (2, 3, 4), (1, 2, 1, 3, 2), (0, 4)]
    arrays = {str(shape): np.arange(np.prod(shape)).astype(dtype).reshape(shape) for shape in shapes}
    assert_holds(load(write_gguf(arrays)), arrays)


def test_bfloat16(write_gguf):
    path = write_gguf({"w": (gguf.quants.quantize(MATRIX, Type.BF16), Type.BF16)})
    assert_holds(load(path), {"w": MATRIX.astype(ml_dtypes.bfloat16)})


def test_float8(raw_gguf, tmp_path):
    """ggml's type 43, which the gguf package does not have in every release."""
    path = raw_gguf([], [("w", [16, 2], 43, 0)], bytes([0x01, 0x38, 0xC4, 0x7E] * 8))
    want = np.array([[2**-9, 1, -3, 448] * 4] * 2, ml_dtypes.float8_e4m3fn)
    assert_holds(load(path), {"w": want})
    save(tmp_path / "saved.gguf", {"w": want})
    assert (tmp_path / "saved.gguf").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("name", [name for name, format in FORMATS.items() if format.blocks])
@pytest.mark.parametrize("shape", [(512,), (3, 512), (2, 3, 256)], ids=str)
def test_quantized(write_gguf, name, shape):
    data, raw_type = blocks(name, shape)
    got = load(write_gguf({"before": MATRIX, "w": (data, raw_type)}))["w"]
    assert got.shape == shape
    assert isinstance(got, np.ndarray) == (len(shape) == 1)
    want = gguf.quants.dequantize(data, raw_type)
    np.testing.assert_allclose(dequantize(got), want, rtol=0, atol=1e-6 * np.abs(want).max())


def test_llama_rows_are_as_stored(write_gguf):
    def heads(writer):
        writer.add_head_count(2)
        writer.add_head_count_kv(2)

    arrays = {f"blk.0.attn_{x}.weight": np.arange(64, dtype=np.float32).reshape(8, 8) for x in "qk"}
    assert_holds(load(write_gguf(arrays, setup=heads)), arrays)


def test_unsupported_type_fails_alone(write_gguf):
    model = load(write_gguf({"odd": (np.zeros((2, 292), np.uint8), Type.Q8_K), "w": MATRIX}))
    with pytest.raises(FormatError, match=r"model\.gguf.*'odd'.*q8_k"):
        model["odd"]
    np.testing.assert_array_equal(model["w"], MATRIX)


def test_unknown_type_fails_alone(raw_gguf):
    model = load(raw_gguf([], [("odd", [8], 999, 0), ("w", [5, 3], 0, 32)], bytes(32) + MATRIX.tobytes()))
    assert ("odd" in model, len(model), list(model)) == (True, 2, ["odd", "w"])
    with pytest.raises(FormatError, match=r"raw\.gguf.*'odd'.*999"):
        model["odd"]
    np.testing.assert_array_equal(model["w"], MATRIX)


@pytest.mark.parametrize(
    ("value", "types"),
    [
        (255, [Value.UINT8]),
        (-128, [Value.INT8]),
        (65535, [Value.UINT16]),
        (-32768, [Value.INT16]),
        (2**32 - 1, [Value.UINT32]),
        (-(2**31), [Value.INT32]),
        (2**64 - 1, [Value.UINT64]),
        (-(2**63), [Value.INT64]),
        (0.5, [Value.FLOAT32]),
        (0.1, [Value.FLOAT64]),
        (True, [Value.BOOL]),
        ("größe\0", [Value.STRING]),
        (["a", "", "語"], [Value.ARRAY, Value.STRING]),
        ([1, -2], [Value.ARRAY, Value.INT32]),
        ([True, False], [Value.ARRAY, Value.BOOL]),
        ([[1, 2], [3]], [Value.ARRAY, Value.ARRAY, Value.INT32]),
    ],
)
def test_metadata(write_gguf, value, types):
    metadata = load(write_gguf({}, setup=lambda writer: writer.add_key_value("k", value, types[0]))).metadata
    assert metadata == {"general.architecture": "llama", "k": value}
    assert repr(metadata["k"]) == repr(value)
    type_id, data = metadata.encoded("k")
    item_types = [int.from_bytes(data[12 * depth :][:4], "little") for depth in range(len(types) - 1)]
    assert [type_id, *item_types] == types


def test_empty_array_and_bytes_that_are_not_text(raw_gguf):
    metadata = load(
        raw_gguf([("none", 9, array_of(8, 0)), ("half", 8, struct.pack("<Q", 1) + b"\xe8")])
    ).metadata
    assert metadata["none"] == []
    assert metadata["half"].encode("utf-8", "surrogateescape") == b"\xe8"


def test_vocabulary_is_decoded_only_when_read(write_gguf):
    tokens = [f"token {i}" for i in range(20_000)]
    path = write_gguf({}, setup=lambda writer: writer.add_token_list(tokens))
    tracemalloc.start()
    metadata = load(path).metadata
    assert "tokenizer.ggml.tokens" in metadata
    assert "<list of 20000>" in repr(metadata)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200_000
    assert metadata["tokenizer.ggml.tokens"] == tokens


@pytest.mark.parametrize("alignment", [1, 8, 64, 4096])
def test_alignment(write_gguf, alignment):
    assert_holds(load(write_gguf(FIVE, setup=lambda writer: writer.add_custom_alignment(alignment))), FIVE)


@pytest.mark.parametrize("version", [2, 3])
def test_versions_with_an_alignment_that_is_no_power_of_two(raw_gguf, version):
    keys = [("general.alignment", 4, struct.pack("<I", 24))]
    path = raw_gguf(keys, [("w", [5, 3], 0, 24)], bytes(24) + MATRIX.tobytes(), version=version, alignment=24)
    assert_holds(load(path), {"w": MATRIX})


def test_big_endian(write_gguf, refused):
    refused(write_gguf({"w": MATRIX.copy()}, endianess=gguf.GGUFEndian.BIG), "big-endian")


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"version": 0}, "version 0"),
        ({"version": 1}, "version 1"),
        ({"version": 4}, "version 4"),
        ({"counts": (2**60, 0)}, "number of tensors.*limit"),
        ({"counts": (0, 2**60)}, "number of keys.*limit"),
        ({"counts": (2**18, 0)}, "cut short"),
        ({"keys": [("k" * 2**16, 0, b"1")]}, "length of a name.*limit"),
        ({"keys": [("k", 8, struct.pack("<Q", 2**64 - 1))]}, "header's size.*limit"),
        ({"keys": [("k", 9, array_of(8, 2) + struct.pack("<QQ", 2**64 - 1, 0))]}, "header's size.*limit"),
        ({"keys": [("k", 9, array_of(0, 2**60))]}, "length of an array in key 'k'.*limit"),
        *(({"keys": [("k", 9, array_of(item, 2**22))]}, "cut short") for item in (8, 9, 12)),
        ({"keys": [("k", 9, array_of(9, 1) * 2000)]}, "nesting.*limit"),
        ({"keys": [("k", 13, b"")]}, "'k'.*type 13"),
        ({"keys": [("k", 9, array_of(13, 0))]}, "'k'.*type 13"),
        ({"keys": [("a\nb", 0, b"1")] * 2}, r"'a\\nb' appears twice"),
        ({"keys": [("general.alignment", 4, bytes(4))]}, "alignment is 0"),
        ({"keys": [("general.alignment", 6, bytes(4))]}, "not an integer"),
        ({"tensors": [("w", [1] * 33, 0, 0)]}, "dimensions.*limit"),
        ({"tensors": [("w", [2**32, 2**32], 0, 0)]}, "limit"),
        ({"tensors": [("w", [0, 2**63], 0, 0)]}, "limit"),
        ({"tensors": [("w", [2**40], 0, 0)]}, "cut short"),
        ({"tensors": [("w", [1], 0, 2**63)]}, "cut short"),
        ({"tensors": [("w", [1], 999, 2**63)]}, "cut short"),
        ({"tensors": [("w", [1], 0, 4)]}, "not a multiple of 32"),
        ({"tensors": [("w", [16, 2], 2, 0)]}, "blocks of 32"),
        ({"tensors": [("w", [], 2, 0)]}, "blocks of 32"),
        ({"tensors": [("w", [1], 0, 0), ("w", [1], 0, 32)]}, "'w' appears twice"),
        ({"tensors": [("v", [9], 0, 0), ("w", [1], 0, 32)]}, "'w' overlaps"),
    ],
)
def test_bad_header(raw_gguf, refused, parts, cause):
    path = raw_gguf(data=bytes(64), **parts)
    tracemalloc.start()
    try:
        refused(path, cause)
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


@pytest.fixture
def shards(write_gguf, tmp_path):
    write_gguf(FIVE, split_max_tensors=2)
    return sorted(tmp_path.iterdir())


def test_shards_load_from_any_name_or_their_folder(shards):
    assert len(shards) == 3
    for path in [*shards, shards[0].parent]:
        model = load(path)
        assert_holds(model, FIVE)
        assert model.metadata == {"general.architecture": "llama"}


def test_shards_with_an_alignment_and_only_keys_in_the_first(write_gguf, tmp_path):
    write_gguf(
        FIVE,
        setup=lambda writer: writer.add_custom_alignment(512),
        split_max_tensors=2,
        small_first_shard=True,
    )
    assert_holds(load(tmp_path), FIVE)


@pytest.mark.parametrize("lost", range(3))
def test_missing_shard_is_named(shards, refused, lost):
    shards[lost].unlink()
    refused(shards[lost - 1], f"'{shards[lost].name}' is missing")
    refused(shards[0].parent, f"'{shards[lost].name}' is missing")


def test_damaged_shard_is_named(shards, refused):
    shards[1].write_bytes(shards[1].read_bytes()[:-40])
    refused(shards[0], "cut short", named=shards[1])
    shards[1].write_bytes(b"<!DOCTYPE html>")
    refused(shards[0], "not a model file", named=shards[1])
    shards[1].write_bytes(shards[2].read_bytes())
    refused(shards[0], "shard 3 of 3", named=shards[1])


def test_shard_of_another_model(shards, write_gguf, refused):
    write_gguf(FIVE | {"extra": MATRIX}, "other.gguf", split_max_tensors=2)
    shards[2].with_name("other-00003-of-00003.gguf").replace(shards[2])
    refused(shards[0], "hold 6 tensors, and should hold 5")


def test_renamed_shard(shards, refused):
    refused(shards[0].rename(shards[0].with_name("model.gguf")), "one of 3 shards")
    refused(shards[1].rename(shards[1].with_name("model-00004-of-00003.gguf")), "shard 4 of 3")


def test_merged_shards(write_gguf):
    def keys(writer):  # As `llama-gguf-split --merge` leaves them.
        writer.add_uint16("split.no", 0)
        writer.add_uint16("split.count", 0)
        writer.add_int32("split.tensors.count", 5)

    assert_holds(load(write_gguf(FIVE, setup=keys)), FIVE)
