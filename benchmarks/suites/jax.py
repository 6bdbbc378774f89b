"""The JAX adapter on the CPU, against the NumPy adapter and against JAX's own ops."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from itertools import product
from typing import Any

import numpy as np

import arrayops as ao
from benchmarks import checks
from benchmarks.operations import ALONG_AN_AXIS, OPS, make_case
from benchmarks.options import Options, Shape
from benchmarks.report import Report, Table, dimensions, racing, say
from benchmarks.timing import Contestant, race
from benchmarks.weights import normal, random_blocks

_LAYERS = 16
_SIDES = (1024, 4096)
_SHAPES = ((100,), (4096,), (257, 1021), (1024, 4096))
_WEAK = {"softmax": 3, "sum": 3}  # In float16, on inputs whose time is more than the call's.
_LARGE = 1 << 20


def run(options: Options, report: Report) -> None:
    say("## JAX")
    if not racing(options, "jax"):
        return
    import_module("benchmarks.peers.jax_ops")  # It sets JAX up.
    if not options.ops:
        say(f"Times are for one of {_LAYERS} layers, each of which takes the result of the one before.")
        table = Table(report, ["case", "weight", "rows", "precision"])
        for side in [shape[0] for shape in options.shapes] or _SIDES:
            _layers(side, options, table)
        table.close()
    table = Table(report, ["op", "dtype", "shape", "axis"])
    _dense(options, table)
    if "float16" in options.dtypes and not options.ops:
        for shape in options.shapes or [(4096, 4096)]:
            _one_row(shape, options, table)
    table.close()


def _finished(function: Callable[..., Any], *operands: Any) -> Callable[[], Any]:
    import jax

    placed = jax.device_put(operands)
    return lambda: jax.block_until_ready(function(*placed))


def _layers(side: int, options: Options, table: Table) -> None:
    import jax

    stack = ao.from_bytes(
        np.tile(random_blocks("q4_0", (side, side)), (_LAYERS, 1)), "q4_0", (_LAYERS, side, side)
    )
    layers, dense = [stack[i].mT for i in range(_LAYERS)], ao.dequantize(stack[0].mT, dtype=np.float64)
    for rows, precision in product(options.rows or (1, 16, 512), options.precisions):
        x = want = normal((rows, side))
        for _ in layers:
            want = want @ dense
        bound = checks.relative(_LAYERS * (1e-2 if precision == "int8" else 1e-5))
        layer = partial(ao.matmul, precision=precision)

        def chain(x: Any, layers: Any, layer: Any = layer) -> Any:
            for weight in layers:
                x = layer(x, weight)
            return x

        def loop(x: Any, stack: Any, layer: Any = layer) -> Any:
            return jax.lax.fori_loop(0, _LAYERS, lambda i, x: layer(x, stack.mT, index=i), x)

        runs: dict[str, Callable[[], Any]] = {
            "the NumPy adapter": partial(chain, x, layers),
            "a jitted chain": _finished(jax.jit(chain), x, layers),
            "a jitted loop with `index=`": _finished(jax.jit(loop), x, stack),
            "an eager chain": _finished(chain, x, layers),
        }
        expected = checks.Expected((want,), "float32", bound)
        rival, *results = race(
            [Contestant(*run, expected, True, _LAYERS) for run in runs.items()], options.passes
        )
        for result in results:
            target = None if "eager" in result.name else 0.9
            table.add([result.name, dimensions((side, side)), rows, precision], result, rival, target)


def _dense(options: Options, table: Table) -> None:
    import jax

    from benchmarks.peers import jax_ops

    ops = [op for op in options.ops or OPS if op in OPS]
    for shape, dtype, op in product(options.shapes or _SHAPES, options.dtypes, ops):
        for axis in (-1, 0) if op in ALONG_AN_AXIS and len(shape) > 1 else (-1,):
            case = make_case(op, shape, dtype, axis)
            function = partial(getattr(ao, op), **({"axis": axis} if op in ALONG_AN_AXIS else {}))
            ours = Contestant("arrayops", jax_ops.timed(jax.jit(function), case), case.expected, ours=True)
            result, twin = race([ours, jax_ops.contestant(case)], options.passes)
            weak = dtype == "float16" and case.operands[0].size >= _LARGE
            labels = [op, dtype, dimensions(shape), axis if op in ALONG_AN_AXIS else ""]
            table.add(labels, result, twin, _WEAK[op] if weak and op in _WEAK else 1 / 1.1)


def _one_row(shape: Shape, options: Options, table: Table) -> None:
    import jax

    x, weight = normal((1, shape[-1]), "float16"), normal(shape, "float16", seed=0)
    expected = checks.product(x, weight.T, "float16")
    for order, stored, turn in (("(N, K)", weight, lambda w: w.mT), ("(K, N)", weight.T.copy(), lambda w: w)):
        ours, twin = (
            _finished(jax.jit(lambda x, w, f=f, turn=turn: f(x, turn(w))), x, stored)
            for f in (ao.matmul, jax.numpy.matmul)
        )
        results = race(
            [Contestant("arrayops", ours, expected, True), Contestant("jax.jit", twin, expected)],
            options.passes,
        )
        table.add(["matmul, one row", "float16", dimensions(shape), order], results[0], results[1], 3)
