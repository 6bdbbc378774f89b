"""A `tokenizers.Tokenizer` from the metadata of a GGUF file."""

from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

UNKNOWN, CONTROL, USER_DEFINED = 2, 3, 4  # Values of `tokenizer.ggml.token_type`.
SPACE = "▁"  # SentencePiece's sign for one.

_CONTRACTION = "'(?:s|t|re|ve|m|ll|d)"
_GPT2 = rf"{_CONTRACTION}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|\s+(?!\S)"


def _words(number: str) -> str:
    word, signs = r"[^\r\n\p{L}\p{N}]?\p{L}+", r" ?[^\s\p{L}\p{N}]+[\r\n]*"
    return rf"(?i:{_CONTRACTION})|{word}|{number}|{signs}|\s*[\r\n]+|\s+(?!\S)|\s+"


# A file only names the rule that cuts text into words. Each pattern cuts the pieces of the one before.
LLAMA3 = ("llama-bpe", "llama3", "llama-v3", "falcon3")
RULES = {
    "default": (r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"),
    "gpt-2": (_GPT2,),
    "smollm": (r"\p{N}", _GPT2),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), (_words(r"\p{N}"),)),
    **dict.fromkeys(LLAMA3, (_words(r"\p{N}{1,3}"),)),
}


def from_gguf(metadata: Mapping[str, Any]) -> Tokenizer:
    kind = metadata["tokenizer.ggml.model"]
    if kind not in ("gpt2", "llama"):
        raise ValueError(f"tokenizer.ggml.model = {kind!r} is not supported, only 'gpt2' or 'llama'")
    tokens = metadata["tokenizer.ggml.tokens"]
    ids = {token: id for id, token in enumerate(tokens)}
    codec = _byte_level(metadata, ids) if kind == "gpt2" else _sentencepiece(metadata, ids)
    codec.add_tokens(
        [
            AddedToken(tokens[id], normalized=False, special=role != USER_DEFINED)
            for id, role in enumerate(metadata.get("tokenizer.ggml.token_type", ()))
            if role in (UNKNOWN, CONTROL, USER_DEFINED)
        ]
    )
    return codec


def adds_bos(metadata: Mapping[str, Any]) -> bool:
    usually = metadata["tokenizer.ggml.model"] == "llama" or metadata.get("tokenizer.ggml.pre") in LLAMA3
    return bool(metadata.get("tokenizer.ggml.add_bos_token", usually))


def _byte_level(metadata: Mapping[str, Any], ids: dict[str, int]) -> Tokenizer:
    rule = metadata.get("tokenizer.ggml.pre", "default")
    if rule not in RULES:
        raise ValueError(f"tokenizer.ggml.pre = {rule!r} is not supported, only {', '.join(RULES)}")
    pairs = (merge.partition(" ") for merge in metadata["tokenizer.ggml.merges"])
    merges = [
        (left, right) for left, _, right in pairs if left in ids and right in ids and left + right in ids
    ]
    codec = Tokenizer(models.BPE(ids, merges, ignore_merges=rule in LLAMA3))
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in RULES[rule]]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    codec.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_bytes])
    codec.decoder = decoders.ByteLevel()
    return codec


def _sentencepiece(metadata: Mapping[str, Any], ids: dict[str, int]) -> Tokenizer:
    """SentencePiece joins the two neighbours that make the best-scoring token: BPE, with merges by score."""
    scores = metadata["tokenizer.ggml.scores"]
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ids, key=lambda token: -scores[ids[token]])
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
    codec = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    prefix = [normalizers.Prepend(SPACE)] if metadata.get("tokenizer.ggml.add_space_prefix", True) else []
    codec.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
    codec.decoder = decoders.Sequence([decoders.Replace(SPACE, " "), decoders.ByteFallback()])
    return codec
