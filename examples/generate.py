"""Generate text with a Llama model on arrayops, by greedy decoding."""

import argparse
import importlib
import json
import re
import sys
import time
from collections.abc import Iterator, Sequence, Set
from itertools import takewhile
from typing import NoReturn

import numpy as np

import arrayops as ao
import backends
import checkpoint
from llama import Llama
from tokenizer import Tokenizer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHUNK = 128  # Prompt tokens in one pass: few enough that little of their attention is masked.


def generate(model: Llama, prompt: Sequence[int], limit: int, stops: Set[int]) -> Iterator[int]:
    """Up to `limit` tokens, ending with the first that is among `stops`."""
    cache, tokens = model.empty_cache(len(prompt) + limit), prompt
    for _ in range(limit):
        for start in range(0, len(tokens), CHUNK):
            logits, cache = model(tokens[start : start + CHUNK], cache)
        token = int(ao.to_device(logits, xp=np).argmax())
        yield token
        if token in stops:
            return
        tokens = [token]


def measure(model: Llama, tokenizer: Tokenizer, prompt: Sequence[int], limit: int) -> dict[str, object]:
    """The first token comes from the prompt's pass. With no token after it, there is no decode rate."""
    list(generate(model, prompt, limit, tokenizer.stops))  # Compiles for the shapes that the timed run meets.
    steps = generate(model, prompt, limit, tokenizer.stops)
    start = time.perf_counter()
    first = next(steps)
    middle = time.perf_counter()
    later = list(steps)
    end = time.perf_counter()
    return {
        "text": "".join(reply(tokenizer, iter([first, *later]))),
        "prompt_tokens_per_s": len(prompt) / (middle - start),
        "decode_tokens_per_s": len(later) / (end - middle) if later else None,
    }


def reply(tokenizer: Tokenizer, tokens: Iterator[int]) -> Iterator[str]:
    return tokenizer.stream(takewhile(lambda token: token not in tokenizer.stops, tokens))


def printable(text: str) -> str:
    """Escapes what could steer a terminal, or what it cannot encode. Tabs and newlines stay."""
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {printable(' '.join(message.split()))}\n")


def make_parser() -> Parser:
    parser = Parser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL, help="a hub id, a folder or a GGUF file")
    add("--format", default="q8_0", type=str.lower, help="for dense weights; none keeps them in float32")
    add("--precision", default="full", choices=("full", "float16", "int8"), help="of products with weights")
    add("--backend", default="numpy", choices=backends.MODULES, help="the array library")
    add("--prompt", default="Explain in a few sentences why the sky is blue.", help="what to say")
    add("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    add("--tokens", default=128, type=int, help="the most tokens to generate")
    add("--json", action="store_true", help="print only the text and the rates, timed after a warm-up")
    return parser


def prepare(options: argparse.Namespace) -> tuple[Llama, Tokenizer, list[int]]:
    """The model, its tokenizer and the prompt's tokens. Options are checked before any download."""
    if options.tokens < 1:
        raise ValueError(f"--tokens must be at least 1, not {options.tokens}")
    if not options.prompt:
        raise ValueError("--prompt is empty")
    if re.search(r"[\ud800-\udfff]", options.prompt):
        raise ValueError("--prompt is not valid Unicode")
    format = None if options.format == "none" else options.format
    if format is not None:
        ao.quantize(np.zeros((1, 32), np.float32), format)  # Refuses a format that it cannot write.

    xp = importlib.import_module(backends.MODULES[options.backend])
    model, tokenizer = checkpoint.load(options.model, xp, format, options.precision)
    prompt = tokenizer.encode(options.prompt, chat=not options.raw)
    if not prompt:
        raise ValueError("--prompt has no tokens in this model's vocabulary")
    if len(prompt) + options.tokens > model.config.context:
        raise ValueError(
            f"a prompt of {len(prompt)} tokens and --tokens {options.tokens} "
            f"exceed the model's context of {model.config.context}"
        )
    return model, tokenizer, prompt


def run(options: argparse.Namespace) -> None:
    model, tokenizer, prompt = prepare(options)
    if options.json:
        print(json.dumps(measure(model, tokenizer, prompt, options.tokens)))
        return
    for piece in reply(tokenizer, generate(model, prompt, options.tokens, tokenizer.stops)):
        print(printable(piece), end="", flush=True)
    print()


def main(arguments: Sequence[str] | None = None) -> None:
    parser = make_parser()
    try:
        run(parser.parse_args(arguments))
    except (ImportError, NotImplementedError, OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
