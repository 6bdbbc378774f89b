"""The example decoder against llama.cpp, on the same file and prompt."""

import json
import subprocess
import sys
from collections import defaultdict
from itertools import product
from pathlib import Path
from typing import Any

import arrayops as ao
from benchmarks.options import Options
from benchmarks.report import Report, Table, racing, say
from benchmarks.timing import Result, fastest, settle

Runs = dict[str, list[dict[str, Any]]]  # By contestant, in the form that the example prints.

_EXAMPLE = Path(__file__).parents[2] / "examples" / "generate.py"
_PROMPT_TOKENS = 256
# Any model carries on with a repeated sentence: it never stops early, and the right text is known.
_SENTENCE = "the old man and his dog walk down to the river every day to look at the water and "
_TEXT = _SENTENCE * _PROMPT_TOKENS
_CHECKED = 40  # Characters.

_TARGETS = {("int8", "prompt"): 2, ("int8", "decode"): 1.5, ("full", "decode"): 1.4}
_FILES_WITH_TARGETS = (2, 7)  # `general.file_type` of q4_0 and q8_0.


def run(options: Options, report: Report) -> None:
    say("## Generation")
    say(
        f"A prompt of {_PROMPT_TOKENS} tokens, then {options.tokens} more. Each figure is the best of "
        f"{options.passes} runs. The prompt repeats one sentence, and the text has to carry on with it."
    )
    llama, backends = racing(options, "llama_cpp"), ["numpy", "jax"][: 1 + racing(options, "jax")]
    table = Table(
        report, ["model", "precision", "phase", "backend"], lambda seconds: f"{1 / seconds:,.1f} tokens/s"
    )
    for path in options.model:
        prompt, ours, peers = _runs(path, options, llama, backends)
        targets = _TARGETS if ao.load(path).metadata.get("general.file_type") in _FILES_WITH_TARGETS else {}
        for precision, phase in product(options.precisions, ("prompt", "decode")):
            rivals = [_best(name, theirs, phase, prompt) for name, theirs in peers.items()]
            result = _best("arrayops on NumPy", ours[f"numpy {precision}"], phase, prompt)
            labels, target = [path.name, precision, phase], targets.get((precision, phase))
            table.add([*labels, "numpy"], result, fastest(rivals), target, rivals)
            if "jax" in backends:
                jitted = _best("arrayops on JAX", ours[f"jax {precision}"], phase, prompt)
                table.add([*labels, "jax"], jitted, result, 1 if phase == "decode" else None)
    table.close()


def _runs(path: Path, options: Options, racing_llama: bool, backends: list[str]) -> tuple[str, Runs, Runs]:
    prompt = " ".join(_TEXT.split()[:_PROMPT_TOKENS])  # These words are one token each in most vocabularies.
    if racing_llama:
        from benchmarks.peers import llama

        prompt = llama.shorten(path, _TEXT, _PROMPT_TOKENS).strip()
    ours: Runs = defaultdict(list)
    peers: Runs = defaultdict(list)
    for _ in range(options.passes):
        for precision, backend in product(options.precisions, backends):
            flags = "--backend", backend, "--precision", precision, "--tokens", str(options.tokens)
            ours[f"{backend} {precision}"].append(_example("--model", str(path), "--prompt", prompt, *flags))
        for flash in (True, False) if racing_llama else ():
            generation = llama.generate(path, prompt, options.tokens, options.threads, flash=flash)
            peers[f"llama.cpp, flash attention {'on' if flash else 'off'}"].append(generation._asdict())
    return prompt, ours, peers


def _example(*flags: str) -> Any:
    """The subprocess inherits the number of threads from the environment."""
    settle()
    return json.loads(subprocess.check_output([sys.executable, _EXAMPLE, "--json", "--raw", *flags]))


def _best(name: str, runs: list[dict[str, Any]], phase: str, prompt: str) -> Result:
    starts = [run["text"].strip()[:_CHECKED] for run in runs]
    want = _TEXT[len(prompt) :].lstrip()
    fault = next((f"text {start!r}" for start in starts if not (start and want.startswith(start))), None)
    return Result(name, 1 / max(run[f"{phase}_tokens_per_s"] for run in runs), fault)
