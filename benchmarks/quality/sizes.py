"""Size against quality: the KL divergence of a model in each format from the model itself."""

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import arrayops as ao
from benchmarks.quality.model import Matrix, Model, divergence
from benchmarks.report import heading, row, say

SEARCHED = ("q2_k", "q3_k", "iq4_xs", "iq4_nl", "q4_k", "q5_k", "q6_k")
ROUNDED = ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0")
COLUMNS = ("arrayops", "llama.cpp", "arrayops with importance", "llama.cpp with importance")

_UNWEIGHTED = ("mxfp4", "nvfp4", "fp8", "int8")
_SCHEMES = (ao.Scheme(3, 64, symmetric=False), ao.Scheme(4, 64, symmetric=False), ao.Scheme(6, 64))

FORMATS: dict[str, str | ao.Scheme] = {name: name for name in (*SEARCHED, *ROUNDED, "nf4", *_UNWEIGHTED)}
FORMATS |= {repr(scheme): scheme for scheme in _SCHEMES}

Encoder = Callable[[Any, Any, Any], ao.QuantizedArray]  # Of a matrix, a format, and importance or None.


class Point(NamedTuple):
    """`divergences` are by column."""

    format: str
    bits: float
    divergences: dict[str, float]


def _ours(x: Any, format: Any, importance: Any) -> ao.QuantizedArray:
    return ao.quantize(x, format, importance=importance)


def _theirs(x: Any, format: Any, importance: Any) -> ao.QuantizedArray:
    from benchmarks.peers.ggml_encoders import encode

    return ao.from_bytes(encode(x, format, importance), format, x.shape)


def _contestants(name: str, peer: bool) -> Iterator[tuple[str, Encoder, bool]]:
    for column in COLUMNS:
        ours, weighted = column.startswith("arrayops"), column.endswith("importance")
        known = ours or (peer and name in (*SEARCHED, *ROUNDED, "mxfp4"))
        if known and not (weighted and name in _UNWEIGHTED):
            yield column, _ours if ours else _theirs, weighted


def bits(q: ao.QuantizedArray) -> float:
    """For each weight, with no padding, and each scale counted once."""
    scheme, k = q.scheme, q.shape[-1]
    shared = {
        "row": k,
        "tensor": prod(q.shape),
        scheme.block if scheme.block_dtype == "float32" else 0: q.size,
    }
    return float(
        sum(field.bits / shared.get(field.columns, field.columns) for field in scheme.fields.values())
    )


def _quantized(matrix: Matrix, format: Any, encoder: Encoder, weighted: bool) -> ao.QuantizedArray:
    x, importance = matrix.folded(256) if format in SEARCHED else matrix
    return encoder(x, format, importance if weighted else None)


def run(model: Model, passages: Sequence[list[int]], names: Sequence[str], peer: bool) -> list[Point]:
    say("## Size against quality")
    want, points = list(model.predictions(passages)), []
    heading(["format", "bits a weight", "MB", *COLUMNS])
    weights = sum(matrix.values.size for matrix in model.matrices)
    for name in names:
        divergences, total = {}, 0.0
        for column, encoder, weighted in _contestants(name, peer):
            values, total = [], 0.0
            for matrix in model.matrices:
                q = _quantized(matrix, FORMATS[name], encoder, weighted)
                values.append(ao.dequantize(q).reshape(matrix.values.shape))
                total += bits(q) * q.size
            divergences[column] = divergence(want, model.predictions(passages, values))
        points.append(Point(name, total / weights, divergences))
        cells = (f"{divergences[column]:#.3g}" if column in divergences else "" for column in COLUMNS)
        row([name, f"{total / weights:.2f}", f"{total / 8e6:.1f}", *cells])
    print()
    return points
