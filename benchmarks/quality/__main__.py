"""The command line."""

import argparse
from importlib.util import find_spec
from pathlib import Path

import arrayops as ao
from benchmarks import machine
from benchmarks.quality import sizes
from benchmarks.quality.model import CONTEXT, TOPICS, Model, digest
from benchmarks.report import Report, say

parser = argparse.ArgumentParser(
    "python -m benchmarks.quality", description="Quantize a model in each format, and print Markdown tables."
)
add = parser.add_argument
add("table", choices=("sizes", "encoders"), help="KL divergence, or the encoders' error and speed")
add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a dense GGUF file, a folder or a hub id")
add("--formats", nargs="+", default=list(sizes.FORMATS), choices=sizes.FORMATS, metavar="FORMAT")
add(
    "--passages",
    default=len(TOPICS),
    type=int,
    choices=range(1, len(TOPICS) + 1),
    help=f"of {CONTEXT} tokens",
)
add("--plot", type=Path, metavar="FILE", help="sizes: draw the table with matplotlib")
options, peer = parser.parse_args(), find_spec("llama_cpp") is not None
if options.table == "encoders" and not peer:
    parser.error("encoders needs llama-cpp-python")
if options.plot and not find_spec("matplotlib"):
    parser.error("--plot needs matplotlib")

say(f"# Quantizing {options.model}")
say(machine.describe(ao.get_num_threads()))
model = Model(options.model)
if options.table == "encoders":
    from benchmarks.quality import encoders

    encoders.run(model.matrices, options.formats, Report())
else:
    passages = model.passages(options.passages)
    say(f"The text has {sum(map(len, passages))} tokens, with the digest {digest(passages)}.")
    if not peer:
        say("Skipped llama_cpp: it is not installed.")
    points = sizes.run(model, passages, options.formats, peer)
    if options.plot:
        from benchmarks.quality.plot import draw

        draw(points, Path(options.model).name, options.plot)
