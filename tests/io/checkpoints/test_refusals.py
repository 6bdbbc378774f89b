"""What is not supported, or does not add up, is refused by name."""

import contextlib
import copy
import json
import random

import ml_dtypes
import numpy as np
import pytest

import arrayops as ao
from tests.io.checkpoints import encoders as e

ACT_ORDER = e.shuffled(96, 32)
STATE = "weight.quant_state.bitsandbytes__nf4"
SAMPLES = {
    "gptq": e.gptq(index=ACT_ORDER).set(dynamic={"+:x": {"bits": 8}}),
    "awq": e.awq(),
    "nf4": e.bnb4(nested=5, storage="bfloat16"),
    "bnb int8": e.bnb8(),
    "ct packed": e.ct_integers(symmetric=False, index=ACT_ORDER),
    "ct int8": e.ct_integers(8, packed=False, symmetric=False),
    "ct fp8": e.ct_fp8(),
    "ct nvfp4": e.ct_small_floats(),
    "fp8": e.fp8(),
    "mlx": e.mlx().set(m={"bits": 4, "group_size": 32}),
    "mxfp4": e.mlx_small_floats(),
    "hqq": e.hqq(),
}
OPTIONAL = {"weight_format", "nbits", "view_as_float", "compute_dtype"}


def weights(sample, **changes):
    group = sample.settings["config_groups"]["group_0"]
    return sample.set(config_groups={"group_0": group | {"weights": group["weights"] | changes}})


def targets(*patterns):
    group = e.ct_fp8().settings["config_groups"]["group_0"]
    return e.ct_fp8().set(config_groups={pattern: group | {"targets": [pattern]} for pattern in patterns})


def last_byte(sample, part, value):
    x = sample.parts[part].copy()
    x.view(np.uint8).flat[-1] = value
    return sample.put({part: x})


@pytest.mark.parametrize(
    ("sample", "cause"),
    [
        (e.gptq().set(quant_method="aqlm"), "method 'aqlm'"),
        (e.gptq().set(checkpoint_format="marlin"), "'checkpoint_format' is 'marlin'"),
        (e.gptq().set(format="gptq_p"), "'format' is 'gptq_p'"),
        (e.gptq().set(format="gptq_v2"), "'format' is 'gptq_v2'"),
        (e.gptq().set(is_marlin_format=True), "is_marlin_format"),
        (e.gptq().set(rotation="hadamard"), "'rotation' is 'hadamard'"),
        (e.gptq().set(pack_dtype="int16"), "'pack_dtype' is 'int16'"),
        (e.gptq().set(bits=5), "'bits' is 5.*2 or 3 or 4 or 8"),
        (e.gptq().set(bits=None), "has no 'bits'"),
        (e.gptq().set(bits=8), "fit no 'bits'"),
        (e.gptq().set(group_size=64), "fit no 'bits' and 'group_size'"),
        (e.gptq().set(group_size=0), "'group_size' is 0"),
        (e.gptq().set(dynamic={"m": {"group_size": 40}}).put({"g_idx": None}), "fit more than one"),
        (e.gptq().put({"weight": e.reals("f2", 32, 96)}), "both codes and a tensor 'm.weight'"),
        (e.gptq().set(quant_method="awq", checkpoint_format=None), "'m.qzeros' of shape"),
        (e.gptq().set(quant_method="fp8"), "codes of gptq or awq, and its config is for fp8"),
        *((e.awq().set(version=name), f"'version' is '{name}'") for name in ("gemv", "gemv_fast", "marlin")),
        (e.awq().set(backend="llm-awq"), "llm-awq"),
        (e.awq().set(bits=8), "'bits' is 8"),
        (e.bnb4(quant_type="fp4"), "'quant_type' is 'fp4'"),
        (e.bnb4(blocksize=0), "'blocksize' is 0"),
        (e.bnb4(nested=5, nested_offset=float("nan")), "'nested_offset' is nan"),
        (e.bnb4().put({STATE: e.text("{")}), "not valid JSON"),
        (e.bnb4().put({STATE: e.text(" " * 70_000)}), "over the limit"),
        (e.bnb4()._replace(parts={"weight": np.zeros((8, 1), np.uint8)}), "uint8 codes"),
        (SAMPLES["nf4"]._replace(parts={"weight": np.zeros((8, 1), e.BF16)}), "codes of bitsandbytes"),
        (e.bnb8().put({"weight_format": np.uint8(2)}), "'weight_format' 2"),
        (e.ct_integers().set(format="marlin-24"), "'format' is 'marlin-24'"),
        (e.ct_integers().set(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (e.ct_integers().set(transform_config={"config_groups": {"R1": {}}}), "transform_config"),
        (weights(e.ct_integers(), strategy="attn_head"), "'strategy' is 'attn_head'"),
        (weights(e.ct_integers(), num_bits=8), "'m.weight_packed' of shape"),
        (e.ct_integers(3, shape=(4, 40)), "whether its 3-bit codes cross words"),
        (e.ct_integers().put({"weight_shape": np.array([13, -96])}), "must be positive"),
        (targets("re:x", "y"), "no group .* targets it"),
        (targets("re:(", "Linear"), "valid patterns"),
        (targets("re:(.*)*x", "Linear"), "repeat no parenthesized group"),
        (targets("re:" + ".*" * 9 + "x", "Linear"), "at most 8 repeats"),
        (e.fp8().set(expert_dtype="fp4"), "'expert_dtype' is 'fp4'"),
        (e.fp8(part="scale").put({"weight": np.zeros((10, 70), np.int8)}), "'m.weight' of type int8"),
        (e.fp8().set(fmt="e5m2"), "'fmt' is 'e5m2'"),
        (e.fp8().put({"weight": np.zeros((10, 70), ml_dtypes.float8_e5m2)}), "float8_e5m2"),
        (e.fp8().set(weight_block_size=[8, 32]), r"'m.weight_scale_inv' of shape \(3, 3\).*need \(2, 3\)"),
        (e.fp8().put({"weight_scale": e.reals("f4", 3, 3)}), "more than one set of scales"),
        (e.mlx().set(mode="novel"), "'mode' is 'novel'"),
        (e.mlx().set(bits=5), "not whole groups"),
        (e.mlx_small_floats("nvfp4").put({"global_scale": np.float32(2)}), "global_scale"),
        (e.hqq().put({"axis": np.int32(0)}), "'axis' is 0"),
        (e.hqq().put({"packing": e.text("4bit_32")}), "'packing' is '4bit_32'"),
        (e.hqq().put({"quant_zero": np.uint8(1)}), "quant_zero"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused_at_open(tmp_path, refused, sample, cause):
    refused(sample.write(tmp_path), cause)


@pytest.mark.parametrize(
    ("sample", "cause"),
    [
        *(
            (last_byte(s, "weight", nan), "FP8 code that is NaN")
            for s in (e.fp8(), e.ct_fp8())
            for nan in (127, 255)
        ),
        (last_byte(e.ct_small_floats(), "weight_scale", 127), "FP8 scale that is NaN"),
        (last_byte(e.ct_small_floats(), "weight_scale", 0xB0), "FP8 scale that is NaN or negative"),
        (last_byte(e.mlx_small_floats(), "scales", 255), "E8M0 scale that is NaN"),
        (last_byte(e.mlx_small_floats("mxfp8"), "scales", 255), "E8M0 scale that is NaN"),
        (e.ct_small_floats().put({"weight_global_scale": np.float32([0])}), "weight_global_scale"),
        (e.ct_fp8().put({"weight_zero_point": np.ones((3, 3), e.E4M3)}), "zero points for floating-point"),
        (last_byte(e.gptq(), "g_idx", 1), "group index outside 0 to 2"),
        (last_byte(e.gptq(), "g_idx", 255), "group index outside 0 to 2"),
        (e.bnb4().put({"weight.quant_map": np.full(16, np.inf, np.float32)}), "not finite"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused_on_reading(tmp_path, sample, cause):
    model = ao.load(sample.write(tmp_path))
    with pytest.raises(ao.FormatError, match=rf"model\.safetensors.*module 'm.*{cause}"):
        model["m.weight"]


@pytest.mark.parametrize("name", [name for name in SAMPLES if name not in ("nf4", "bnb int8", "hqq")])
def test_codes_without_a_config(tmp_path, refused, name):
    refused(e.write(tmp_path, SAMPLES[name].tensors(), None), "holds the codes of .*no config")


@pytest.mark.parametrize("name", SAMPLES)
def test_each_part_is_checked_at_open(tmp_path, refused, name):
    sample = SAMPLES[name]
    for part in sample.parts.keys() - OPTIONAL:
        x = np.atleast_1d(sample.parts[part])
        for damaged in (None, np.concatenate([x, x]), np.zeros(x.shape, np.complex64)):
            refused(sample.put({part: damaged}).write(tmp_path), "'m")


JUNK = [
    None,
    True,
    False,
    0,
    -1,
    1,
    2,
    3,
    4,
    8,
    16,
    33,
    2**62,
    10**30,
    4.0,
    float("nan"),
    "",
    "x",
    "group",
    "re:[",
]
JUNK += [[], [0, 0], [1, 1], [2**62, 2**62], [[]], {}, {"bits": []}, {"m": 1}]
DTYPES = ["u1", "i1", "i4", "u4", "i8", "f2", "f4", "f8", "?", e.BF16, e.E4M3]


def mutated_json(rng, value):
    value = copy.deepcopy(value)
    places, pending = [], [value]
    for item in pending:
        for key in item if isinstance(item, dict) else range(len(item)):
            places.append((item, key))
            pending += [item[key]] if isinstance(item[key], dict | list) else []
    item, key = rng.choice(places)
    item[key] = rng.choice(JUNK)
    return value


def mutated_tensor(rng, part, x):
    x = np.array(x, order="C")
    match rng.randrange(5):
        case 0 if part == STATE:
            return e.text(json.dumps(mutated_json(rng, json.loads(x.tobytes()))))
        case 1:
            return np.zeros(x.shape, rng.choice(DTYPES))
        case 2:
            return rng.choice([x.T, x[None], x.reshape(-1), x.reshape(-1, 1), x.reshape(-1)[0]])
        case 3:
            return np.zeros([rng.choice([0, 1, n // 2, n, n + 1]) for n in x.shape], x.dtype)
    data = bytearray(x.tobytes())
    for _ in range(rng.choice([1, 1, 20])):
        data[rng.randrange(len(data))] = rng.choice([0, 1, 127, 128, 255, rng.randrange(256)])
    return np.frombuffer(data, x.dtype).reshape(x.shape)


@pytest.mark.parametrize("name", SAMPLES)
def test_mutations_load_or_are_refused(tmp_path, name):
    rng = random.Random(name)
    for i in range(150):
        sample, config = SAMPLES[name], SAMPLES[name].config() | {"dtype": "float16"}
        if rng.random() < 0.5:
            config = mutated_json(rng, json.loads(json.dumps(config)))
        else:
            part = rng.choice(sorted(sample.parts))
            sample = sample.put({part: mutated_tensor(rng, part, sample.parts[part])})
        (folder := tmp_path / str(i)).mkdir()
        with contextlib.suppress(ao.FormatError):
            model = ao.load(e.write(folder, sample.tensors(), config))
            repr((model, dict(model)))
