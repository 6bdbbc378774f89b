"""The searching encoder against llama.cpp's: error on each matrix of a model, and time on one thread."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import arrayops as ao
from benchmarks.peers.ggml_encoders import decode, encode
from benchmarks.quality.model import Matrix
from benchmarks.quality.sizes import ROUNDED, SEARCHED
from benchmarks.report import Report, heading, row, say

_SPEED_TARGET = 2


def _timed(function: Callable[[], Any]) -> tuple[Any, float]:
    start = time.thread_time()
    return function(), time.thread_time() - start


def _measure(matrix: Matrix, format: str, weighted: bool) -> tuple[float, ...]:
    """Our error and theirs, then our seconds and theirs. Both get float32 and give GGUF's bytes."""
    x, importance = matrix.values, matrix.importance if weighted else None
    ours, our_seconds = _timed(lambda: ao.quantize(x, format, importance=importance).to_bytes())
    theirs, their_seconds = _timed(partial(encode, x, format, importance))
    errors = []
    for blocks in (np.frombuffer(ours, np.uint8).reshape(theirs.shape), theirs):
        columns = np.square(decode(blocks, format) - x).sum(axis=0, dtype=np.float64)
        errors.append(float(np.sum(columns * matrix.importance if weighted else columns)))
    return *errors, our_seconds, their_seconds


def run(matrices: Sequence[Matrix], names: Sequence[str], report: Report) -> None:
    say("## Encoders")
    say(
        f"Errors are ours over llama.cpp's, for {len(matrices)} matrices, and are weighted where there is "
        "importance. Times are those of one thread, in nanoseconds a weight."
    )
    heading(
        ["format", "importance", "median error", "worst error", "arrayops", "llama.cpp", "speed", "verdict"]
    )
    threads, matrices = ao.get_num_threads(), [matrix.folded(256) for matrix in matrices]
    weights = sum(matrix.values.size for matrix in matrices)
    ao.set_num_threads(1)
    cases = [(name, False) for name in SEARCHED] + [(name, True) for name in (*SEARCHED, *ROUNDED)]
    for format, weighted in [case for case in cases if case[0] in names]:
        _measure(matrices[0], format, weighted)  # Compiles.
        ours, theirs, *seconds = np.array([_measure(matrix, format, weighted) for matrix in matrices]).T
        ratios, (fast, slow) = ours / theirs, (part.sum() * 1e9 / weights for part in seconds)
        margin = min(1 / ratios.max(), slow / fast / _SPEED_TARGET)
        figures = f"{np.median(ratios):.3f}", f"{ratios.max():.3f}", f"{fast:.1f}", f"{slow:.1f}"
        verdict = report.judge(margin, 1) if format in SEARCHED else ""
        row([format, "yes" if weighted else "no", *figures, f"{slow / fast:.1f}×", verdict])
    ao.set_num_threads(threads)
    print()
