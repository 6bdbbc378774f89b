"""Random cases, each against PyTorch, or under `jax.jit` against XLA. It finds the slow corners."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import cupy
import numpy as np
import torch

import arrayops as ao
from benchmarks import checks
from benchmarks.draws import FLOOR, LABELS, Draw, draws
from benchmarks.gpu.timing import Timer, copies_of, in_turns, on_cupy, on_jax, on_torch
from benchmarks.peers import torch_ops
from benchmarks.report import Report, Table, say
from benchmarks.timing import Result
from benchmarks.weights import random_weight

_XLA_ULPS = 6  # Of its own tanh and erf, which it runs for us as well.
_JITTED_COPIES = 8  # Each is an argument, which costs JAX time on the host.


class _Entry(NamedTuple):
    """A function, its operands on the host, and what puts those in their order once they are on the GPU."""

    call: Callable[..., Any]
    operands: Sequence[Any]
    laid_out: Callable[..., Sequence[Any]]

    def copies(self, xp: Any) -> list[tuple[Any, ...]]:
        moved, count = (
            [ao.to_device(x, xp=xp) for x in self.operands],
            copies_of(sum(x.nbytes for x in self.operands)),
        )
        if xp is cupy:
            return [tuple(self.laid_out(*map(copy, moved))) for _ in range(count)]
        return [tuple(map(copy, moved)) for _ in range(min(count, _JITTED_COPIES))]


Field = tuple[list[object], _Entry, _Entry, checks.Expected]  # The labels, ours, and the peer's.


def run(options: Namespace, report: Report) -> None:
    say("## Slow corners")
    say(f"{options.cases} cases from `--seed {options.seed}`. A quantized weight races its dense values.")
    table, interfaces = Table(report, LABELS), ("CuPy", "CuPy", "CuPy", "jax.jit" if options.jax else "CuPy")
    numbers = options.only or range(options.cases)
    for number, draw in draws(options.seed, numbers, ("float32", "float16"), interfaces):
        labels, *entries, expected = {"op": _op, "quantized": _quantized, "dense": _product}[draw.kind](draw)
        timers = _on_cupy(*entries) if draw.interface == "CuPy" else _under_jit(*entries)
        ours, peer = (
            Result(name, seconds, expected.fault(_on_host(output), ours=name == "arrayops"))
            for name, (seconds, output) in in_turns(timers).items()
        )
        table.add([number, *labels, draw.dtype, draw.order, draw.interface], ours, peer, FLOOR)
    table.close()
    table.summarize(1.0)


def _on_host(output: Any) -> list[np.ndarray]:
    return [part.get() for part in (output if isinstance(output, tuple) else [output])]


def _on_cupy(ours: _Entry, peer: _Entry) -> dict[str, Timer]:
    return {
        "arrayops": on_cupy([partial(ours.call, *xs) for xs in ours.copies(cupy)]),
        "PyTorch": on_torch([partial(peer.call, *map(torch.from_dlpack, xs)) for xs in peer.copies(cupy)]),
    }


def _under_jit(ours: _Entry, peer: _Entry) -> dict[str, Timer]:
    import jax.numpy as jnp

    return {
        name: on_jax(entry.call, entry.copies(jnp)) for name, entry in (("arrayops", ours), ("XLA", peer))
    }


def _op(draw: Draw) -> Field:
    labels, case = draw.op()
    if draw.interface == "CuPy":
        peers = torch_ops.formulas(case.axis, case.operands[0].shape[-1:])
    else:
        from benchmarks.peers.jax_formulas import formulas

        peers = formulas(case.axis)
        if case.op in ("tanh", "erf") and draw.dtype == "float32":
            case = case._replace(expected=case.expected._replace(bound=checks.ulps(_XLA_ULPS)))
    ours = _Entry(case.ours, case.operands, lambda *xs: draw.operands_laid_out(xs, case))
    return labels, ours, ours._replace(call=peers[case.op]), case.expected


def _exactly(x: Any, w: Any) -> Any:
    """Unless it is told not to, XLA rounds float32 operands to tf32."""
    if isinstance(x, torch.Tensor):
        return x @ w
    return x.__array_namespace__().matmul(x, w, precision="highest")


def _quantized(draw: Draw) -> Field:
    labels, format, precision, x, shape = draw.quantized()
    values = ao.dequantize(q := random_weight(format, shape), dtype=np.float32)
    ours = _Entry(
        lambda x, q: ao.matmul(x, q.mT, precision=precision), (x, q), lambda x, q: (draw.laid_out(x), q)
    )
    peer = _Entry(lambda x, w: _exactly(x, w.mT), (x, values.astype(x.dtype)), ours.laid_out)
    return labels, ours, peer, checks.product(x, values.T, draw.dtype, precision)


def _product(draw: Draw) -> Field:
    labels, x, w = draw.dense()
    ours = _Entry(ao.matmul, (x, w), lambda x, w: (x, draw.matrices_laid_out(w)))
    return labels, ours, ours._replace(call=_exactly), checks.product(x, w, draw.dtype)
