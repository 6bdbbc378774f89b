"""Element-wise ops, reductions and row ops, each against the fastest peer that gets it right."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import arrayops as ao
from benchmarks.operations import ALONG_AN_AXIS, OPS, Case, make_case
from benchmarks.options import Options
from benchmarks.peers import numpy_ops
from benchmarks.report import Report, Table, dimensions, racing, say
from benchmarks.timing import Contestant, fastest, race

# From the cost of a call, through each level of cache, to outputs so large that malloc maps fresh pages.
_SHAPES = ((100,), (4096,), (129, 127), (257, 1021), (1024, 4096), (3001, 4001))
_HUGE = (10_000, 10_000)
_EACH, _MEAN = 0.9, 1.5


def run(options: Options, report: Report) -> None:
    say("## Dense ops")
    say("Every call allocates its result, and finds its operands already in its own library's arrays.")
    peers = peers_of(options)
    ops = [op for op in options.ops or OPS if op in OPS]
    shapes = [*(options.shapes or _SHAPES), *([_HUGE] if options.huge else [])]
    table = Table(report, ["op", "dtype", "shape", "axis"])
    for shape, dtype, op in product(shapes, options.dtypes, ops):
        for axis in (-1, 0) if op in ALONG_AN_AXIS and len(shape) > 1 else (-1,):
            case = make_case(op, shape, dtype, axis)
            contestants = [ours(case), *filter(None, (peer(case) for peer in peers))]
            result, *rivals = race(contestants, options.passes, fastest_peer=True)
            labels = [op, dtype, dimensions(shape), axis if op in ALONG_AN_AXIS else ""]
            table.add(labels, result, fastest(rivals), _EACH, rivals)
    table.close()
    table.summarize(_MEAN)


def ours(case: Case) -> Contestant:
    """Like a peer, it is called through one Python function."""
    op, axis = getattr(ao, case.op), case.axis
    calls: list[Callable[..., Any]] = (
        [lambda a: op(a, axis=axis), lambda a, b: op(a, b, axis=axis)]
        if case.op in ALONG_AN_AXIS
        else [lambda a: op(a), lambda a, b: op(a, b), lambda a, b, c: op(a, b, c)]
    )
    return Contestant("arrayops", partial(calls[len(case.operands) - 1], *case.operands), case.expected, True)


def peers_of(options: Options) -> list[Callable[[Case], Contestant | None]]:
    peers: list[Callable[[Case], Contestant | None]] = []
    if racing(options, "torch"):
        from benchmarks.peers import torch_ops

        peers.append(torch_ops.contestant)
    if racing(options, "onnxruntime"):
        from benchmarks.peers import onnx_ops

        peers.append(partial(onnx_ops.contestant, threads=options.threads))
    if racing(options, "jax"):
        from benchmarks.peers import jax_ops

        peers.append(jax_ops.contestant)
    return [*peers, partial(numpy_ops.contestant, scipy=racing(options, "scipy"))]
