"""What the card's memory can do at most."""

from functools import cache
from typing import NamedTuple

import cupy
import torch

import arrayops as ao
from benchmarks.gpu.timing import on_cupy, on_torch
from benchmarks.report import say

_BYTES = 1 << 31


class Bandwidth(NamedTuple):
    """Bytes a second. A copy counts those read and those written."""

    read: float
    copy: float


@cache
def bandwidth() -> Bandwidth:
    """The better of PyTorch's kernel and ours for each."""
    x = cupy.random.random(_BYTES // 4, cupy.float32)
    t = torch.from_dlpack(x)
    read = min(on_torch([t.sum])()[0], on_cupy([lambda: ao.sum(x)])()[0])
    copy = min(on_torch([t.clone])()[0], on_cupy([lambda: ao.relu(x)])()[0])
    found = Bandwidth(_BYTES / read, 2 * _BYTES / copy)
    say(f"Bandwidth: {found.read / 1e12:.2f} TB/s read, {found.copy / 1e12:.2f} TB/s copied.")
    return found
