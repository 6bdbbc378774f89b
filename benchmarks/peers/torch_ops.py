"""The dense ops and products in PyTorch."""

from functools import partial

import numpy as np
import torch
from torch.nn import functional

from benchmarks.checks import Expected
from benchmarks.operations import LAYER_EPS, RMS_EPS, SLOPE, Case, Formulas
from benchmarks.timing import Contestant

# Inference mode makes each call cheaper, so it stays on, and no timed call pays for entering it.
_MODE = torch.inference_mode()
_MODE.__enter__()


def contestant(case: Case) -> Contestant:
    formula = formulas(case.axis, case.operands[0].shape[-1:])[case.op]
    return Contestant("PyTorch", partial(formula, *map(_tensor, case.operands)), case.expected)


def _tensor(x: np.ndarray) -> torch.Tensor:
    """In PyTorch's own aligned memory, unless the order in memory is part of the case."""
    return torch.tensor(x) if x.flags.c_contiguous else torch.from_numpy(x)


def product(x1: np.ndarray, x2: np.ndarray, expected: Expected) -> Contestant:
    matmul = torch._int_mm if x1.dtype == np.int8 else torch.matmul
    a, b = torch.from_numpy(x1), torch.from_numpy(x2)
    return Contestant("PyTorch", lambda: matmul(a, b), expected)


def formulas(axis: int, row: tuple[int, ...]) -> Formulas:
    return {
        "sigmoid": lambda x: x.sigmoid(),
        "tanh": lambda x: x.tanh(),
        "erf": lambda x: x.erf(),
        "silu": lambda x: functional.silu(x),
        "gelu": lambda x: functional.gelu(x),
        "relu": lambda x: x.relu(),
        "leaky_relu": lambda x: functional.leaky_relu(x, SLOPE),
        "multiply": lambda x, y: x.mul(y),
        "lookup": lambda table, codes: table.take(codes.long()),  # It would take uint8 for a mask.
        "sum": lambda x: x.sum(axis),
        "mean": lambda x: x.mean(axis),
        "max": lambda x: x.amax(axis),  # `max` also finds the positions.
        "min": lambda x: x.amin(axis),
        "logsumexp": lambda x: x.logsumexp(axis),
        "softmax": lambda x: x.softmax(axis),
        "log_softmax": lambda x: x.log_softmax(axis),
        "exp_sum": lambda x, shift: (weights := x.sub(shift).exp_(), weights.sum(axis)),
        "rms_norm": lambda x, w: torch.rms_norm(x, row, w, RMS_EPS),
        "layer_norm": lambda x, w, b: torch.layer_norm(x, row, w, b, LAYER_EPS),
    }
