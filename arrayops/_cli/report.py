"""The sizes and errors with which `quantize` ends."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from arrayops._cli.text import print_table
from arrayops._io.sizes import size_text
from arrayops._ops.decoding import dequantize
from arrayops._quantized import QuantizedArray

_COMPARED_AT_ONCE = 1 << 18  # Elements, so that no float64 copy of a whole tensor is made.


@dataclass
class Tally:
    """The tensors that got one format. `signal` and `noise` are sums of squares."""

    tensors: int = 0
    before: int = 0
    after: int = 0
    signal: float = 0.0
    noise: float = 0.0

    def count(self, before: int, after: int) -> None:
        self.tensors += 1
        self.before += before
        self.after += after

    def compare(self, x: np.ndarray, q: QuantizedArray) -> None:
        step = max(1, _COMPARED_AT_ONCE * x.shape[-2] // x.size)
        for start in range(0, x.shape[-2], step):
            want = x[..., start : start + step, :].astype(np.float64).ravel()
            self.signal += np.einsum("i,i->", want, want)
            want -= dequantize(q[..., start : start + step, :], dtype=np.float32).ravel()
            self.noise += np.einsum("i,i->", want, want)


def print_report(tallies: Mapping[str, Tally]) -> None:
    def row(name: str, tally: Tally) -> list[str]:
        error = f"{math.sqrt(tally.noise / tally.signal):.2%}" if tally.signal else ""
        return [name, str(tally.tensors), size_text(tally.before), size_text(tally.after), error]

    groups = tallies.values()
    total = Tally(sum(t.tensors for t in groups), sum(t.before for t in groups), sum(t.after for t in groups))
    rows = [row(*item) for item in (*sorted(tallies.items()), ("all", total))]
    print_table(["format", "tensors", "before", "after", "RMS error"], rows, left=1)
