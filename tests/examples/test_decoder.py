import array_api_strict
import numpy as np
import pytest

import checkpoint
import generate

TOKENS = np.random.default_rng(1).integers(0, 260, 11).tolist()
VARIANTS = {
    "tied": {},
    "untied": {"tied": False},
    "qwen2": {"model_type": "qwen2", "biases": "qkv"},
    "all biases": {"biases": [*"qkvo", "gate", "up", "down"]},
    "one bias": {"biases": "k"},
    "rope_scaling": {"scaling": "rope_scaling"},
    "rope_parameters": {"scaling": "rope_parameters"},
}


@pytest.fixture(params=[np, array_api_strict], ids=lambda xp: xp.__name__)
def xp(request):
    return request.param


def check(model, expected, tolerance=2e-5):
    """In one pass, a token at a time, and in runs that follow a cache."""
    count = len(TOKENS)
    for stops in ([count], range(1, count + 1), [4, 5, count]):
        cache = model.empty_cache(count)
        for stop in stops:
            logits, cache = model(TOKENS[cache.length : stop], cache)
            assert logits.__array_namespace__() is model.xp
            np.testing.assert_allclose(np.from_dlpack(logits), expected[stop - 1], rtol=0, atol=tolerance)


@pytest.mark.parametrize("container", ["write_folder", "write_gguf"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_dense_logits(make_tiny, xp, variant, container):
    tiny = make_tiny(**VARIANTS[variant])
    model, _ = checkpoint.load(getattr(tiny, container)(), xp, None, "full")
    check(model, tiny.logits(TOKENS))


def test_quantizing_on_load(make_tiny, xp):
    tiny = make_tiny(biases="qkv")
    model, _ = checkpoint.load(tiny.write_folder(), xp, "q8_0", "full")
    assert model.weights.layers[0].qkv[0].weight.format == "q8_0"
    check(model, tiny.logits(TOKENS, lambda name: "Q8_0"))


def test_a_file_that_mixes_formats(make_tiny, xp):
    def format_of(name):
        return (
            "Q4_0"
            if "0.self_attn.k" in name or "1.self_attn.v" in name
            else "F16"
            if "up" in name
            else "Q8_0"
        )

    tiny = make_tiny(biases="qkv")
    model, _ = checkpoint.load(tiny.write_gguf(format_of), xp, None, "full")
    check(model, tiny.logits(TOKENS, format_of))


def test_a_jitted_step_gives_the_same_logits(make_tiny):
    tiny = make_tiny(biases="qkv")
    model, _ = checkpoint.load(tiny.write_folder(), pytest.importorskip("jax.numpy"), "q8_0", "full")
    check(model, tiny.logits(TOKENS, lambda name: "Q8_0"))


def test_int8_precision_stays_close(tiny):
    model, _ = checkpoint.load(tiny.write_folder(), np, "q8_0", "int8")
    check(model, tiny.logits(TOKENS, lambda name: "Q8_0"), tolerance=0.15)


def test_greedy_decoding_after_a_prompt_in_chunks(tiny, xp, monkeypatch):
    monkeypatch.setattr(generate, "CHUNK", 4)
    model, _ = checkpoint.load(tiny.write_folder(), xp, None, "full")
    expected = []
    for _ in range(5):
        expected.append(int(tiny.logits(TOKENS + expected)[-1].argmax()))
    assert list(generate.generate(model, TOKENS, 5, set())) == expected
    assert list(generate.generate(model, TOKENS, 5, {expected[0]})) == expected[:1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma"}, "model_type = 'gemma'"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "type = 'linear'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type = 'yarn'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"num_hidden_layers": 1}, r"tensor 'model\.layers\.1\."),
        ({"num_hidden_layers": 3}, r"lacks 'model\.layers\.2\."),
    ],
)
def test_refused_configs(tiny, changes, message):
    with pytest.raises(ValueError, match=message):
        checkpoint.load(tiny.write_folder(**changes), np, None, "full")


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        (lambda writer: writer.add_expert_count(8), "expert_count = 8"),
        (lambda writer: writer.add_rope_dimension_count(8), "dimension_count = 8"),
        (lambda writer: writer.add_string("llama.rope.scaling.type", "yarn"), "'yarn'"),
        (lambda writer: writer.add_tensor("blk.0.attn_q_norm.weight", np.ones(4, "f4")), "attn_q_norm"),
    ],
)
def test_refused_gguf_options(tiny, setup, message):
    with pytest.raises(ValueError, match=message):
        checkpoint.load(tiny.write_gguf(setup=setup), np, None, "full")


def test_refused_gguf_architecture(make_tiny):
    with pytest.raises(ValueError, match="architecture = 'gemma'"):
        checkpoint.load(make_tiny(model_type="gemma").write_gguf(), np, None, "full")
