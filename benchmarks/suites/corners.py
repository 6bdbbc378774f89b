"""Random cases, each against its best peer. It finds the slow corners."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

import arrayops as ao
from benchmarks import checks
from benchmarks.draws import FLOOR, LABELS, Draw, draws
from benchmarks.operations import Case
from benchmarks.options import Options
from benchmarks.products import Weight
from benchmarks.report import Report, Table, racing, say
from benchmarks.suites import dense
from benchmarks.timing import Contestant, fastest, race
from benchmarks.weights import BLOCKS

_UNROTATED = [1 << 30]  # Rows for which a weight has one copy, so that every contestant finds it in cache.

Field = tuple[list[object], list[Contestant]]  # The labels, and ours followed by the peers.


def run(options: Options, report: Report) -> None:
    say("## Slow corners")
    say(
        f"{options.cases} cases from `--seed {options.seed}`. Peers get the same order in memory, and "
        "through JAX the peer is JAX's own ops, eager or jitted like ours. Each contestant reuses one weight."
    )
    peers, racers = dense.peers_of(options), {p for p in ("torch", "llama_cpp", "jax") if racing(options, p)}
    if "jax" in racers:
        import_module("benchmarks.peers.jax_ops")  # It holds JAX's settings.
    interfaces = ("NumPy", "NumPy", *(("JAX", "jax.jit") if "jax" in racers else ["NumPy"] * 2))
    table = Table(report, LABELS)
    for number, draw in draws(options.seed, options.only or range(options.cases), options.dtypes, interfaces):
        with ExitStack() as stack:
            if draw.kind == "op":
                labels, contestants = _op(draw, peers)
            elif draw.kind == "quantized":
                labels, contestants = _quantized(draw, "llama_cpp" in racers, options.threads, stack)
            else:
                labels, contestants = _product(draw, "torch" in racers)
            ours, *rivals = race(contestants, options.passes, fastest_peer=True)
        table.add(
            [number, *labels, draw.dtype, draw.order, draw.interface], ours, fastest(rivals), FLOOR, rivals
        )
    table.close()
    table.summarize(1.0)


def _through(
    draw: Draw, name: str, call: Callable[..., Any], operands: Sequence[Any], expected: Any
) -> Contestant:
    """Ours or a peer's, through the interface."""
    ours = name == "arrayops"
    if draw.interface == "NumPy":
        return Contestant(name, partial(call, *operands), expected, ours)
    import jax

    held = [ao.to_device(x, xp=jax.numpy) for x in operands]
    call = call if draw.interface == "JAX" else jax.jit(call)
    return Contestant(name, lambda: jax.block_until_ready(call(*held)), expected, ours)


def _op(draw: Draw, peers: Sequence[Callable[[Case], Contestant | None]]) -> Field:
    labels, case = draw.op()
    case = case._replace(operands=draw.operands_laid_out(case.operands, case))
    if draw.interface == "NumPy":
        rivals = [
            rival for peer in peers if (rival := peer(case)) and (draw.order == "C" or rival.name != "JAX")
        ]
        return labels, [dense.ours(case), *rivals]
    from benchmarks.peers.jax_formulas import formulas

    calls = {"arrayops": case.ours, "JAX": formulas(case.axis)[case.op]}
    return labels, [_through(draw, *item, case.operands, case.expected) for item in calls.items()]


def _quantized(draw: Draw, llama: bool, threads: int, stack: ExitStack) -> Field:
    labels, format, precision, x, shape = draw.quantized()
    weight, x, wide = Weight(format, shape, _UNROTATED), draw.laid_out(x), x.astype(np.float32)
    expected = checks.product(x, weight.dense, draw.dtype, precision)
    call, plain = partial(ao.matmul, precision=precision), expected._replace(dtype="float32")
    contestants = [_through(draw, "arrayops", call, (x, weight.copies[0]), expected)]
    if draw.interface != "NumPy":
        contestants.append(_through(draw, "JAX, dense", lambda x, w: x @ w, (wide, weight.dense), plain))
    else:
        contestants.append(Contestant("NumPy, dense", partial(np.matmul, wide, weight.dense), plain))
        if llama and format in BLOCKS and (precision == "int8" or len(x) == 1):
            from benchmarks.peers import ggml

            contestants.append(ggml.MatMul(weight, threads, stack).contestant(wide, plain))
    return labels, contestants


def _product(draw: Draw, torch: bool) -> Field:
    labels, x, w = draw.dense()
    w, expected = draw.matrices_laid_out(w), checks.product(x, w, draw.dtype)
    contestants = [_through(draw, "arrayops", ao.matmul, (x, w), expected)]
    if draw.interface != "NumPy":
        contestants.append(_through(draw, "JAX", lambda x, w: x @ w, (x, w), expected))
    elif draw.dtype == "float32":
        contestants.append(Contestant("NumPy", partial(np.matmul, x, w), expected))
    else:
        widened = lambda: (x.astype(np.float32) @ w.astype(np.float32)).astype(x.dtype)  # noqa: E731
        contestants.append(Contestant("NumPy, widened", widened, expected))
    if torch and draw.interface == "NumPy":
        from benchmarks.peers import torch_ops

        contestants.append(torch_ops.product(x, w, expected))
    return labels, contestants
