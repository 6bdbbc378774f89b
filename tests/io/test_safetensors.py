import json
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from arrayops._io import FormatError, load

MATRIX = np.arange(6, dtype=np.float32).reshape(2, 3)
DTYPES = [
    *map(np.dtype, "? u1 u2 u4 u8 i1 i2 i4 i8 f2 f4 f8 c8".split()),  # noqa: SIM905
    np.dtype(ml_dtypes.bfloat16),
    *(np.dtype(f"float8_{name}") for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")),
]


def entry(dtype="U8", shape=(4,), offsets=(0, 4)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes(tmp_path, dtype):
    arrays = {"matrix": MATRIX + 1, "scalar": np.array(2.0), "empty": np.ones((0, 3))}
    arrays = {name: array.astype(dtype) for name, array in arrays.items()}
    save_file(arrays, tmp_path / "a.safetensors")
    model = load(tmp_path / "a.safetensors")
    assert set(model) == set(arrays)
    assert model.metadata == {}
    for name, want in arrays.items():
        got = model[name]
        assert (got.dtype, got.shape, got.tobytes()) == (want.dtype, want.shape, want.tobytes())


def test_metadata(tmp_path):
    save_file({}, tmp_path / "model.safetensors", {"format": "pt", "größe": "語"})
    model = load(tmp_path)
    assert len(model) == 0
    assert model.metadata == {"format": "pt", "größe": "語"}


def test_unaligned_tensor(raw_safetensors):
    header = {"byte": entry("U8", [1], [0, 1]), "w": entry("F32", [2, 3], [1, 25])}
    path = raw_safetensors(json.dumps(header).encode().ljust(256), b"\0" + MATRIX.tobytes())
    np.testing.assert_array_equal(load(path)["w"], MATRIX)


@pytest.mark.parametrize("space", [b" ", b"\t\r\n", b" " * 4096], ids=len)
def test_white_space_before_the_header(raw_safetensors, space):
    path = raw_safetensors(space + json.dumps({"w": entry()}).encode(), bytes(range(4)))
    assert load(path)["w"].tolist() == load_file(path)["w"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("label", ["F4", "q4_0", "float32"])
def test_unknown_type_fails_alone(raw_safetensors, label):
    model = load(raw_safetensors({"odd": entry(label, [8]), "w": entry(offsets=[4, 8])}, bytes(range(8))))
    assert model["w"].tolist() == [4, 5, 6, 7]
    with pytest.raises(FormatError, match=rf"raw\.safetensors.*'odd'.*{label}"):
        model["odd"]


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        (b"{oops", "not valid JSON"),
        (b'{"\xff": 1}', "not valid JSON"),
        (b'{"w": {}, "w": {}}', "'w' appears twice"),
        (b'{"w":' + b"[" * 200_000, "nested too deeply"),
        ({"__metadata__": {"n": 1}}, "not a map of strings"),
        *(({"w": bad}, "'w' has no valid") for bad in (None, {}, entry(dtype=1), entry(shape=4))),
        *(({"w": entry(shape=bad)}, "'w' has no valid") for bad in ([-2, -2], [4.0], [True, 4], [10**30])),
        *(({"w": entry(offsets=bad)}, "'w' has no valid") for bad in ([4, 0], [-4, 0], [0], [0, "4"])),
        ({"w": entry(shape=[1] * 33)}, "dimensions.*limit"),
        ({"w": entry(shape=[0, 2**63], offsets=[0, 0])}, "limit"),
        ({"w": entry(shape=[5])}, "has 4 bytes.*takes 5"),
        ({"w": entry(shape=[2**40], offsets=[0, 2**40])}, "cut short"),
        ({"v": entry(), "w": entry()}, "overlaps"),
        ({"w": entry(shape=[3], offsets=[1, 4])}, "1 of its bytes belong to no tensor"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_header(raw_safetensors, refused, header, cause):
    refused(raw_safetensors(header, bytes(4)), cause)


def test_header_length(raw_safetensors, refused):
    refused(raw_safetensors({}, length=2**63), "limit of 100000000")
    refused(raw_safetensors({}, length=10**8), "has 10 bytes.*100000008")


@pytest.mark.parametrize("item", [b"{},", b'"ab",', b"[[[]]],"])
def test_a_header_of_too_many_values_is_refused_unparsed(raw_safetensors, refused, item):
    path = raw_safetensors(b'{"w":[' + item * 2**22 + b"0]}")
    tracemalloc.start()
    try:
        refused(path, "commas and opening brackets in its header.*limit")
        assert tracemalloc.get_traced_memory()[1] < 2 * path.stat().st_size
    finally:
        tracemalloc.stop()


def test_too_many_tensors(raw_safetensors, refused):
    refused(raw_safetensors(dict.fromkeys(range(2**18 + 1))), "number of tensors.*limit")


@pytest.fixture
def index(tmp_path):
    folder = tmp_path / "repo"
    folder.mkdir()
    homes = {name: f"model-0000{i}-of-00002.safetensors" for i, name in enumerate("ab", 1)}
    for i, (name, shard) in enumerate(homes.items()):
        save_file({name: MATRIX + i}, folder / shard, {"format": "pt"})
    path = folder / "model.safetensors.index.json"
    path.write_text(json.dumps({"metadata": {"total_size": 48}, "weight_map": homes}))
    return path


def test_index(index):
    save_file({"other": MATRIX}, index.with_name("consolidated.safetensors"))
    for path in (index, index.parent):
        model = load(path)
        assert list(model) == ["a", "b"]
        assert model.metadata == {"format": "pt"}
        np.testing.assert_array_equal(model["b"], MATRIX + 1)


def test_index_decides_between_shards_and_hides_nothing(index):
    save_file(
        {"a": MATRIX * 0, "b": MATRIX, "c": MATRIX}, index.with_name("model-00002-of-00002.safetensors")
    )
    model = load(index)
    assert set(model) == {"a", "b", "c"}
    np.testing.assert_array_equal(model["a"], MATRIX)


def test_hub_cache_links(index, tmp_path):
    for i, path in enumerate(list(index.parent.iterdir())):
        path.symlink_to(path.rename(tmp_path / f"blob{i}"))
    assert list(load(index.parent)) == ["a", "b"]


def test_missing_shard_is_named(index, refused):
    index.with_name("model-00002-of-00002.safetensors").unlink()
    refused(index, "'model-00002-of-00002.safetensors' is missing")
    index.unlink()
    refused(index.parent, "but no .*index")


def test_damaged_shard_is_named(index, refused):
    shard = index.with_name("model-00002-of-00002.safetensors")
    whole = shard.read_bytes()
    shard.write_bytes(whole[:-1])
    refused(index, f"has {len(whole) - 1} bytes, and needs at least {len(whole)} ", named=shard)
    shard.write_text("version https://git-lfs")
    refused(index, "not a model file.*git-lfs", named=shard)


@pytest.mark.parametrize("shard", ["../out.safetensors", "x/../../out.safetensors", "..\\out", "C:out", None])
def test_shard_outside_the_folder(index, tmp_path, refused, shard):
    save_file({"a": MATRIX}, tmp_path / "out.safetensors")
    index.write_text(json.dumps({"weight_map": {"a": shard or str(tmp_path / "out.safetensors")}}))
    refused(index, "outside")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("version https://git-lfs", "not valid JSON.*git-lfs"),
        ("[]", "not a JSON object"),
        ("{}", "no 'weight_map'"),
        ('{"weight_map": {"a": 1}}', "no 'weight_map'"),
        ('{"weight_map": {"a": "\\u0000"}}', "missing"),
        ('{"weight_map": {"a": ""}}', "missing"),
        ('{"weight_map": {"b": "model-00001-of-00002.safetensors"}}', "does not hold tensor 'b'"),
    ],
)
def test_bad_index(index, refused, text, cause):
    index.write_text(text)
    refused(index, cause)


@pytest.mark.parametrize(
    ("config", "method"),
    [
        ({"quantization_config": {"quant_method": "novel"}}, "novel"),
        ({"text_config": {"quantization_config": {"quant_method": "aqlm"}}}, "aqlm"),
        ({"compression_config": {"quant_method": "sparseml"}}, "sparseml"),
        ({"quantization_config": {"bits": 4}}, "unnamed"),
    ],
)
def test_unknown_quantization_method_is_refused(index, refused, config, method):
    index.with_name("config.json").write_text(json.dumps(config))
    for path in (index.parent, index, index.with_name("model-00001-of-00002.safetensors")):
        refused(path, f"method '{method}'")


def test_plain_checkpoint_is_not_mistaken_for_a_quantized_one(tmp_path):
    arrays = {"a.weight": MATRIX, "a.scales": MATRIX, "b.weight": MATRIX.astype(np.int8)}
    save_file(arrays, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"quantization_config": null}')
    assert set(load(tmp_path)) == set(arrays)


def test_damaged_config(index, refused):
    config = index.with_name("config.json")
    config.write_text('{"quantization_con')
    refused(index, "not valid JSON", named=config)
