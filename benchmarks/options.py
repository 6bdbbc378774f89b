"""The command line."""

import argparse
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import arrayops as ao
from benchmarks.formats import NAMES
from benchmarks.operations import OPS

Shape = tuple[int, ...]

SUITES = (
    "ceilings",
    "quantized",
    "formats",
    "overheads",
    "moving",
    "checkpoints",
    "dense",
    "matmul",
    "jax",
    "generation",
    "corners",
)
PRODUCTS = ("float16", "float32", "pack", "attention", "int8")
PEERS = ("llama_cpp", "onnxruntime", "torch", "jax", "scipy", "gguf")


@dataclass(frozen=True)
class Options:
    """An empty filter stands for each suite's own list."""

    suites: Sequence[str]
    formats: Sequence[str]
    shapes: Sequence[Shape]
    rows: Sequence[int]
    ops: Sequence[str]
    dtypes: Sequence[str]
    precisions: Sequence[str]
    peers: Sequence[str]
    threads: int
    passes: int
    huge: bool
    model: Sequence[Path]
    tokens: int
    cases: int
    seed: int
    only: Sequence[int]


def parse(arguments: Sequence[str]) -> Options:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description="Race arrayops against its peers, check the outputs and print Markdown tables.",
        epilog="Suites come first: python -m benchmarks quantized --formats q4_0 --shapes 576x576 --rows 1 8",
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} (default: all that can run)")
    add("--formats", nargs="+", default=(), type=str.lower, choices=NAMES, metavar="FORMAT")
    add("--shapes", nargs="+", default=(), type=shape, help="a weight's NxK, or a dense op's shape")
    add("--rows", nargs="+", default=(), type=count, help="rows of activations")
    add(
        "--ops",
        nargs="+",
        default=(),
        choices=(*OPS, *PRODUCTS),
        metavar="OP",
        help=f"dense: {', '.join(OPS)}; matmul: {', '.join(PRODUCTS)}",
    )
    add("--dtypes", nargs="+", default=("float32", "float16"), choices=("float32", "float16"))
    add("--precisions", nargs="+", default=("full", "int8"), choices=("full", "int8"))
    add("--peers", nargs="*", default=PEERS, choices=PEERS, help="with no names, only NumPy races")
    add("--threads", default=ao.get_num_threads(), type=count, help="for all (default: %(default)s)")
    add("--passes", default=3, type=count, help="turns that each contestant gets (default: %(default)s)")
    add("--huge", action="store_true", help="dense: add 10⁸ elements, which needs about 8 GB")
    add("--model", nargs="+", default=(), type=Path, metavar="FILE.gguf", help="generation: the files")
    add("--tokens", default=64, type=count, help="generation: how many (default: %(default)s)")
    add_draws(parser)
    found = parser.parse_args(arguments)

    found.suites = found.suites or [suite for suite in SUITES if suite != "generation" or found.model]
    if unknown := [suite for suite in found.suites if suite not in SUITES]:
        parser.error(f"the suites are {', '.join(SUITES)}, not {unknown[0]!r}")
    if "generation" in found.suites and not found.model:
        parser.error("generation needs --model FILE.gguf")
    if missing := [path for path in found.model if not path.is_file()]:
        parser.error(f"--model must be a file, not {str(missing[0])!r}")
    if {"quantized", "formats", "matmul", "moving"} & {*found.suites} and any(
        len(s) != 2 for s in found.shapes
    ):
        parser.error("--shapes of weights are NxK, such as 1536x576")
    return Options(**vars(found))


def add_draws(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--cases", default=200, type=count, help="corners: how many to draw (default: %(default)s)")
    add("--seed", default=secrets.randbits(32), type=int, help="corners: an earlier draw's (default: fresh)")
    add("--only", nargs="+", default=(), type=int, metavar="CASE", help="corners: the numbers of some cases")


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def shape(text: str) -> Shape:
    return tuple(map(count, text.split("x")))
