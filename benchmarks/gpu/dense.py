"""Element-wise ops, reductions and row ops, against PyTorch, XLA and the card's bandwidth."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import cupy
import torch
from torch.nn import functional

import arrayops as ao
from benchmarks.gpu.ceilings import bandwidth
from benchmarks.gpu.timing import Timer, distance, on_cupy, on_jax, on_torch, race, rotated
from benchmarks.options import Shape
from benchmarks.report import Report, Table, dimensions, say
from benchmarks.timing import fastest

_SHAPES = ((16384, 8192), (257, 1021))
_LARGE = 1 << 26  # Elements from which a launch's fixed cost is no excuse.
_SHARE = 0.85
_SOFTMAXES = (
    ("softmax", (4096, 4096), 1.2),
    ("softmax", (32, 151936), 2.0),
    ("softmax", (1, 151936), 2.0),
    ("log_softmax", (32, 32768), None),
    ("logsumexp", (32, 151936), None),
)


class _Op(NamedTuple):
    ours: Callable[[Any], Any]
    peer: Callable[[Any], Any]
    reduces: bool = False


_OPS = {
    "sigmoid": _Op(ao.sigmoid, torch.sigmoid),
    "tanh": _Op(ao.tanh, torch.tanh),
    "erf": _Op(ao.erf, torch.erf),
    "silu": _Op(ao.silu, functional.silu),
    "gelu": _Op(ao.gelu, functional.gelu),
    "leaky_relu": _Op(ao.leaky_relu, functional.leaky_relu),
    "multiply": _Op(lambda x: ao.multiply(x, 3.0), lambda x: x * 3.0),
    "sum, rows": _Op(partial(ao.sum, axis=-1), partial(torch.sum, dim=-1), True),
    "sum, columns": _Op(partial(ao.sum, axis=0), partial(torch.sum, dim=0), True),
    "max": _Op(ao.max, torch.amax, True),
    "logsumexp": _Op(partial(ao.logsumexp, axis=-1), partial(torch.logsumexp, dim=-1), True),
    "softmax": _Op(ao.softmax, partial(torch.softmax, dim=-1)),
    "log_softmax": _Op(ao.log_softmax, partial(torch.log_softmax, dim=-1)),
    "rms_norm": _Op(ao.rms_norm, lambda x: functional.rms_norm(x, x.shape[-1:], eps=1e-6)),
    "layer_norm": _Op(ao.layer_norm, lambda x: functional.layer_norm(x, x.shape[-1:])),
}


def _case(op: _Op, shape: Shape, dtype: str) -> tuple[list[Any], dict[str, Any], Callable[[Any], float]]:
    xs = rotated(cupy.random.standard_normal(shape, cupy.float32).astype(dtype))
    want = cupy.from_dlpack(op.peer(torch.from_dlpack(xs[0]).double()))
    timers = {
        "arrayops": on_cupy([partial(op.ours, x) for x in xs]),
        "PyTorch": on_torch([partial(op.peer, torch.from_dlpack(x)) for x in xs]),
    }
    return xs, timers, partial(distance, want=want)


def run(options: Namespace, report: Report) -> None:
    say("## Dense ops")
    rates, table = bandwidth(), Table(report, ["op", "dtype", "shape", "of bandwidth"])
    for shape in options.shapes or _SHAPES:
        for dtype, bound in (("float16", 1e-3), ("float32", 2e-6)):
            for name, op in _OPS.items():
                xs, timers, error = _case(op, shape, dtype)
                ours, peer = race(timers, error, bound)
                share = xs[0].nbytes * (1 / rates.read if op.reduces else 2 / rates.copy) / ours.seconds
                shown = f"{share:.0%} {report.judge(share, _SHARE)}" if xs[0].size >= _LARGE else ""
                table.add([name, dtype, dimensions(shape), shown], ours, peer, 1.0)
    table.close()

    say("## float16 softmaxes")
    table = Table(report, ["op", "shape"])
    for name, shape, target in _SOFTMAXES:
        xs, timers, error = _case(_OPS[name], shape, "float16")
        if options.jax:
            timers |= _under_jit(name, xs, timers["arrayops"]()[0])
        ours, *others = race(
            timers, error, 1e-3 if shape[1] < 1 << 14 else 1e-2
        )  # Long rows give subnormals.
        rival = others[0] if shape[0] == shape[1] else fastest(others[:2])
        table.add([name, dimensions(shape)], ours, rival, target, others)
    table.close()


def _under_jit(name: str, xs: list[Any], seconds: float) -> dict[str, Timer]:
    import jax

    operands, own = [(ao.to_device(x, xp=jax.numpy),) for x in xs], partial(getattr(jax.nn, name), axis=-1)
    return {
        "XLA": on_jax(lambda x: own(x.astype("float32")).astype(x.dtype), operands, seconds),
        "under jit": on_jax(_OPS[name].ours, operands, seconds),
    }
