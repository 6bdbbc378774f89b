"""Where settings come from, and what the rest of the library does with a checkpoint."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import arrayops as ao
from arrayops._cli import main
from tests.io.checkpoints import encoders as e


def check(folder, samples, config):
    tensors = {name: x for module, sample in samples.items() for name, x in sample.tensors(module).items()}
    model = ao.load(e.write(folder, tensors, config))
    assert set(model) == {f"{module}.weight" for module in samples}
    for module, sample in samples.items():
        e.assert_values(model[f"{module}.weight"], sample.want)


@pytest.mark.parametrize("config", [None, {"model_type": "llama"}, {"quantization_config": {"bits": 4}}])
@pytest.mark.parametrize(
    ("name", "settings", "sample"),
    [
        ("quantize_config.json", {"bits": 4, "group_size": 32}, e.gptq().put({"g_idx": None})),
        (
            "quant_config.json",
            {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"},
            e.awq(),
        ),
    ],
)
def test_settings_in_a_file_of_their_own(tmp_path, config, name, settings, sample):
    (tmp_path / name).write_text(json.dumps(settings))
    check(tmp_path, {"m": sample}, config)


def test_version_only_in_quantize_config(tmp_path, refused):
    sample = e.gptq(v2=True)
    (tmp_path / "quantize_config.json").write_text(json.dumps(sample.settings))
    check(tmp_path, {"m": sample}, {"quantization_config": {"quant_method": "gptq", "bits": 4}})
    refused(sample.set(checkpoint_format="gptq").write(tmp_path), "'gptq' in its config.json, and 'gptq_v2'")


def test_text_config(tmp_path):
    check(tmp_path, {"m": e.awq()}, {"text_config": e.awq().config() | {"torch_dtype": "bfloat16"}})
    assert ao.load(tmp_path)["m.weight"].dtype == e.BF16


def test_early_compressed_tensors(tmp_path):
    sample = e.ct_integers()
    nested = {"quant_method": "compressed-tensors", "quantization_config": sample.settings}
    check(tmp_path, {"m": sample}, {"compression_config": nested})


@pytest.mark.parametrize(
    ("sample", "declared", "dtype"),
    [
        (e.gptq(), {"dtype": "float32", "torch_dtype": "bfloat16"}, "float32"),
        (e.gptq(), {"torch_dtype": "auto"}, "float16"),
        (e.bnb4(), {}, "bfloat16"),
        (e.mlx_small_floats(), {}, "float32"),
    ],
)
def test_dtype(tmp_path, sample, declared, dtype):
    assert ao.load(e.write(tmp_path, sample.tensors(), sample.config() | declared))["m.weight"].dtype == dtype


@pytest.mark.parametrize("sample", [e.bnb4(nested=5), e.bnb8(), e.hqq()], ids=lambda sample: sample.format)
def test_tensors_that_describe_themselves(tmp_path, sample):
    check(tmp_path, {"m": sample}, None)


def test_a_dense_matrix_may_have_the_name_of_codes(tmp_path):
    assert list(ao.load(e.write(tmp_path, {"attention.W_q": e.reals("f4", 4, 4)}, None))) == ["attention.W_q"]


def test_gptq_overrides(tmp_path):
    samples = {"a": e.gptq(), "b": e.gptq(8), "c": e.gptq(4, -1)}
    dynamic = {"+:b": {"bits": 8}, "c": {"group_size": -1}, "-:head": {}}
    check(tmp_path, samples, e.gptq().set(dynamic=dynamic).config())


def test_mlx_overrides(tmp_path):
    samples = {"a": e.mlx_small_floats(), "b": e.mlx(8), "c": e.mlx(3)}
    overrides = {"a": True, "b": {"bits": 8, "group_size": 32}, "c": samples["c"].settings, "head": False}
    check(tmp_path, samples, samples["a"].set(**overrides).config() | e.fp8().config())


def test_an_mlx_override_takes_nothing_from_the_model(tmp_path):
    samples = {"a": e.mlx(8, 32), "b": e.mlx(4, 64, (5, 128)), "c": e.mlx(6, 64, (5, 128))}
    overrides = {"b": {"mode": "affine"}, "c": {"bits": 6, "group_size": None}}
    check(tmp_path, samples, samples["a"].set(**overrides).config())


def test_compressed_tensors_groups(tmp_path):
    targeted = {
        "x.up": (["Linear"], e.ct_integers()),
        "x.embed_tokens": (["Embedding"], e.ct_integers(8, (1, 96))),
        "x.down": (["re:.*(down|gate)$"], e.ct_fp8()),
        "y.down": (["y.down"], e.ct_small_floats()),
    }
    groups = {
        name: sample.settings["config_groups"]["group_0"]
        | {"targets": targets, "format": sample.settings["format"]}
        for name, (targets, sample) in targeted.items()
    }
    groups["cache"] = {"targets": ["re:.*"], "weights": None}
    config = e.ct_fp8().set(format="mixed-precision", config_groups=groups).config()
    check(tmp_path, {name: sample for name, (_, sample) in targeted.items()}, config)


def test_fp8_experts_keep_their_name(tmp_path):
    sample = e.fp8(shape=(3, 10, 70))
    tensors = {name.replace("weight", "down_proj"): x for name, x in sample.tensors().items()}
    model = ao.load(e.write(tmp_path, tensors, sample.config()))
    assert list(model) == ["m.down_proj"]
    e.assert_values(model["m.down_proj"], sample.want)


@pytest.mark.parametrize("sample", [e.awq(), e.mlx(), e.ct_fp8(), e.bnb4()], ids=lambda sample: sample.format)
def test_dense_modules_stay(tmp_path, sample):
    tensors = {
        "m.weight": e.reals("f2", 4, 8),
        "m.scales": e.reals("f2", 8),
        "m.weight_scale": e.reals("f2", 1),
    }
    tensors["position_ids"] = np.arange(4)[None]
    assert set(ao.load(e.write(tmp_path, tensors, sample.config()))) == set(tensors)


def test_a_norm_may_have_the_name_of_fp8_scales(tmp_path):
    tensors = {"a.scale": e.reals("f2", 8), "b.scale": e.reals("f2", 1), "b.weight": e.reals("f2", 4, 8)}
    assert set(ao.load(e.write(tmp_path, tensors, e.fp8().config()))) == set(tensors)


def test_parts_in_different_shards(tmp_path, refused):
    sample = e.gptq(index=e.shuffled(96, 32))
    homes = {name: f"{name}.safetensors" for name in sample.tensors()}
    for name, x in sample.tensors().items():
        save_file({name: np.ascontiguousarray(x)}, tmp_path / homes[name])
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    (tmp_path / "config.json").write_text(json.dumps(sample.config()))
    e.assert_values(ao.load(tmp_path)["m.weight"], sample.want)
    refused(tmp_path / "m.qweight.safetensors", "lacks the tensor 'm.qzeros'.*load the folder")


@pytest.mark.parametrize("sample", [e.gptq(), e.awq(), e.mlx(), e.hqq(3), e.bnb4(nested=5)])
def test_unaligned_parts(tmp_path, sample):
    path = sample.write(tmp_path) / "model.safetensors"
    data = path.read_bytes()
    length = int.from_bytes(data[:8], "little")
    path.write_bytes((length + 1).to_bytes(8, "little") + data[8 : 8 + length] + b" " + data[8 + length :])
    e.assert_values(ao.load(path)["m.weight"], sample.want)


@pytest.fixture
def act_order(tmp_path):
    sample = e.gptq(index=e.shuffled(96, 32))
    e.write(tmp_path, sample.tensors() | {"m.bias": e.reals("f2", 32)}, sample.config())
    return sample


def test_product(tmp_path, act_order):
    x = e.reals("f4", 3, 96)
    np.testing.assert_allclose(
        x @ ao.load(tmp_path)["m.weight"].mT, x @ act_order.want.T, rtol=1e-5, atol=1e-3
    )


def test_inspect_and_repr(tmp_path, act_order, capsys):
    assert "2 tensors" in repr(ao.load(tmp_path))
    assert "1 gptq" in repr(ao.load(tmp_path))
    main(["inspect", str(tmp_path), "--json"])
    (row,) = (row for row in json.loads(capsys.readouterr().out)["tensors"] if row["name"] == "m.weight")
    nbytes = sum(x.nbytes for x in act_order.parts.values())
    assert (row["format"], row["shape"], row["bytes"]) == ("gptq", [32, 96], nbytes)


def test_save(tmp_path, act_order):
    ao.save(tmp_path / "saved.safetensors", ao.load(tmp_path))
    saved = ao.load(tmp_path / "saved.safetensors")
    assert set(saved) == {"m.weight", "m.bias"}
    assert (saved["m.weight"].format, saved["m.weight"].dtype) == ("gptq", np.float16)
    e.assert_values(saved["m.weight"], act_order.want)
    with pytest.raises(ao.FormatError, match="gptq, which GGUF has no type for"):
        ao.save(tmp_path / "saved.gguf", ao.load(tmp_path))


@pytest.mark.parametrize("suffix", ["gguf", "safetensors"])
def test_quantize_command(tmp_path, act_order, suffix):
    target = tmp_path / f"out.{suffix}"
    assert not main(["quantize", str(tmp_path), str(target), "--format", "q8_0"])
    q = ao.load(target)["m.weight"]
    assert q.format == "q8_0"
    assert np.linalg.norm(ao.dequantize(q) - act_order.want) < 0.01 * np.linalg.norm(act_order.want)


def test_quantize_command_keeps_a_module(tmp_path, act_order):
    target = tmp_path / "out.safetensors"
    assert not main(["quantize", str(tmp_path), str(target), "--format", "q8_0", "--tensor", "m.*=keep"])
    e.assert_values(ao.load(target)["m.weight"], act_order.want)
