"""Which format each tensor of a model gets."""

import math
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from arrayops._arrays import FLOATS
from arrayops._formats import FORMATS
from arrayops._io.safetensors_quantized import form_of, stored_shape
from arrayops._io.tensors import Form, Stored

KEEP = "keep"

# llama.cpp only multiplies by these or takes their rows. Many others, such as routers, positions and
# convolutions, must stay dense, and each new architecture adds to those.
_LLAMA_CPP_MATRICES = re.compile(
    r"(token_embd|output|blk\.\d+\.("
    r"attn_(q|k|v|qkv|output|q_a|q_b|kv_b)|ffn_(up|down|gate|gate_up)(_exps|_shexp)?|ssm_(in|out)"
    r"))\.weight"
)

# For rows that are not whole blocks of 256: the smallest format of 32 columns whose error is no larger.
# That of q5_1 is so only when it is searched for.
_NARROWER = {
    "q2_k": "iq4_nl",
    "q3_k": "iq4_nl",
    "iq4_xs": "iq4_nl",
    "q4_k": "q5_0",
    "q5_k": "q5_1",
    "q6_k": "q8_0",
}


class Choice(NamedTuple):
    """A format or `KEEP`, and the reason if that is not what was asked for."""

    format: str
    reason: str | None = None


class Policy(NamedTuple):
    """`rules` are patterns of names with their formats, and the last that matches wins."""

    format: str
    rules: Sequence[tuple[str, str]]
    whole_blocks: bool
    for_llama_cpp: bool

    def choose(self, tensor: Stored) -> Choice:
        named = [format for pattern, format in self.rules if fnmatchcase(tensor.name, pattern)]
        format, form = named[-1] if named else self.format, tensor.form
        is_vector = len(form.shape) < 2 or math.prod(form.shape[:-1]) < 2
        if format == KEEP or (format == form.type and form.kind != "dense") or (is_vector and not named):
            return Choice(KEEP)
        if is_vector:
            return Choice(KEEP, "it is a vector")
        if reason := self._obstacle(form, format):
            format = _NARROWER.get(format, format)
            if still := self._obstacle(form, format):
                return Choice(KEEP, still)
        if objection := None if named else self._objection(tensor, format):
            return Choice(KEEP, objection)
        return Choice(KEEP if format == form.type else format, reason)

    def _obstacle(self, form: Form, format: str) -> str | None:
        span = FORMATS[format].scheme.stored(form.shape[-1]).span
        known = FLOATS if form.kind == "dense" else FORMATS  # "int8" is a dtype and a format.
        if form.kind != "module" and not form.records and form.type not in known:
            return "that type cannot be quantized"
        if 0 in form.shape:
            return "it is empty"
        if self.whole_blocks and form.shape[-1] % span:
            return f"GGUF needs rows that are a multiple of {span} long, not {form.shape[-1]}"
        return None

    def _objection(self, tensor: Stored, format: str) -> str | None:
        """A reason that naming the tensor overrules."""
        if self.for_llama_cpp and not _LLAMA_CPP_MATRICES.fullmatch(tensor.name):
            return "llama.cpp may need it dense"
        nbytes = math.prod(stored_shape(form_of(format, tensor.form.shape)))
        if tensor.form.kind == "dense" and nbytes >= tensor.nbytes:
            return "its rows are too short to gain"
        return None
