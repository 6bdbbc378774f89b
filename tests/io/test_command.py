import json
import re

import gguf
import numpy as np
import pytest
import safetensors.numpy

import arrayops as ao
from arrayops._cli import main

T = gguf.GGMLQuantizationType
UP = "blk.0.ffn_up.weight"


@pytest.fixture
def arrays():
    rng = np.random.default_rng(0)
    shapes = {
        UP: (70, 64),
        "blk.0.ffn_up_exps.weight": (2, 5, 32),
        "blk.0.ffn_down.weight": (4, 40),
        "blk.0.ffn_gate_inp.weight": (2, 64),
        "output.weight": (8, 64),
        "output_norm.weight": (64,),
    }
    return {name: rng.standard_normal(shape).astype(np.float16) for name, shape in shapes.items()}


@pytest.fixture
def source(tmp_path, arrays):
    ao.save(tmp_path / "in.gguf", arrays, metadata={"general.architecture": "llama", "general.file_type": 1})
    return tmp_path / "in.gguf"


@pytest.fixture
def command(capsys):
    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def test_info(python):
    shown = python("-m", "arrayops", "info")
    assert re.search(r"^threads: \d+$", shown, re.MULTILINE)
    assert re.search(r"^numpy: CPU \(\w+", shown, re.MULTILINE)


def test_inspect(command, tmp_path):
    path = tmp_path / "a.safetensors"
    ao.save(path, {"w": ao.quantize(np.ones((3, 64)), "q4_0").mT, "\x1b[2J\né": np.ones(64, np.float16)})
    found = json.loads(command("inspect", path, "--json")[1])
    sizes = {"weights": 192, "bytes": 108, "bits_per_weight": 4.5}
    assert found["tensors"][0] == {"name": "w", "format": "q4_0", "shape": [64, 3], **sizes}
    assert found["total"] == {"tensors": 2, "weights": 256, "bytes": 236, "bits_per_weight": 7.375}
    shown = command("inspect", path)[1]
    assert re.search(r"^w +q4_0 +\(64, 3\) +4\.50\n\\x1b\[2J\\né +float16", shown, re.MULTILINE)


@pytest.mark.parametrize(
    ("nbytes", "text"),
    [(0, "0 B"), (999, "999 B"), (1000, "1.0 kB"), (999_949, "999.9 kB"), (999_951, "1.0 MB")],
)
def test_a_size_is_in_a_unit_that_shows_it(command, tmp_path, nbytes, text):
    ao.save(path := tmp_path / "a.gguf", {"w": np.zeros(nbytes, np.int8)})
    assert re.search(rf"^all +1 +{nbytes:,} +{text} ", command("inspect", path)[1], re.MULTILINE)


def test_quantize_to_gguf(command, source, arrays, tmp_path):
    out = tmp_path / "out.gguf"
    rules = ["--tensor", "output.*=keep", "--tensor", "output.w*=q8_0"]
    status, shown, _ = command("quantize", source, out, "--format", "Q4_0", *rules)
    reader = gguf.GGUFReader(out)
    assert (status, reader.fields["general.file_type"].contents()) == (0, gguf.LlamaFileType.MOSTLY_Q4_0)
    assert [t.tensor_type for t in reader.tensors] == [T.Q4_0, T.Q4_0, T.F16, T.F16, T.Q8_0, T.F16]
    for tensor in reader.tensors:
        want = gguf.quants.quantize(arrays[tensor.name].astype(np.float32), tensor.tensor_type)
        assert tensor.data.tobytes() == want.tobytes()
    assert "ffn_down.weight stays float16: GGUF needs rows that are a multiple of 32 long, not 40" in shown
    assert "ffn_gate_inp.weight stays float16: llama.cpp may need it dense" in shown
    x = arrays["output.weight"].astype(np.float64)
    error = np.linalg.norm(gguf.quants.dequantize(reader.tensors[4].data, T.Q8_0) - x) / np.linalg.norm(x)
    assert re.search(rf"^q8_0 +1 .* {error:.2%}$", shown, re.MULTILINE)


@pytest.mark.parametrize(
    ("format", "file_type", "narrower"),
    [("q3_k", "Q3_K_S", "iq4_nl"), ("q5_k", "Q5_K_S", "q5_1"), ("iq4_xs", "IQ4_XS", "iq4_nl")],
)
def test_short_rows_get_a_format_that_is_no_worse(command, rng, tmp_path, format, file_type, narrower):
    x, source, out = rng.standard_normal((36, 256), np.float32), tmp_path / "in.gguf", tmp_path / "out.gguf"
    ao.save(source, {"long": x, "short": x.reshape(-1, 96), "odd": x.reshape(-1, 48)})
    shown = command("quantize", source, out, "--format", format)[1]
    assert f"short gets {narrower}: GGUF needs rows that are a multiple of 256 long, not 96" in shown
    assert "odd stays float32: GGUF needs rows that are a multiple of 32 long, not 48" in shown
    reader = gguf.GGUFReader(out)
    assert reader.fields["general.file_type"].contents() == gguf.LlamaFileType[f"MOSTLY_{file_type}"]
    assert [t.tensor_type.name.lower() for t in reader.tensors] == [format, narrower, "f32"]
    long, short, _ = (
        gguf.quants.dequantize(t.data, t.tensor_type).reshape(x.shape) - x for t in reader.tensors
    )
    assert np.linalg.norm(short) <= 1.01 * np.linalg.norm(long)


@pytest.mark.parametrize("suffix", ["gguf", "safetensors"])
def test_importance_for_each_matrix_and_expert(command, source, arrays, rng, tmp_path, suffix):
    sums = {UP: rng.random(64, np.float32), "blk.0.ffn_up_exps.weight": rng.random((2, 32), np.float32)}
    sums["blk.0.ffn_up_exps.weight"][1] = 0  # No token was routed to it.
    writer, out = gguf.GGUFWriter(tmp_path / "sums.gguf", "imatrix"), tmp_path / f"out.{suffix}"
    for name, values in sums.items():
        writer.add_tensor(f"{name}.in_sum2", values)
        writer.add_tensor(f"{name}.counts", np.atleast_2d(values)[:, :1].copy())
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        step()
    writer.close()
    shown = command("quantize", source, out, "--format", "q4_0", "--importance", tmp_path / "sums.gguf")[1]
    assert "output.weight gets no importance: the file has none for it" in shown
    for name in (*sums, "output.weight"):
        want = ao.quantize(arrays[name], "q4_0", importance=sums.get(name))
        assert ao.load(out)[name].to_bytes() == want.to_bytes()


def test_quantize_to_safetensors_and_again(command, arrays, tmp_path):
    source, out = tmp_path / "in.safetensors", tmp_path / "out.safetensors"
    others = {"ids": np.ones((2, 32), np.int64), "conv": np.ones((4, 4, 3, 3), np.float32)}
    safetensors.numpy.save_file(arrays | others, source)
    shown = command("quantize", source, out, "--format", "q8_0")[1]
    assert "ids stays int64" in shown
    assert "conv stays float32: its rows are too short" in shown
    first = ao.load(out)
    assert command("quantize", out, out, "--format", "q4_1", "--overwrite")[0] == 0
    for name, x in arrays.items():
        if x.ndim > 1:
            want = ao.quantize(x, "q8_0")
            assert np.array_equal(ao.dequantize(first[name]), ao.dequantize(want))
            assert np.array_equal(ao.dequantize(ao.load(out)[name]), ao.dequantize(ao.quantize(want, "q4_1")))


def test_dense_int8_is_not_the_format_of_that_name(command, tmp_path):
    path, x = tmp_path / "a.safetensors", np.arange(64, dtype=np.int8).reshape(2, 32)
    ao.save(path, {"w": x})
    for format in ("q4_0", "int8"):
        shown = command("quantize", path, path, "--format", format, "--overwrite")[1]
        assert "w stays int8: that type cannot be quantized" in shown
        np.testing.assert_array_equal(ao.load(path)["w"], x, strict=True)


def test_a_transposed_array_keeps_its_groups(command, arrays, tmp_path):
    path, q = tmp_path / "a.safetensors", ao.quantize(arrays[UP], "q8_0", axis=-2)
    ao.save(path, {"w": q})
    command("quantize", path, path, "--format", "q4_0", "--overwrite")
    assert np.array_equal(ao.dequantize(ao.load(path)["w"]), ao.dequantize(ao.quantize(q, "q4_0", axis=-2)))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("inspect none.gguf", "No such file"),
        ("quantize in.gguf in.gguf --format q4_0", "pass --overwrite"),
        ("quantize in.gguf out.npz --format q4_0", "must end in"),
        ("quantize in.gguf out.gguf --format q3", "invalid choice"),
        ("quantize in.gguf out.gguf --format q4_0 --tensor x=keep", "no tensor's name matches 'x'"),
        ("quantize in.gguf out.gguf --format q4_0 --tensor x", "is not PATTERN="),
        ("quantize in.gguf out.gguf --format nf4", "GGUF cannot hold our nf4"),
        ("quantize in.gguf out.gguf --format q4_0 --tensor out*=nvfp4", "GGUF cannot hold our nvfp4"),
        ("quantize in.gguf out.gguf --format q4_0 --importance none.gguf", "No such file"),
        ("quantize in.gguf out.gguf --format q4_0 --importance old.dat", "older format"),
        ("quantize in.gguf out.gguf --format q4_0 --importance in.gguf", "not an importance matrix"),
        ("quantize in.gguf out.gguf --format q4_0 --importance short.gguf", r"\(1, 3\) does not fit"),
        ("quantize in.gguf out.gguf --format q4_0 --importance negative.gguf", "ffn_up.*not negative"),
        ("quantize in.gguf out.gguf --format mxfp4 --importance short.gguf", "names no tensor"),
        ("quantize nan.gguf out.gguf --format q4_0", r"tensor '\\n'.*cannot quantize nan at \(0, 0\)"),
    ],
)
def test_an_error_is_one_line_and_changes_nothing(command, source, monkeypatch, arguments, cause):
    monkeypatch.chdir(source.parent)
    ao.save("nan.gguf", {"\n": np.full((2, 32), np.nan)})
    ao.save("short.gguf", {f"{UP}.in_sum2": np.ones(3, np.float32)})
    ao.save("negative.gguf", {f"{UP}.in_sum2": -np.ones(64, np.float32)})
    (source.parent / "old.dat").write_bytes(bytes(20))
    before = {path: path.read_bytes() for path in source.parent.iterdir()}
    status, shown, error = command(*arguments.split())
    assert (bool(status), shown) == (True, "")
    assert re.fullmatch(f"arrayops.*: error: .*{cause}.*\n", error)
    assert {path: path.read_bytes() for path in source.parent.iterdir()} == before
