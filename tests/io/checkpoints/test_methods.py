"""Every decoding rule, against the makers' files and against plain encoders."""

from pathlib import Path

import numpy as np
import pytest

import arrayops as ao
from arrayops._io.checkpoints import bits
from tests.io.checkpoints import encoders as e

SAMPLES = Path(__file__).parents[4] / "shared" / "checkpoints"
UNEVEN = np.repeat([2, 0, 1], [48, 16, 32])

CASES = {
    **{f"gptq {b} bits": e.gptq(b) for b in (2, 3, 4, 8)},
    **{f"gptq {b} bits, v2": e.gptq(b, v2=True) for b in (2, 3, 4, 8)},
    **{f"gptq {b} bits, act-order": e.gptq(b, index=e.shuffled(96, 32)) for b in (2, 3, 4, 8)},
    "gptq symmetric": e.gptq(sym=True),
    "gptq symmetric in name only": e.gptq().set(sym=True),
    "gptq one group": e.gptq(group=-1),
    "gptq short last group": e.gptq(shape=(32, 72)),
    "gptq short last group, act-order": e.gptq(shape=(32, 72), index=e.shuffled(72, 32)),
    "gptq part of a word": e.gptq(shape=(13, 75), index=e.shuffled(75, 32)),
    "gptq 3 bits, part of a word": e.gptq(3, shape=(13, 75), index=e.shuffled(75, 32)),
    "gptq uneven groups": e.gptq(index=UNEVEN),
    "gptq unused group": e.gptq(index=np.repeat([0, 2], [32, 64])),
    "gptq undeclared act-order": e.gptq(index=e.shuffled(96, 32)).set(desc_act=False),
    "gptq no g_idx": e.gptq(shape=(32, 72)).put({"g_idx": None}),
    "gptq one group, act-order, no g_idx": e.gptq(group=-1).put({"g_idx": None}).set(desc_act=True),
    "awq": e.awq().set(version="GEMM"),
    "awq symmetric": e.awq(zero_point=False),
    "awq one group": e.awq(-1),
    "awq short last group": e.awq(shape=(8, 75)),
    "bnb nf4": e.bnb4(),
    "bnb fp4": e.bnb4("fp4"),
    "bnb double": e.bnb4(nested=5),
    "bnb blocks across rows": e.bnb4(shape=(5, 96), nested=3),
    "bnb odd rows": e.bnb4(shape=(5, 33)),
    "bnb one short block": e.bnb4(shape=(3, 32), block=2**60),
    "bnb bfloat16 storage": e.bnb4(storage="bfloat16"),
    "bnb stack": e.bnb4(shape=(2, 3, 96)),
    "bnb int8": e.bnb8(),
    "bnb int8, no weight_format": e.bnb8().put({"weight_format": None}),
    **{f"ct {b} bits": e.ct_integers(b, symmetric=False) for b in (2, 3, 4, 8)},
    "ct symmetric": e.ct_integers(),
    "ct padded rows": e.ct_integers(shape=(13, 75), symmetric=False),
    "ct channel": e.ct_integers(8, (1, 96)),
    "ct tensor, asymmetric": e.ct_integers(4, (13, 96), symmetric=False),
    "ct act-order": e.ct_integers(symmetric=False, index=e.shuffled(96, 32)),
    "ct unfilled index": e.ct_integers().put({"weight_g_idx": np.full(96, -1, np.int32)}),
    "ct stored zeros": e.ct_integers().put({"weight_zero_point": np.zeros((13, 3), np.int8)}),
    "ct int8": e.ct_integers(8, (1, 96), packed=False),
    "ct int8 asymmetric": e.ct_integers(8, packed=False, symmetric=False),
    "ct int8 act-order": e.ct_integers(8, packed=False, symmetric=False, index=UNEVEN),
    "ct int4 in bytes": e.ct_integers(4, (1, 96), packed=False),
    "ct fp8 short tiles": e.ct_fp8(),
    "ct fp8 channel": e.ct_fp8((1, 70)),
    "ct fp8 tensor, naive": e.ct_fp8((10, 70), format="naive-quantized"),
    **{f"ct {name}": e.ct_small_floats(name) for name in ("nvfp4", "mxfp4", "mxfp8")},
    "fp8 short tiles": e.fp8(),
    "fp8 one tile": e.fp8((128, 128)),
    "fp8 exponents": e.fp8(exponents=True),
    "fp8 stack": e.fp8(shape=(3, 10, 70)),
    "fp8 tensor": e.fp8((10, 70), part="weight_scale", stored=()),
    "fp8 tensor, inverse": e.fp8((10, 70), stored=(1,)),
    "fp8 tensor, among blocks": e.fp8((10, 70), stored=()).set(weight_block_size=[4, 32]),
    **{f"fp8 {part}": e.fp8(part=part) for part in ("scale", "qscale_weight")},
    "fp8 channel": e.fp8((1, 70), part="weight_scale", stored=(10,)),
    **{f"mlx {b} bits": e.mlx(b) for b in (2, 3, 4, 5, 6, 8)},
    "mlx experts": e.mlx(shape=(3, 5, 96), dtype=e.BF16),
    **{f"mlx {mode}": e.mlx_small_floats(mode) for mode in ("mxfp4", "nvfp4", "mxfp8")},
    "mlx mxfp4 experts": e.mlx_small_floats(shape=(2, 5, 96)),
    **{f"hqq {b} bits": e.hqq(b) for b in (1, 2, 3, 4, 6, 8)},
    "hqq groups across rows": e.hqq(group=64),
    "hqq runs that end inside a byte": e.hqq(group=3, shape=(2, 9)),
    "hqq 3 bits, rows that end inside a byte": e.hqq(3, group=3, shape=(2, 9)),
    "hqq viewed as floats": e.hqq(as_float=True),
}


@pytest.mark.parametrize("case", CASES)
def test_values(tmp_path, case):
    sample = CASES[case]
    others = {
        "m.bias": e.reals("f2", 3),
        "m.input_scale": e.reals("f4", 1),
        "head.weight": e.reals("f2", 2, 3),
    }
    model = ao.load(e.write(tmp_path, sample.tensors() | others, sample.config()))
    assert set(model) == {"m.weight", *others}
    assert model["m.weight"].format == sample.format
    e.assert_values(model["m.weight"], sample.want)
    for name, want in others.items():
        np.testing.assert_array_equal(model[name], want, strict=True)


@pytest.mark.parametrize(
    "sample",
    [
        e.gptq(3, shape=(40, 200), index=e.shuffled(200, 32)),
        e.awq(shape=(24, 296)),
        e.bnb4(),
        e.hqq(3),
        e.hqq(4),
    ],
    ids=lambda sample: sample.format,
)
def test_many_slabs(tmp_path, monkeypatch, sample):
    monkeypatch.setattr(bits, "_SLAB", 100)
    e.assert_values(ao.load(sample.write(tmp_path))["m.weight"], sample.want)


@pytest.mark.parametrize("sample", [e.gptq(sym=True), e.awq(zero_point=False), e.ct_integers()])
def test_plain_modules_keep_no_zeros_and_no_permutation(tmp_path, sample):
    parts = ao.load(sample.write(tmp_path))["m.weight"].to_parts()
    assert parts.zeros is None
    assert parts.permutation is None


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="the sample checkpoints in ../shared are absent")
@pytest.mark.parametrize("name", sorted(path.parent.name for path in SAMPLES.glob("*/config.json")))
def test_makers_files(name):
    model = ao.load(SAMPLES / name)
    assert all(key.endswith((".weight", ".bias")) for key in model)
    with np.load(SAMPLES / name / "expected.npz") as expected:
        for key, want in expected.items():
            e.assert_values(model[key], want)
            assert model[key].dtype == model["model.norm.weight"].dtype
