import contextlib
import errno
import json
import os
import signal
import stat
import subprocess
import sys
import tracemalloc
from collections.abc import Mapping

import gguf
import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import arrayops as ao
from arrayops_conformance.schemes import from_parts
from arrayops_conformance.weights import FORMATS, weight

T, V = gguf.GGMLQuantizationType, gguf.GGUFValueType
both = pytest.mark.parametrize("suffix", [".gguf", ".safetensors"])


def weights(*shape, dtype=np.float32):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def random_blocks(format, *shape):
    block, nbytes = gguf.GGML_QUANT_SIZES[T[format.upper()]]
    return np.random.default_rng(1).integers(0, 256, (*shape[:-1], shape[-1] // block * nbytes), np.uint8)


def stored(path):
    """Each tensor's bytes, by the format's own reader."""
    if path.suffix == ".gguf":
        return {tensor.name: tensor.data.tobytes() for tensor in gguf.GGUFReader(path).tensors}
    return {name: bytes(tensor["data"]) for name, tensor in safetensors.deserialize(path.read_bytes())}


def fields(path):
    found = gguf.GGUFReader(path).fields.items()
    return {key: (field.types, field.contents()) for key, field in found if not key.startswith("GGUF.")}


class Lazy(Mapping):
    def __init__(self, names, make):
        self.names, self.make = names, make

    def __getitem__(self, name):
        return self.make(name)

    def __iter__(self):
        return iter(self.names)

    def __len__(self):
        return len(self.names)


@pytest.fixture(params=[32, 256])
def theirs(tmp_path, request):
    """A file from gguf's writer, with unusual types of keys and tensors that we cannot decode."""
    writer = gguf.GGUFWriter(tmp_path / "theirs.gguf", "llama")
    writer.add_custom_alignment(request.param)
    for kind in set(V) - {V.STRING, V.ARRAY}:
        writer.add_key_value(f"one.{kind.name}", 1, kind)
        writer.add_key_value(f"many.{kind.name}", [1, 0], V.ARRAY, kind)
    writer.add_array("tokens", ["é", ""])
    writer.add_tensor("norm", weights(7))
    for format, shape in {"q4_k": (3, 256), "iq2_xxs": (2, 256), "q8_k": (2, 256), "q8_0": (64,)}.items():
        writer.add_tensor(format, random_blocks(format, *shape), raw_dtype=T[format.upper()])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tmp_path / "theirs.gguf"


def test_load_then_save_gives_the_same_file(theirs):
    before = theirs.read_bytes()
    ao.save(theirs, ao.load(theirs))
    assert theirs.read_bytes() == before


def test_edited_metadata_keeps_the_other_types(theirs, tmp_path):
    model = ao.load(theirs)
    ao.save(tmp_path / "a.gguf", model, metadata=model.metadata | {"one.INT8": "x"} | {"new": 2})
    changes = {"one.INT8": ([V.STRING], "x"), "new": ([V.UINT32], 2)}
    assert fields(tmp_path / "a.gguf") == fields(theirs) | changes


@pytest.mark.parametrize(
    ("value", "types"),
    [
        (True, [V.BOOL]),
        (3, [V.UINT32]),
        (-3, [V.INT32]),
        (2**40, [V.INT64]),
        (2**63, [V.UINT64]),
        (0.5, [V.FLOAT32]),
        (np.float64(0.1), [V.FLOAT64]),
        (np.uint16(3), [V.UINT16]),
        ([1, 2], [V.ARRAY, V.INT32]),
        ([1, 2.5], [V.ARRAY, V.FLOAT32]),
        ([True, False], [V.ARRAY, V.BOOL]),
        (np.array([1, 2], ">i2"), [V.ARRAY, V.INT16]),
        (["a", "é"], [V.ARRAY, V.STRING]),
        (np.array(["a", "é"]), [V.ARRAY, V.STRING]),
    ],
)
def test_types_of_new_metadata(tmp_path, value, types):
    ao.save(tmp_path / "a.gguf", {}, metadata={"k": value})
    assert fields(tmp_path / "a.gguf") == {"k": (types, np.asarray(value).tolist())}


def test_nested_empty_and_partial_text_in_metadata(tmp_path):
    metadata = {"nested": [[1], [], ["a"]], "empty": [], "token": "\udce2"}
    ao.save(tmp_path / "a.gguf", {}, metadata=metadata)
    assert dict(ao.load(tmp_path / "a.gguf").metadata) == metadata


def test_safetensors_metadata_is_text(tmp_path):
    path = tmp_path / "a.safetensors"
    ao.save(path, {"w": weights(1)}, metadata={"s": "é", "n": np.int8(3), "l": ["a", 0.5]})
    with safetensors.safe_open(path, "np") as file:
        assert file.metadata() == {"s": "é", "n": "3", "l": '["a", 0.5]'}


@both
@pytest.mark.parametrize("format", [*FORMATS, "tq2_0", "nvfp4"])
def test_blocks_are_kept(tmp_path, suffix, format):
    path, blocks = tmp_path / f"a{suffix}", random_blocks(format, 2, 19, 512)
    ao.save(path, {"odd": np.arange(3, dtype=np.int8), "w": ao.from_bytes(blocks, format, (2, 19, 512))})
    assert stored(path)["w"] == blocks.tobytes()
    q = ao.load(path)["w"]
    assert (q.format, q.shape, q.to_bytes()) == (format, (2, 19, 512), blocks.tobytes())


def test_safetensors_holds_any_scheme(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "a.safetensors"
    arrays = {case: from_parts(np, rng, case, (2, 3, 150))[0] for case in ("zeros", "3 bits", "fp8")}
    arrays |= {name: ao.quantize(weights(3, 70, dtype=np.float16), name).mT for name in ("nf4", "nvfp4")}
    arrays["widened"] = weight(np, rng, (3, 256), "iq2_xs")[0]
    for shape in ((2, 3, 150), (0, 40), (3, 0)):
        arrays[f"permuted {shape}"] = from_parts(np, rng, "zeros", shape, permuted=True)[0]
    ao.save(path, arrays)
    ao.save(path, ao.load(path))
    for name, got in ao.load(path).items():
        want = arrays[name]
        assert (got.format, got.scheme, got.dtype, got.nbytes) == (
            want.format,
            want.scheme,
            want.dtype,
            want.nbytes,
        )
        np.testing.assert_array_equal(np.asarray(got), np.asarray(want))
        with pytest.raises(ao.FormatError, match=f"is {want.format}.*safetensors file can"):
            ao.save(tmp_path / "a.gguf", {"w": want})
    assert [file.name for file in tmp_path.iterdir()] == [path.name]


def test_the_records_of_a_scheme_are_as_documented(tmp_path):
    """Files of this form must open in every later version."""
    path, codes = tmp_path / "a.safetensors", np.arange(40) % 8
    record = sum(int(code) << 3 * i for i, code in enumerate(codes)).to_bytes(24, "little")
    row, order = record + np.array([0.5, 3], "<f2").tobytes(), np.arange(40, dtype="<i4")[::-1]
    scheme = {"bits": 3, "group": 64, "symmetric": False}
    entry = {"format": "uint3_g64", "shape": [1, 40], "dtype": "float32", "transposed": False}
    entry |= {"scheme": 0, "stored": 1, "permuted": True}
    declared = {"version": 1, "tensors": {"w": entry}, "schemes": [scheme, scheme | {"zero": True}]}
    rows = np.frombuffer(row + order.tobytes() + bytes(8), np.uint8).reshape(7, 28)
    safetensors.numpy.save_file({"w": rows}, path, {"arrayops": json.dumps(declared)})
    q = ao.load(path)["w"]
    np.testing.assert_array_equal(np.asarray(q), [0.5 * (codes[::-1] - 3)])
    ao.save(path, {"w": q})
    assert stored(path)["w"] == rows.tobytes()

    twice = rows.copy()
    twice[1, 0] = 0
    faults = [(twice, {}), (rows, {"schemes": [scheme]}), (rows, {"schemes": [scheme, {"bits": 9}]})]
    faults += [
        (rows, {"schemes": [scheme, scheme | other]})
        for other in ({"group": 48}, {"floats": "x"}, {"bits": 2})
    ]
    for data, changes in faults:
        safetensors.numpy.save_file({"w": data}, path, {"arrayops": json.dumps(declared | changes)})
        with pytest.raises(ao.FormatError, match=r"a\.safetensors"):
            ao.load(path)["w"]


@both
def test_any_memory_order_is_exact(tmp_path, suffix):
    path, x = tmp_path / f"a{suffix}", weights(6, 10)
    arrays = {
        "bytes": np.arange(3, dtype=np.int8),
        "transposed": x.T,
        "strided": x[::-2, 1::3],
        "broadcast": np.broadcast_to(x[0], (3, 10)),
        "swapped": x.astype(">f8"),
        "bfloat16": x.astype(ml_dtypes.bfloat16).T,
        "empty": x[:0],
        "no axes": np.array(2.5),
        "scalar": x.max(),
    }
    ao.save(path, arrays | {"packed": ao.pack(x)})
    model = ao.load(path)
    assert list(model) == [*arrays, "packed"]
    for name, want in (arrays | {"packed": x}).items():
        got = model[name]
        assert (got.dtype.name, got.shape, got.flags.aligned) == (want.dtype.name, want.shape, True)
        assert got.tolist() == want.tolist()


@pytest.mark.parametrize("seed", range(12))
def test_safetensors_holds_any_quantized_array(tmp_path, seed):
    rng, path = np.random.default_rng(seed), tmp_path / "a.safetensors"
    shape = (*rng.integers(1, 3, seed % 2), *rng.integers(1, 70, 2))
    dtype = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64][seed % 4]
    q = ao.quantize(weights(*shape, dtype=dtype), "q4_0", axis=int(rng.integers(-2, 0)))
    ao.save(path, {"m.weight": q, "m.scales": weights(2)}, metadata={"k": "v"})
    ao.save(path, ao.load(path))
    model = ao.load(path)
    assert (model["m.weight"].dtype, model.metadata) == (q.dtype, {"k": "v"})
    assert ao.dequantize(model["m.weight"]).tolist() == ao.dequantize(q).tolist()


@both
def test_jax_arrays(tmp_path, suffix):
    jnp, path, x = pytest.importorskip("jax.numpy"), tmp_path / f"a{suffix}", weights(3, 32)
    ao.save(path, {"x": jnp.asarray(x), "q": ao.to_device(ao.quantize(x, "q8_0"), xp=jnp)})
    assert stored(path) == {"x": x.tobytes(), "q": gguf.quants.quantize(x, T.Q8_0).tobytes()}


def version_1(path, version=1, **changes):
    """A file written from the manual's description, with none of our code."""
    x = np.pad(weights(3, 40), [(0, 0), (0, 24)])
    entry = {"format": "q8_0", "shape": [3, 40], "dtype": "float32", "transposed": True} | changes
    blocks = gguf.quants.quantize(x, T.Q8_0)
    declaration = json.dumps({"version": version, "tensors": {entry.pop("name", "w"): entry}})
    safetensors.numpy.save_file({"w": blocks, "b": x[0]}, path, {"arrayops": declaration})
    return gguf.quants.dequantize(blocks, T.Q8_0)[:, :40].T


def test_version_1_opens(tmp_path):
    want = version_1(tmp_path / "a.safetensors")
    assert np.array_equal(ao.dequantize(ao.load(tmp_path / "a.safetensors")["w"]), want)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"version": 2}, "version 2"),
        ({"shape": [3, 65]}, r"takes uint8 of shape \(3, 102\)"),
        ({"shape": []}, "not validly"),
        ({"shape": [3, -1]}, "not validly"),
        ({"dtype": "int8"}, "not validly"),
        ({"name": "other"}, "does not hold it"),
        ({"format": "q9"}, "unsupported type 'q9'"),
    ],
)
def test_a_wrong_declaration_is_refused(tmp_path, changes, cause):
    version_1(tmp_path / "a.safetensors", **changes)
    with pytest.raises(ao.FormatError, match=cause):
        ao.load(tmp_path / "a.safetensors")["w"]


@pytest.mark.parametrize(
    ("name", "arrays", "metadata", "cause"),
    [
        ("a.npz", dict, {}, "must end in .gguf or .safetensors"),
        ("a-00001-of-00002.gguf", dict, {}, "named as a shard"),
        ("a.gguf", lambda: {"w": ao.quantize(weights(2, 33), "q4_0")}, {}, "needs blocks of 32"),
        ("a.gguf", lambda: {"w": ao.quantize(weights(2, 32), "q4_0").mT}, {}, "is transposed"),
        ("a.gguf", lambda: {"w": np.ones(2, np.uint8)}, {}, "'w' is uint8"),
        ("a.gguf", dict, {"k": None}, "key 'k'.*NoneType"),
        ("a.gguf", dict, {"k": [1, "a"]}, "one type"),
        ("a.gguf", dict, {"k": 2**64}, "64 bits"),
        ("a.gguf", dict, {"k": 1e39}, "too large"),
        ("a.gguf", dict, {"general.alignment": 0}, "alignment"),
        ("a.gguf", dict, {"split.count": 2}, "read back, since it is one of 2 shards"),
        ("a.safetensors", lambda: {"w": np.ones(2, np.complex128)}, {}, "complex128"),
        ("a.safetensors", lambda: {"__metadata__": weights(1)}, {}, "reserved"),
        ("a.safetensors", dict, {"arrayops": ""}, "reserved"),
        ("a.safetensors", dict, {"k": b""}, "not JSON"),
        ("a.safetensors", dict, {"k": "\udce2"}, "not valid Unicode"),
    ],
)
def test_a_refusal_leaves_the_old_file(tmp_path, name, arrays, metadata, cause):
    (path := tmp_path / name).write_bytes(b"old")
    with pytest.raises(ao.FormatError, match=f"cannot save .*{name}.*{cause}"):
        ao.save(path, arrays(), metadata=metadata)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")


@pytest.mark.parametrize(("format", "k"), [("q4_0", 33), ("nf4", 64)])
def test_a_refusal_comes_before_any_file_is_opened(tmp_path, format, k):
    with pytest.raises(ao.FormatError, match=f"'w'.*{format}"):
        ao.save(tmp_path / "none" / "a.gguf", {"b": weights(2), "w": ao.quantize(weights(2, k), format)})


@pytest.mark.parametrize("arrays", [[weights(1)], {1: weights(1)}, {"w": [1.0]}, {"w": np.ma.ones(2)}])
def test_what_is_no_mapping_of_arrays(tmp_path, arrays):
    with pytest.raises(TypeError, match=r"mapping|strings|'w'"):
        ao.save(tmp_path / "a.gguf", arrays)


def test_an_array_that_changes_is_refused(tmp_path):
    shapes = iter([(2, 3), (3, 2)])
    with pytest.raises(ao.FormatError, match="changed its shape"):
        ao.save(tmp_path / "a.gguf", Lazy(["w"], lambda _: weights(*next(shapes))))
    assert not list(tmp_path.iterdir())


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"none.a\.gguf"):
        ao.save(tmp_path / "none" / "a.gguf", {})


@both
def test_saving_over_the_source_keeps_its_views_and_its_mode(tmp_path, suffix):
    path, x = tmp_path / f"a{suffix}", weights(64, 64)
    ao.save(path, {"w": x})
    path.chmod(0o600)
    view = ao.load(path)["w"]
    ao.save(path, {"w": view.T})
    assert np.array_equal(view, x)
    assert np.array_equal(ao.load(path)["w"], x.T)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (path := tmp_path / "a.gguf").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        ao.save(path, {"w": weights(9)})
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")


def test_a_kill_leaves_the_old_file(tmp_path):
    program = """
import os, sys, numpy, arrayops
os.fsync = lambda descriptor: os.kill(os.getpid(), 9)
arrayops.save(sys.argv[1], {"w": numpy.zeros(9)})
"""
    ao.save(path := tmp_path / "a.gguf", {"w": np.ones(2)})
    assert subprocess.run([sys.executable, "-c", program, path], check=False).returncode == -signal.SIGKILL
    assert ao.load(tmp_path)["w"].tolist() == [1, 1]


@pytest.mark.parametrize(("action", "status"), [("SIG_IGN", errno.EFBIG), ("SIG_DFL", -signal.SIGXFSZ)])
def test_a_write_that_stops_inside_a_tensor_leaves_the_old_file(tmp_path, action, status):
    """At a limit on files' size, the write fails or the process is killed."""
    program = f"""
import resource, signal, sys, numpy, arrayops
sys.dont_write_bytecode = True
signal.signal(signal.SIGXFSZ, signal.{action})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))
try:
    arrayops.save(sys.argv[1], dict(w=numpy.zeros(2**16)))
except OSError as error:
    sys.exit(error.errno)
"""
    (path := tmp_path / "a.safetensors").write_bytes(b"old")
    assert subprocess.run([sys.executable, "-c", program, path], check=False).returncode == status
    assert path.read_bytes() == b"old"
    assert [draft.stat().st_size for draft in tmp_path.glob(".*.partial")] == ([2**16] if status < 0 else [])


@both
def test_one_array_is_in_memory_at_a_time(tmp_path, suffix):
    size = 1 << 20
    tracemalloc.start()
    try:
        ao.save(tmp_path / f"a{suffix}", Lazy("abcdefgh", lambda _: np.ones(size, np.int8)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.5 * size


@both
def test_a_mutated_file_is_refused_or_survives_saving(tmp_path, suffix):
    path, copy, rng = tmp_path / f"a{suffix}", tmp_path / f"b{suffix}", np.random.default_rng(0)
    ao.save(path, {"q": ao.quantize(weights(2, 32), "q4_0"), "b": weights(2)}, metadata={"k": [1, 2]})
    whole, survivors = path.read_bytes(), 0

    def contents(model):
        arrays = {name: (x.shape, np.asarray(x).tobytes()) for name, x in model.items()}
        return arrays, repr(dict(model.metadata))

    for i in range(400):
        data = bytearray(whole)
        data[rng.integers(len(data))] = rng.choice([0, 1, 2, 255, *b'0129-"[', rng.integers(256)])
        (mutant := tmp_path / f"{i}{suffix}").write_bytes(data)
        with contextlib.suppress(ao.FormatError):
            want = contents(ao.load(mutant))
            ao.save(copy, ao.load(mutant))
            assert contents(ao.load(copy)) == want
            survivors += 1
    assert survivors > 20
