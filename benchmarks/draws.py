"""Random cases that nothing was tuned to, for the CPU and the GPU alike."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from benchmarks.formats import NAMES
from benchmarks.operations import ALONG_AN_AXIS, OPS, Case, make_case
from benchmarks.report import dimensions
from benchmarks.weights import normal, whole_blocks

FLOOR = 0.9
LABELS = ("case", "op", "shape", "option", "dtype", "order", "interface")
_MOST_ELEMENTS = 1 << 23
_LONGEST = 8192  # Of a weight's sides.
_MOST_PRODUCTS = 1 << 31  # Multiplications.
_KINDS = ("op", "op", "quantized", "dense")
_ORDERS = ("C", "C", "transposed", "sliced", "strided")


class Draw(NamedTuple):
    """What all kinds of case have. JAX's arrays have no order in memory."""

    random: np.random.Generator
    dtype: str = ""
    order: str = ""
    interface: str = ""
    kind: str = ""

    def pick(self, choices: Sequence[Any]) -> Any:
        return choices[int(self.random.integers(len(choices)))]

    def size(self, most: float, least: int = 1) -> int:
        """Even in its logarithm. Half are rounded to the multiples that models have."""
        n = int(math.exp(self.random.uniform(math.log(least), math.log(max(most, least) + 1))))
        return n - n % 32 if n >= 64 and self.random.random() < 0.5 else n

    def laid_out(self, x: Any) -> Any:
        """A NumPy or CuPy array in this order."""
        if self.order == "transposed":
            return x.copy("F")
        if self.order == "sliced":
            return np.concatenate([x, x[..., :3]], axis=-1)[..., : x.shape[-1]]
        return np.repeat(x, 2, axis=-1)[..., ::2] if self.order == "strided" else x

    def matrices_laid_out(self, x: Any) -> Any:
        """BLAS takes only matrices, and Fortran's order would interleave those of a batch."""
        return x.mT.copy().mT if self.order == "transposed" else self.laid_out(x)

    def op(self) -> tuple[list[object], Case]:
        """Its labels, and the case in C order."""
        op, left, sizes = self.pick(OPS), self.size(_MOST_ELEMENTS, 100), []
        for _ in range(self.pick((0, 1, 1, 1, 2, 3))):
            sizes.append(self.size(left // 2))
            left //= sizes[-1]
        shape = tuple(self.random.permutation([*sizes, left]).tolist())
        axis = self.pick(range(len(shape))) if op in ALONG_AN_AXIS else -1
        labels: list[object] = [op, dimensions(shape), f"axis {axis}" if op in ALONG_AN_AXIS else ""]
        return labels, make_case(op, shape, self.dtype, axis)

    def operands_laid_out(self, operands: Sequence[Any], case: Case) -> tuple[Any, ...]:
        shape = case.operands[case.op == "lookup"].shape
        return tuple(self.laid_out(x) if x.shape == shape else x for x in operands)

    def quantized(self) -> tuple[list[object], str, str, np.ndarray, tuple[int, ...]]:
        """Its labels, the format, the precision, the activations and the weight's shape."""
        format, precision, (m, n, k) = self.pick(NAMES), self.pick(("full", "int8")), self._sizes(64)
        n, k = whole_blocks((n, k), format)
        return (
            [format, dimensions((m, k, n)), precision],
            format,
            precision,
            normal((m, k), self.dtype),
            (n, k),
        )

    def dense(self) -> tuple[list[object], np.ndarray, np.ndarray]:
        m, n, k = self._sizes(1)
        batch = self.pick(((), (), (self.size(min(64, _MOST_ELEMENTS / (m * k + k * n + m * n))),)))
        x, w = normal((*batch, m, k), self.dtype), normal((*batch, k, n), self.dtype, seed=0)
        return ["matmul", dimensions((*batch, m, k, n)), ""], x, w

    def _sizes(self, least: int) -> tuple[int, int, int]:
        n, k = self.size(_LONGEST, least), self.size(_LONGEST, least)
        return self.size(min(_LONGEST // 4, _MOST_PRODUCTS / n / k)), n, k


def draws(
    seed: int, numbers: Sequence[int], dtypes: Sequence[str], interfaces: Sequence[str]
) -> Iterator[tuple[int, Draw]]:
    """Each has its own generator, so that `--only` can repeat one. The first interface has strides."""
    for number in numbers:
        draw = Draw(np.random.default_rng([seed, number]))
        dtype, order, interface, kind = map(draw.pick, (dtypes, _ORDERS, interfaces, _KINDS))
        yield number, Draw(draw.random, dtype, order if interface == interfaces[0] else "C", interface, kind)
