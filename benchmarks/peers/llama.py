"""A whole model in llama.cpp, timed without the sampling that its Python wrapper adds."""

import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import llama_cpp
import numpy as np

from benchmarks.peers import ggml
from benchmarks.timing import settle


class Generation(NamedTuple):
    text: str
    prompt_tokens_per_s: float
    decode_tokens_per_s: float


def shorten(path: Path, text: str, tokens: int) -> str:
    """The start of `text` that makes a prompt of `tokens` tokens, with any that marks its beginning."""
    with closing(llama_cpp.Llama(str(path), verbose=False)) as model:
        marks = len(model.tokenize(b""))
        start: bytes = model.detokenize(model.tokenize(text.encode(), add_bos=False)[: tokens - marks])
        return start.decode()


def generate(path: Path, prompt: str, tokens: int, threads: int, *, flash: bool) -> Generation:
    """Greedy decoding, after a warm-up on the same prompt."""
    model = llama_cpp.Llama(
        str(path),
        n_ctx=512 + tokens,
        n_threads=threads,
        n_threads_batch=threads,
        flash_attn=flash,
        no_perf=True,
        verbose=False,
    )
    with closing(model):
        llama_cpp.llama_cpp._lib.llama_attach_threadpool(
            llama_cpp.llama_context_p_ctypes(model.ctx), ggml.thread_pool(threads), None
        )
        given = model.tokenize(prompt.encode())
        settle()
        _decode(model, [_decode(model, given)[0]])
        memory = llama_cpp.llama_get_memory(model.ctx)
        assert memory is not None
        llama_cpp.llama_memory_clear(memory, False)
        steps = [_decode(model, given)]
        for _ in range(tokens):
            steps.append(_decode(model, [steps[-1][0]]))
        chosen, seconds = zip(*steps, strict=True)
        text = model.detokenize(list(chosen[:tokens])).decode(errors="replace")
        return Generation(text, len(given) / seconds[0], tokens / sum(seconds[1:]))


def _decode(model: llama_cpp.Llama, tokens: Sequence[int]) -> tuple[int, float]:
    """The likeliest next token, and the seconds that its logits took."""
    held = (llama_cpp.llama_token * len(tokens))(*tokens)
    batch = llama_cpp.llama_batch_get_one(held, len(tokens))
    start = time.perf_counter()
    status = llama_cpp.llama_decode(model.ctx, batch)
    logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)  # This waits for the computation.
    seconds = time.perf_counter() - start
    if status:
        raise RuntimeError(f"llama_decode failed with status {status}")
    return int(np.ctypeslib.as_array(logits, (model.n_vocab(),)).argmax()), seconds
