"""Between text and tokens: a model's vocabulary, its chat template, and the tokens that end a reply."""

import json
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import jinja2.sandbox
import tokenizers

import vocabulary

# GGUF files often name only one of the tokens that end a turn.
END_MARKS = ("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>")


@dataclass(frozen=True)
class Tokenizer:
    codec: tokenizers.Tokenizer
    template: str | None
    marks: Mapping[str, str]  # The template's `bos_token` and `eos_token`.
    stops: frozenset[int]
    first: int | None = None  # Begins every prompt, where neither the codec nor the template adds it.

    def encode(self, prompt: str, *, chat: bool) -> list[int]:
        """With `chat`, the prompt is a user's turn. A model with no template just continues the text."""
        if chat and self.template:
            ids = self.codec.encode(self._render(self.template, prompt), add_special_tokens=False).ids
        else:
            ids = self.codec.encode(prompt).ids
        return [*ids] if self.first is None or ids[:1] == [self.first] else [self.first, *ids]

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        """The text in pieces, each as soon as its characters are whole."""
        # A decoder may strip the space that begins a text, so each piece is decoded behind a letter.
        lead = self.codec.encode("a", add_special_tokens=False).ids
        skip = len(self.codec.decode(lead))
        pending, piece = [], ""
        for token in tokens:
            pending.append(token)
            piece = self.codec.decode(lead + pending)[skip:]
            if not piece.endswith("\N{REPLACEMENT CHARACTER}"):
                yield piece
                pending.clear()
        if pending:
            yield piece

    def _render(self, template: str, prompt: str) -> str:
        """A template is code from whoever made the model, so it runs in a sandbox."""
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        try:
            return sandbox.from_string(template).render(
                messages=[{"role": "user", "content": prompt}],
                add_generation_prompt=True,
                raise_exception=_raise,
                strftime_now=time.strftime,
                **self.marks,
            )
        except Exception as error:  # Its expressions can raise anything.
            raise ValueError(f"the chat template failed ({error}); --raw does without it") from None


def from_gguf(metadata: Mapping[str, Any]) -> Tokenizer:
    codec = vocabulary.from_gguf(metadata)
    ids = {kind: metadata.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("bos", "eos", "eot", "eom")}
    if metadata["tokenizer.ggml.model"] == "llama":  # SentencePiece's defaults.
        ids |= {kind: id for kind, id in (("bos", 1), ("eos", 2)) if ids[kind] is None}
    marks = {f"{kind}_token": codec.id_to_token(id) or "" for kind, id in ids.items() if id is not None}
    stops = (ids["eos"], ids["eot"], ids["eom"], *map(codec.token_to_id, END_MARKS))
    return Tokenizer(
        codec,
        template=metadata.get("tokenizer.chat_template"),
        marks=marks,
        stops=frozenset(id for id in stops if id is not None),
        first=ids["bos"] if vocabulary.adds_bos(metadata) else None,
    )


def from_folder(folder: Path) -> Tokenizer:
    codec = tokenizers.Tokenizer.from_buffer((folder / "tokenizer.json").read_bytes())
    codec.no_truncation()
    codec.no_padding()
    settings = _optional_json(folder / "tokenizer_config.json")
    marks = {
        name: mark if isinstance(mark, str) else mark["content"]
        for name in ("bos_token", "eos_token")
        if (mark := settings.get(name))
    }

    template = settings.get("chat_template")
    if (file := folder / "chat_template.jinja").exists():
        template = file.read_text(encoding="utf-8")
    elif isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}["default"]

    stops = [codec.token_to_id(marks["eos_token"])] if "eos_token" in marks else []
    for name in ("config.json", "generation_config.json"):
        ids = _optional_json(folder / name).get("eos_token_id")
        stops += ids if isinstance(ids, list) else [ids]
    return Tokenizer(codec, template, marks, frozenset(id for id in stops if id is not None))


def _optional_json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else {}


def _raise(message: str) -> NoReturn:
    raise ValueError(message)
