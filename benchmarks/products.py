"""Contestants that multiply by several copies of a weight in turn."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

import arrayops as ao
from benchmarks import machine
from benchmarks.checks import Expected, product
from benchmarks.options import Shape
from benchmarks.timing import Contestant
from benchmarks.weights import BLOCKS, random_blocks, random_weight


def in_turn(weights: Sequence[Any], rows: int) -> Sequence[Any]:
    return weights if rows <= machine.STREAMED_ROWS else weights[:1]


def arrayops_product(
    name: str, x: np.ndarray, weights: Sequence[Any], expected: Expected, precision: Any = "full"
) -> Contestant:
    matmul, (*rest, last) = ao.matmul, weights

    def run() -> Any:
        for weight in rest:
            matmul(x, weight, precision=precision)
        return matmul(x, last, precision=precision)

    return Contestant(name, run, expected, ours=True, calls=len(weights))


def numpy_product(name: str, x: np.ndarray, weights: Sequence[np.ndarray], expected: Expected) -> Contestant:
    *rest, last = weights

    def run() -> Any:
        for weight in rest:
            x @ weight
        return x @ last

    return Contestant(name, run, expected, calls=len(weights))


class Weight:
    """One quantized matrix of shape (N, K), in enough copies for each of the counts of `rows`."""

    def __init__(self, format: str, shape: Shape, rows: Sequence[int]) -> None:
        self.format, self._shape, first = format, shape, random_weight(format, shape)
        self.nbytes = self.blocks.nbytes if format in BLOCKS else first.nbytes
        count = machine.copies(first.nbytes) if min(rows) <= machine.STREAMED_ROWS else 1
        self.copies = [copy.copy(first).mT for _ in range(count)]
        self.dense: np.ndarray = np.ascontiguousarray(ao.dequantize(self.copies[0].mT)).T

    @cached_property
    def blocks(self) -> np.ndarray:
        return random_blocks(self.format, self._shape)

    @cached_property
    def _exact(self) -> np.ndarray:
        return self.dense.astype(np.float64)

    def expected(self, x: np.ndarray, precision: str) -> Expected:
        return product(x, self._exact, "float32", precision)

    def contestant(self, x: np.ndarray, precision: str) -> Contestant:
        weights, expected = in_turn(self.copies, len(x)), self.expected(x, precision)
        return arrayops_product(f"{self.format} {precision}", x, weights, expected, precision)

    def floor(self, rows: int, threads: int) -> float:
        """The least time that a target may ask for. It counts the file's bytes, not those of our layout."""
        if rows > machine.STREAMED_ROWS:
            return 0.0
        return machine.reading_seconds(self.nbytes, threads) / machine.BANDWIDTH_SHARE
