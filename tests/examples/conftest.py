"""A tiny random Llama that can write itself in both containers, and compute its own logits in float64."""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import safetensors.numpy
import tokenizers

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))

LAYERS, WIDTH, HIDDEN, HEADS, KV_HEADS, HEAD_DIM, THETA, EPS = 2, 64, 96, 6, 2, 16, 500.0, 1e-5
# With these, some pairs keep their speed, some are slowed in full, and one lies between.
SCALING = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 40}
TOKENS = ["<start>", "<stop>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "hi", "Ġhi"]
MERGES = [("h", "i"), ("Ġ", "hi")]
TEMPLATE = "{{ bos_token }}{{ messages[0].content }}{% if add_generation_prompt %}:{% endif %}"


class Tiny:
    def __init__(self, folder, *, model_type="llama", tied=True, biases=(), scaling=None):
        """`biases` names projections, and `scaling` the key of config.json that holds Llama 3's."""
        self.folder, self.model_type, self.tied, self.scaling = folder, model_type, tied, scaling
        rng = np.random.default_rng(0)
        matrices = {"model.embed_tokens": (len(TOKENS), WIDTH)}
        norms = ["model.norm"]
        if not tied:
            matrices["lm_head"] = (len(TOKENS), WIDTH)
        for layer in (f"model.layers.{i}" for i in range(LAYERS)):
            norms += [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
            matrices |= {
                f"{layer}.self_attn.q_proj": (HEADS * HEAD_DIM, WIDTH),
                f"{layer}.self_attn.k_proj": (KV_HEADS * HEAD_DIM, WIDTH),
                f"{layer}.self_attn.v_proj": (KV_HEADS * HEAD_DIM, WIDTH),
                f"{layer}.self_attn.o_proj": (WIDTH, HEADS * HEAD_DIM),
                f"{layer}.mlp.gate_proj": (HIDDEN, WIDTH),
                f"{layer}.mlp.up_proj": (HIDDEN, WIDTH),
                f"{layer}.mlp.down_proj": (WIDTH, HIDDEN),
            }
        weights = {f"{name}.weight": rng.uniform(0.5, 1.5, WIDTH) for name in norms}
        for name, (n, k) in matrices.items():
            weights[f"{name}.weight"] = rng.normal(0, k**-0.5, (n, k))
            if name.endswith(tuple(f".{bias}_proj" for bias in biases)):
                weights[f"{name}.bias"] = rng.normal(0, 0.3, n)
        self.weights = {name: w.astype(np.float32) for name, w in weights.items()}

    def write_folder(self, **changes):
        config = {
            "model_type": self.model_type,
            "num_hidden_layers": LAYERS,
            "hidden_size": WIDTH,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "head_dim": HEAD_DIM,
            "max_position_embeddings": 64,
            "rms_norm_eps": EPS,
            "tie_word_embeddings": self.tied,
            "eos_token_id": 1,
        }
        if self.scaling:
            config[self.scaling] = {"rope_type": "llama3", **SCALING}
        config.get("rope_parameters", config)["rope_theta"] = THETA
        (self.folder / "config.json").write_text(json.dumps(config | changes))
        settings = {"bos_token": "<start>", "eos_token": {"content": "<stop>"}, "chat_template": TEMPLATE}
        (self.folder / "tokenizer_config.json").write_text(json.dumps(settings))
        codec = tokenizers.Tokenizer(tokenizers.models.BPE({t: i for i, t in enumerate(TOKENS)}, MERGES))
        codec.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        codec.decoder = tokenizers.decoders.ByteLevel()
        codec.add_special_tokens(TOKENS[:2])
        codec.save(str(self.folder / "tokenizer.json"))
        safetensors.numpy.save_file(self.weights, self.folder / "model.safetensors")
        return str(self.folder)

    def write_gguf(self, format_of=lambda name: "F32", setup=lambda writer: None):
        path = self.folder / "tiny.gguf"
        writer = gguf.GGUFWriter(path, self.model_type)
        writer.add_block_count(LAYERS)
        writer.add_embedding_length(WIDTH)
        writer.add_head_count(HEADS)
        writer.add_head_count_kv(KV_HEADS)
        writer.add_key_length(HEAD_DIM)
        writer.add_context_length(64)
        writer.add_layer_norm_rms_eps(EPS)
        writer.add_rope_freq_base(THETA)
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("gpt-2")
        writer.add_token_list(TOKENS)
        writer.add_token_types([3, 3] + [1] * (len(TOKENS) - 2))
        writer.add_token_merges([" ".join(merge) for merge in MERGES])
        writer.add_bos_token_id(0)
        writer.add_eos_token_id(1)
        writer.add_chat_template(TEMPLATE)
        setup(writer)
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, LAYERS)
        for name, w in self.weights.items():
            if self.model_type == "llama" and ("q_proj" in name or "k_proj" in name):
                w = w[np.arange(len(w)).reshape(-1, 2, HEAD_DIM // 2).mT.ravel()]
            kind = gguf.GGMLQuantizationType[format_of(name) if w.ndim == 2 else "F32"]
            stored = names.get_name(name, (".weight", ".bias"))
            writer.add_tensor(stored, gguf.quantize(w, kind), raw_dtype=kind)
        if self.scaling:
            writer.add_tensor(
                "rope_freqs.weight", np.float32([self.slowing(i) for i in range(HEAD_DIM // 2)])
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return str(path)

    def slowing(self, pair):
        factor, low, high, context = SCALING.values()
        wavelength = 2 * np.pi * THETA ** (2 * pair / HEAD_DIM)
        if not self.scaling or wavelength < context / high:
            return 1
        if wavelength > context / low:
            return factor
        blend = (context / wavelength - low) / (high - low)
        return 1 / ((1 - blend) / factor + blend)

    def logits(self, tokens, format_of=lambda name: "F32"):
        """For every position, a head at a time, with rotation as a complex product."""
        w = {}
        for name, values in self.weights.items():
            kind = gguf.GGMLQuantizationType[format_of(name) if values.ndim == 2 else "F32"]
            w[name] = gguf.dequantize(gguf.quantize(values, kind), kind).astype(np.float64)
        count, half = len(tokens), HEAD_DIM // 2
        speeds = [THETA ** (-pair / half) / self.slowing(pair) for pair in range(half)]
        turn = np.exp(1j * np.outer(range(count), speeds))

        def linear(x, name):
            return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

        def norm(x, name):
            return x / np.sqrt((x**2).mean(-1, keepdims=True) + EPS) * w[f"{name}.weight"]

        def rotated(x):
            return (x[:, :half] + 1j * x[:, half:]) * turn

        x = w["model.embed_tokens.weight"][tokens]
        for layer in (f"model.layers.{i}" for i in range(LAYERS)):
            h = norm(x, f"{layer}.input_layernorm")
            q, k, v = (linear(h, f"{layer}.self_attn.{p}_proj").reshape(count, -1, HEAD_DIM) for p in "qkv")
            heads = []
            for head in range(HEADS):
                shared = head * KV_HEADS // HEADS
                scores = (rotated(q[:, head]) @ rotated(k[:, shared]).conj().T).real / np.sqrt(HEAD_DIM)
                odds = np.tril(np.exp(scores))
                heads.append(odds / odds.sum(-1, keepdims=True) @ v[:, shared])
            x = x + linear(np.hstack(heads), f"{layer}.self_attn.o_proj")
            h = norm(x, f"{layer}.post_attention_layernorm")
            gate, up = linear(h, f"{layer}.mlp.gate_proj"), linear(h, f"{layer}.mlp.up_proj")
            x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
        return linear(norm(x, "model.norm"), "model.embed_tokens" if self.tied else "lm_head")


@pytest.fixture
def make_tiny(tmp_path):
    return lambda **options: Tiny(tmp_path, **options)


@pytest.fixture
def tiny(make_tiny):
    return make_tiny(tied=False)
