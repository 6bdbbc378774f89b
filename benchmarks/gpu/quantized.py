"""Quantized products, against cuBLAS on the dense float16 weight."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

import cupy
import torch

import arrayops as ao
from benchmarks.gpu.ceilings import bandwidth
from benchmarks.gpu.timing import copies_of, distance, on_cupy, on_jax, on_torch, race, rotated
from benchmarks.options import Shape
from benchmarks.report import Report, Table, dimensions, say
from benchmarks.timing import Result
from benchmarks.weights import random_weight, whole_blocks

SHAPES = ((4096, 4096), (14336, 4096), (28672, 8192))
_ROWS = (1, 4, 16, 32, 64, 512, 4096)
_MAIN = ("q4_0", "q4_k", "q8_0")
_DISTINCT = 256  # Rows of a weight, which then repeat.
_CHECKED = 64  # The last rows of a result.

# Microseconds that llama.cpp took on an H100 80GB, for these rows and each of `SHAPES`.
_RECORDED_ROWS = (1, 4, 16, 64, 512, 4096)
_RECORDED = {
    "q4_0": (
        (7.0, 9.0, 17.4, 27.6, 90, 695),
        (16.8, 21.7, 37.3, 61.7, 302, 2341),
        (50.6, 69.8, 117, 194, 1122, 8925),
    ),
    "q4_k": (
        (7.9, 6.6, 8.1, 28.6, 102, 778),
        (20.3, 18.6, 20.7, 67.8, 356, 2623),
        (60.1, 52.4, 67.0, 216, 1265, 9930),
    ),
    "q8_0": (
        (9.2, 10.9, 11.1, 28.5, 89, 682),
        (24.2, 30.0, 29.5, 71.4, 310, 2293),
        (85.6, 103, 95.2, 213, 1113, 8746),
    ),
}


def _target(format: str, shape: Shape, rows: int) -> float | None:
    """As a multiple of cuBLAS's speed."""
    if 64 < rows < 512:
        return None
    if format == "q8_0":
        return 1.5 if rows == 1 else 1.4 if rows <= 16 else 1.0 if rows <= 64 else 0.8
    if "4" not in format:
        return None
    if rows <= 16:
        return 2.5 if shape[0] * shape[1] >= 14336 * 4096 else 2.0
    return 1.3 if rows <= 64 else 0.92 if rows >= 4096 else 0.8


def _recorded(options: Namespace, format: str, shape: Shape, rows: int) -> list[Result]:
    if "H100 80GB" in options.card and format in _RECORDED and shape in SHAPES and rows in _RECORDED_ROWS:
        return [Result("llama.cpp", _RECORDED[format][SHAPES.index(shape)][_RECORDED_ROWS.index(rows)] / 1e6)]
    return []


def rotated_weight(format: str, shape: Shape) -> tuple[list[Any], Any]:
    """Its copies, and the values of its distinct rows."""
    n, some = shape[0], random_weight(format, (_DISTINCT, shape[1]))
    whole = ao.concat([ao.to_device(some, xp=cupy)] * -(-n // _DISTINCT))[:n]
    return [ao.concat([whole]) for _ in range(copies_of(whole.nbytes))], cupy.asarray(ao.dequantize(some))


def product_error(x: Any, values: Any) -> Callable[[Any], float]:
    want = x[-_CHECKED:].astype(float) @ values.T
    return lambda got: distance(
        got[-_CHECKED:], cupy.tile(want, -(-got.shape[1] // _DISTINCT))[:, : got.shape[1]]
    )


def run(options: Namespace, report: Report) -> None:
    say("## Quantized products")
    read, table = bandwidth().read, Table(report, ["format", "N×K", "rows", "of bandwidth"])
    for format in (formats := options.formats or _MAIN):
        for n, k in (whole_blocks(shape, format) for shape in options.shapes or SHAPES):
            weights, values = rotated_weight(format, (n, k))
            dense = [torch.from_dlpack(w) for w in rotated(ao.dequantize(weights[0], dtype=cupy.float16))]
            jitted = options.jax and format == formats[0]
            on_xla = _on_xla(weights) if jitted else []
            for m in options.rows or _ROWS:
                x = cupy.random.standard_normal((m, k), cupy.float32).astype(options.dtype)
                t, error = torch.from_dlpack(x).half(), product_error(x, values)
                timers = {
                    "arrayops": on_cupy([partial(ao.matmul, x, w.mT) for w in weights]),
                    "cuBLAS": on_torch([partial(torch.matmul, t, w.mT) for w in dense]),
                }
                if jitted:
                    (y,), seconds = _on_xla([x]), timers["arrayops"]()[0]
                    timers["under jit"] = on_jax(lambda x, q: x @ q.mT, [(y, w) for w in on_xla], seconds)
                ours, blas, *others = race(timers, error, 1e-3)
                share = f"{weights[0].nbytes / read / ours.seconds:.0%}" if m == 1 else ""
                target = _target(format, (n, k), m) if options.dtype == "float16" else None
                others += _recorded(options, format, (n, k), m)
                table.add([format, dimensions((n, k)), m, share], ours, blas, target, others)
    table.close()


def _on_xla(arrays: list[Any]) -> list[Any]:
    import jax.numpy as jnp

    return [ao.to_device(x, xp=jnp) for x in arrays]
