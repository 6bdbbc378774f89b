"""A decoder's `Config`, from config.json or GGUF metadata. What the decoder cannot compute is refused."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from llama import Array, Config

ARCHITECTURES = ("llama", "qwen2")  # Qwen2 is Llama with biases on q, k and v.


def from_json(config: Mapping[str, Any]) -> Config:
    _require(config, "model_type", *ARCHITECTURES)
    _require(config, "hidden_act", "silu", None)
    _require(config, "use_sliding_window", False, None)
    _require(config, "rope_interleaved", False, None)
    rope = {**config, **(config.get("rope_scaling") or config.get("rope_parameters") or {})}
    kind = "rope_type" if "rope_type" in rope else "type"
    _require(rope, kind, "default", "llama3", None)
    _require(rope, "partial_rotary_factor", 1, None)

    heads = config["num_attention_heads"]
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    frequencies = _frequencies(rope.get("rope_theta", 10_000), head_dim)
    if rope.get(kind) == "llama3":
        # Pairs that turn often within the original context keep their speed, and the slow ones are slowed.
        turns = frequencies * rope["original_max_position_embeddings"] / (2 * np.pi)
        band = rope["low_freq_factor"], rope["high_freq_factor"]
        frequencies *= np.interp(turns, band, (1 / rope["factor"], 1))
    return Config(
        layers=config["num_hidden_layers"],
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_dim=head_dim,
        context=config["max_position_embeddings"],
        eps=config.get("rms_norm_eps", 1e-6),
        frequencies=tuple(frequencies.tolist()),
        adjacent_pairs=False,
    )


def from_gguf(metadata: Mapping[str, Any], rope_divisors: Array | None) -> Config:
    """`rope_divisors` is the tensor `rope_freqs.weight`, in which GGUF holds Llama 3's scaling."""
    _require(metadata, "general.architecture", *ARCHITECTURES)
    name = metadata["general.architecture"]
    heads = metadata[f"{name}.attention.head_count"]
    head_dim = metadata.get(f"{name}.attention.key_length") or metadata[f"{name}.embedding_length"] // heads
    _require(metadata, f"{name}.attention.value_length", head_dim, None)
    _require(metadata, f"{name}.attention.sliding_window", 0, None)
    _require(metadata, f"{name}.expert_count", 0, None)
    _require(metadata, f"{name}.rope.dimension_count", head_dim, None)
    _require(metadata, f"{name}.rope.scaling.type", "none", None)
    _require(metadata, f"{name}.rope.scaling.factor", 1, 0, None)
    _require(metadata, f"{name}.rope.scale_linear", 1, 0, None)

    frequencies = _frequencies(metadata.get(f"{name}.rope.freq_base", 10_000), head_dim)
    if rope_divisors is not None:
        frequencies /= rope_divisors
    return Config(
        layers=metadata[f"{name}.block_count"],
        heads=heads,
        kv_heads=metadata.get(f"{name}.attention.head_count_kv", heads),
        head_dim=head_dim,
        context=metadata[f"{name}.context_length"],
        eps=metadata[f"{name}.attention.layer_norm_rms_epsilon"],
        frequencies=tuple(frequencies.tolist()),
        adjacent_pairs=name == "llama",  # llama.cpp's converter reorders the rows of Llama's q and k.
    )


def _frequencies(theta: float, head_dim: int) -> Array:
    return float(theta) ** (-np.arange(0, head_dim, 2) / head_dim)


def _require(settings: Mapping[str, Any], key: str, *allowed: object) -> None:
    """None among `allowed` stands for a key that is left out."""
    if settings.get(key) not in allowed:
        choices = " or ".join(repr(value) for value in allowed if value is not None)
        raise ValueError(f"{key} = {settings.get(key)!r} is not supported, only {choices}")
