"""A model whose matrices can be replaced, the texts that it reads, and how far its predictions move."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np

import arrayops as ao
import checkpoint
from benchmarks.quality import ROOT
from llama import Layer, Linear, Llama, Weights

CONTEXT = 512  # Tokens in a passage. Each is read on its own.
TOPICS = ("objects", "execmodel", "types", "formatstrings", "import", "comparisons", "debugger", "typesseq")

_CALIBRATION_PASSAGES = 4


class Matrix(NamedTuple):
    """float32 `(out, in)`, and the mean square of each input over the calibration text."""

    values: np.ndarray
    importance: np.ndarray

    def folded(self, span: int) -> "Matrix":
        """With as few neighbouring rows joined as make whole blocks of `span` columns."""
        rows = span // np.gcd(span, self.values.shape[1])
        return Matrix(self.values.reshape(-1, rows * self.values.shape[1]), np.tile(self.importance, rows))


class _Listening(Llama):
    """Sums the squares of what each weight is multiplied by."""

    squares: dict[int, Any]

    def _linear(self, linear: Linear, x: Any, residual: Any = None) -> Any:
        key = id(linear.weight)
        self.squares[key] = self.squares.get(key, 0) + np.mean(np.square(x, dtype=np.float64), axis=0)
        return super()._linear(linear, x, residual)


class Model:
    """
    Attributes:
        matrices: Those of attention and feed-forward. The decoder stacks projections of one input.
    """

    def __init__(self, name: str) -> None:
        self._llama, self._tokenizer = checkpoint.load(name, np, None, "full")
        listening = _Listening(np, self._llama.config, self._llama.weights, "full")
        listening.squares = {}
        tokens = self._tokenizer.encode((ROOT / "LICENSE").read_text(encoding="utf-8"), chat=False)
        for start in range(0, _CALIBRATION_PASSAGES * CONTEXT, CONTEXT):
            listening(tokens[start : start + CONTEXT], listening.empty_cache(CONTEXT))
        self.matrices: list[Matrix] = []

        def note(weight: Any) -> Any:
            squares = listening.squares[id(weight)] / _CALIBRATION_PASSAGES
            self.matrices.append(Matrix(ao.dequantize(weight.mT), squares.astype(np.float32)))
            return weight

        self._replaced(note)

    def passages(self, count: int) -> list[list[int]]:
        """The starts of pages of Python's reference manual, which comes with the interpreter."""
        return [self._tokenizer.encode(topics[name], chat=False)[:CONTEXT] for name in TOPICS[:count]]

    def predictions(self, passages: Sequence[list[int]], values: Sequence[Any] = ()) -> Iterator[np.ndarray]:
        """For each passage, the log probabilities after each token. `values` stand in for the matrices."""
        llama, remaining = self._llama, iter(values)
        weights = self._replaced(lambda _: next(remaining).mT) if values else llama.weights
        for tokens in passages:
            pasts = llama.empty_cache(len(tokens)).layers
            yield ao.log_softmax(
                llama.forward(weights, pasts, np.asarray(tokens), 0, len(tokens), slice(None))[0]
            )

    def _replaced(self, change: Callable[[Any], Any]) -> Weights:
        def linear(old: Linear) -> Linear:
            return old._replace(weight=change(old.weight))

        def layer(old: Layer) -> Layer:
            return old._replace(
                qkv=tuple(map(linear, old.qkv)),
                output=linear(old.output),
                gate_up=tuple(map(linear, old.gate_up)),
                down=linear(old.down),
            )

        return self._llama.weights._replace(layers=tuple(map(layer, self._llama.weights.layers)))


def divergence(want: Sequence[np.ndarray], got: Iterator[np.ndarray]) -> float:
    """The mean over tokens of KL(want ‖ got), in nats."""
    each = [np.sum(np.exp(p) * (p - q), axis=-1, dtype=np.float64) for p, q in zip(want, got, strict=True)]
    return float(np.concatenate(each).mean())


def digest(passages: Sequence[list[int]]) -> str:
    """The manual changes a little between versions of Python."""
    return hashlib.sha256(repr(passages).encode()).hexdigest()[:8]
