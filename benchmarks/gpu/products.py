"""Dense products, against PyTorch, and routed ones, against the time to read the experts."""

from argparse import Namespace
from functools import partial
from typing import Any

import cupy
import numpy as np
import torch

import arrayops as ao
from benchmarks.gpu.ceilings import bandwidth
from benchmarks.gpu.timing import distance, on_cupy, on_torch, race, rotated
from benchmarks.report import Report, Table, dimensions, say
from benchmarks.timing import Result

_CASES = (  # The dtype, the batch, M, K and N.
    ("float16", (), 1, 4096, 4096),
    ("float16", (), 4096, 4096, 4096),
    ("float16", (), 1000, 3000, 777),
    ("float16", (32,), 2048, 128, 2048),
    ("float32", (), 1, 4096, 4096),
    ("float32", (), 4096, 4096, 4096),
)
_EXPERTS = (32, 2880, 2880)
_CHOICES = 4


def _normal(shape: tuple[int, ...], dtype: str) -> Any:
    return cupy.random.standard_normal(shape, cupy.float32).astype(dtype)


def run(options: Namespace, report: Report) -> None:
    say("## Dense products")
    table = Table(report, ["dtype", "M×K×N", "options"])
    for dtype, batch, m, k, n in _CASES:
        x, weights = _normal((*batch, m, k), dtype), rotated(_normal((*batch, n, k), dtype))
        want, labels = (
            x[..., -1:, :].astype(float) @ weights[0].mT.astype(float),
            [dtype, dimensions((*batch, m, k, n))],
        )
        error = partial(lambda want, got: distance(got[..., -1:, :], want), want)
        timers = {
            "arrayops": on_cupy([partial(ao.matmul, x, w.mT) for w in weights]),
            "PyTorch": on_torch(
                [partial(torch.matmul, torch.from_dlpack(x), torch.from_dlpack(w).mT) for w in weights]
            ),
        }
        ours, peer = race(timers, error, 1e-3 if dtype == "float16" else 1e-5)
        table.add([*labels, ""], ours, peer, 1.0)
        if dtype == "float32" and m > 1:
            quick = on_cupy([partial(ao.matmul, x, w.mT, precision="float16") for w in weights])
            ours, full = race({"arrayops": quick, "full precision": timers["arrayops"]}, error, 1e-3)
            table.add([*labels, '`precision="float16"`'], ours, full, 8.0)
    table.close()
    _routed(report)


def _routed(report: Report) -> None:
    say(f"## Routing each token to {_CHOICES} of {_EXPERTS[0]} q4_0 experts of {dimensions(_EXPERTS[1:])}")
    experts, table = ao.quantize(_normal(_EXPERTS, "float16"), "q4_0"), Table(report, ["tokens"])
    for tokens in (1, 16, 256, 4096):
        x, random = _normal((tokens, 1, 1, _EXPERTS[2]), "float16"), np.random.default_rng(0)
        draws = [np.argsort(random.random((tokens, _EXPERTS[0])))[:, :_CHOICES] for _ in range(16)]
        want = x[-1].astype(float) @ ao.dequantize(experts[draws[-1][-1].tolist()], dtype=cupy.float32).mT
        timer = on_cupy([partial(ao.matmul, x, experts.mT, index=cupy.asarray(routes)) for routes in draws])
        (ours,) = race({"arrayops": timer}, partial(lambda want, got: distance(got[-1], want), want), 1e-3)
        used = np.mean([len(np.unique(routes)) for routes in draws]) * experts.nbytes / len(experts)
        table.add([tokens], ours, Result("reading them", used / bandwidth().read), None)
    table.close()
