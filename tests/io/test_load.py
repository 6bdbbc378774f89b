"""What holds for both containers."""

import contextlib
import gc
import os
import random
import re
import subprocess
import sys
import weakref
from collections.abc import Mapping
from types import SimpleNamespace

import array_api_strict
import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

from arrayops._io import FormatError, load
from arrayops._ops.decoding import dequantize

# Whole multiples of GGUF's alignment, so that no file ends in padding.
ARRAYS = {"a": np.arange(32, dtype=np.float32).reshape(4, 8), "b": np.arange(16, dtype=np.int16)}
Q8_0 = gguf.GGMLQuantizationType.Q8_0


@pytest.fixture(params=["gguf", "safetensors"])
def path(request, tmp_path, write_gguf):
    def keys(writer):
        writer.add_token_list(["one", "two", "three"])
        writer.add_array("nested", [[1, 2], [3]])

    if request.param == "gguf":
        return write_gguf(ARRAYS, "tiny.gguf", keys)
    save_file(ARRAYS, tmp_path / "tiny.safetensors", {"format": "pt"})
    return tmp_path / "tiny.safetensors"


def test_read_only_mapping(path):
    model = load(str(path))
    assert isinstance(model, Mapping)
    assert model.get("absent") is None
    assert re.search(rf"{path.name}.*2 tensors in 160 B, 1 float32, 1 int16", repr(model))
    with pytest.raises(KeyError):
        model["absent"]
    for mapping in (model, model.metadata):
        with pytest.raises(TypeError):
            mapping["a"] = 0


def test_arrays_are_uncached_read_only_views(path):
    model = load(path)
    array = model["a"]
    assert type(array) is np.ndarray
    assert np.shares_memory(array, model["a"])
    with pytest.raises(ValueError, match="WRITEABLE"):
        array.flags.writeable = True
    dropped = weakref.ref(model["b"])
    assert dropped() is None
    del model
    gc.collect()
    np.testing.assert_array_equal(array, ARRAYS["a"], strict=True)


def test_only_a_lookup_reads(path):
    calls = []
    model = load(path, xp=SimpleNamespace(asarray=lambda array, **options: calls.append(options)), device="d")
    assert ("a" in model, "c" in model.keys(), len(model), list(model)) == (True, False, 2, ["a", "b"])  # noqa: SIM118
    assert model != load(path)
    repr(model)
    assert not calls
    model["a"]
    assert calls == [{"device": "d"}]


def test_namespace_and_device(write_gguf):
    xp, device = array_api_strict, array_api_strict.Device("device1")
    data = gguf.quants.quantize(ARRAYS["a"].reshape(1, 32), Q8_0)
    model = load(write_gguf(ARRAYS | {"q": (data, Q8_0), "row": (data[0], Q8_0)}), xp=xp, device=device)
    assert all(array.device == device for array in model.values())
    want = xp.asarray(gguf.quants.dequantize(data, Q8_0), device=device)
    assert xp.all(dequantize(model["q"]) == want)
    assert xp.all(model["row"] == want[0, :])


def test_opening_imports_nothing_slow(path):
    code = """
import sys
from arrayops._io import load
dict(load(sys.argv[1]).metadata)
assert not {"gguf", "ml_dtypes", "numba", "safetensors"} & set(sys.modules)
"""
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", code, path], check=True, env=env)


def test_names_and_links(path, tmp_path):
    folder = tmp_path / "модель 語"
    folder.mkdir()
    blob = path.rename(tmp_path / "0a1b2c")
    link = folder / f"größe{path.suffix.upper()}"
    link.symlink_to(blob)
    (folder / f"._{link.name}").write_bytes(b"resource fork")
    for name in (blob, link, folder):
        np.testing.assert_array_equal(load(name)["a"], ARRAYS["a"])


def test_folder_with_no_model_or_several(path, write_gguf, refused):
    other = write_gguf(ARRAYS, "other.gguf")
    message = refused(path.parent, "several models")
    assert path.name in message
    assert other.name in message
    path.unlink()
    other.unlink()
    refused(path.parent, "holds no")


@pytest.mark.parametrize("name", ["a.gguf", "a-00001-of-00002.gguf", "a.safetensors.index.json", "folder"])
def test_missing_path(tmp_path, name):
    with pytest.raises(FileNotFoundError):
        load(tmp_path / name)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="this platform has no named pipes")
def test_pipe(tmp_path, refused):
    os.mkfifo(tmp_path / "a.gguf")
    refused(tmp_path / "a.gguf", "not a regular file")


@pytest.mark.parametrize(
    "text", ["version https://git-lfs.github.com/spec/v1\noid", "<!DOCTYPE html><html>", "<html>   <head>"]
)
def test_not_a_model(path, refused, text):
    path.write_text(text)
    assert text[:20] in refused(path, "not a model file")


def test_a_refusal_is_a_value_error():
    assert issubclass(FormatError, ValueError)


def test_cut_short_anywhere(path, refused):
    whole = path.read_bytes()
    for size in range(len(whole)):
        cut = path.with_name(f"{size}{path.suffix}")
        cut.write_bytes(whole[:size])
        message = refused(cut, f"cut short.* has {size} bytes")
        needed = int(re.search(r"at least (\d+)", message)[1])
        assert size < needed <= len(whole)
        if "its tensors" in message:
            assert needed == len(whole)


def test_mutations_load_or_are_refused(path):
    whole, rng = path.read_bytes(), random.Random(0)
    header_size = len(whole) - sum(array.nbytes for array in ARRAYS.values())
    for i in range(1000):
        data = bytearray(whole)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(header_size)] = rng.choice([0, 1, 8, 9, 255, *b'09-"[', rng.randrange(256)])
        mutant = path.with_name(f"{i}{path.suffix}")
        mutant.write_bytes(data)
        with contextlib.suppress(FormatError):
            model = load(mutant)
            repr((model, model.metadata, dict(model.metadata), dict(model)))
