"""From a hub id, a folder or a GGUF file to a decoder and its tokenizer."""

import json
import re
from collections.abc import Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np

import arrayops as ao
import configs
import tokenizer
from llama import Array, Config, Layer, Linear, Llama, Namespace, Weights

# Repositories often carry the same weights again for other runtimes.
HUB_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "model.safetensors",
    "model.safetensors.index.json",
    "model-*.safetensors",
]

# The parts of a tensor's name in a Hugging Face checkpoint, by their names in GGUF.
HUB_NAMES = {
    "token_embd": "model.embed_tokens",
    "blk": "model.layers",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "output_norm": "model.norm",
    "output": "lm_head",
}


def load(model: str, xp: Namespace, format: str | None, precision: str) -> tuple[Llama, tokenizer.Tokenizer]:
    """Dense matrices are quantized to `format`, or with None widened to float32. Quantized ones are kept."""
    path = locate(model)
    tensors = ao.load(path)
    try:
        if "general.architecture" in tensors.metadata:
            config = configs.from_gguf(tensors.metadata, tensors.get("rope_freqs.weight"))
            text = tokenizer.from_gguf(tensors.metadata)
            names, tied = {}, "output.weight" not in tensors
        else:
            folder = path if path.is_dir() else path.parent
            settings = json.loads((folder / "config.json").read_bytes())
            config = configs.from_json(settings)
            text = tokenizer.from_folder(folder)
            names, tied = HUB_NAMES, settings.get("tie_word_embeddings", False)
        return Llama(xp, config, _weights(_Reader(tensors, names, xp, format), config, tied), precision), text
    except KeyError as error:
        raise ValueError(f"{model} lacks {error}") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"{model} has a damaged JSON file: {error}") from None


def locate(model: str) -> Path:
    path = Path(model).expanduser()
    if path.exists():
        return path
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", model) or path.suffix in (".gguf", ".safetensors"):
        raise FileNotFoundError(f"{model} is not a file, a folder or a hub id such as owner/name")
    try:
        return Path(huggingface_hub.snapshot_download(model, allow_patterns=HUB_FILES))
    except OSError as error:
        raise OSError(f"{model} is not a file or a folder, and downloading it failed: {error}") from None


class _Reader:
    """Reads tensors by their GGUF names, prepares them on the host, and moves them to the back end."""

    def __init__(
        self,
        tensors: Mapping[str, Any],
        names: Mapping[str, str],
        xp: Namespace,
        format: str | None,
    ) -> None:
        self.tensors, self.names = tensors, names
        self.xp, self.format = xp, format
        self.unused = {name for name in tensors if not name.endswith(("rope_freqs.weight", ".inv_freq"))}

    def __contains__(self, name: str) -> bool:
        return self._stored_name(name) in self.tensors

    def array(self, name: str) -> Array:
        return self._move(self._read(f"{name}.weight"))

    def linear(self, name: str) -> Linear:
        (linear,) = self.side_by_side(name)
        return linear

    def side_by_side(self, *names: str) -> tuple[Linear, ...]:
        """Neighbours of one format are joined into one product. Real files mix formats within a layer."""
        parts = [
            (self._read(f"{name}.weight"), self._read(f"{name}.bias") if f"{name}.bias" in self else None)
            for name in names
        ]
        runs = []
        for _, run in groupby(parts, lambda part: (getattr(part[0], "format", None), part[1] is None)):
            weights, biases = zip(*run, strict=True)
            bias = None if biases[0] is None else self._move(ao.concat(biases))
            runs.append(Linear(self._move(ao.concat(weights)).mT, bias))
        return tuple(runs)

    def _stored_name(self, name: str) -> str:
        return ".".join(self.names.get(part, part) for part in name.split("."))

    def _read(self, name: str) -> Array:
        name = self._stored_name(name)
        self.unused.discard(name)
        x = self.tensors[name]
        if isinstance(x, ao.QuantizedArray):
            return x
        x = ao.dequantize(x, dtype=np.float32)
        return ao.quantize(x, self.format) if self.format and x.ndim == 2 else x

    def _move(self, x: Array) -> Array:
        return ao.to_device(x, xp=self.xp)


def _weights(weights: _Reader, config: Config, tied: bool) -> Weights:
    layers = tuple(
        Layer(
            attention_norm=weights.array(f"blk.{i}.attn_norm"),
            qkv=weights.side_by_side(f"blk.{i}.attn_q", f"blk.{i}.attn_k", f"blk.{i}.attn_v"),
            output=weights.linear(f"blk.{i}.attn_output"),
            mlp_norm=weights.array(f"blk.{i}.ffn_norm"),
            gate_up=weights.side_by_side(f"blk.{i}.ffn_gate", f"blk.{i}.ffn_up"),
            down=weights.linear(f"blk.{i}.ffn_down"),
        )
        for i in range(config.layers)
    )
    embedding, norm = weights.array("token_embd"), weights.array("output_norm")
    shared = tied and "output.weight" not in weights
    head = Linear(embedding.mT, None) if shared else weights.linear("output")
    if weights.unused:  # The model computes something more, and would give wrong text without it.
        raise ValueError(f"the tensor {min(weights.unused)!r} is not supported")
    return Weights(embedding, layers, norm, head)
