"""AWQ's GEMM layout. A word of `qweight` or `qzeros` holds the nibbles of eight outputs, out of order."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from arrayops._io.arrays import dense_view
from arrayops._io.checkpoints import groups, schemes
from arrayops._io.checkpoints.bits import Bytes, Words, ceil_div, column_codes, exchange, slabs, transposed
from arrayops._io.checkpoints.gptq import group_size
from arrayops._io.checkpoints.parts import SCALES, WORDS, Checkpoint, Parts, raw
from arrayops._io.checkpoints.settings import Settings
from arrayops._io.tensors import Module
from arrayops._quantized import QuantizedArray

_OUTPUTS = (0, 2, 4, 6, 1, 3, 5, 7)  # Of a word's nibbles, from the lowest.
_INPUTS_AT_ONCE = 128  # They fill a cache line of each output's stream.


def modules(checkpoint: Checkpoint, settings: Settings) -> Iterator[Module]:
    for key in ("version", "format", "checkpoint_format"):
        settings.choice(key, ["gemm"], "gemm")
    if settings.get("backend") == "llm-awq":
        raise settings.unsupported("backend")
    settings.forbid("rotation")
    settings.choice("bits", [4])
    group, symmetric = group_size(settings), not settings.choice("zero_point", (True, False), True)
    for parts in checkpoint.having("qweight", "qzeros"):
        yield _module(parts, group, symmetric)


def _module(parts: Parts, group: int, symmetric: bool) -> Module:
    codes = parts.matrix("qweight", WORDS)
    k, words = codes.form.shape
    count = ceil_div(k, group)
    zeros, scales = (
        parts.take("qzeros", WORDS, (count, words)),
        parts.take("scales", SCALES, (count, 8 * words)),
    )
    if parts.type_of("g_idx"):
        raise parts.refusal("has a 'g_idx', which AWQ does not define")

    def build(**options: Any) -> QuantizedArray:
        packed = raw(zeros, "uint32")
        points = None if symmetric and (packed == 0x88888888).all() else _zero_points(packed)
        stream = _stream(raw(codes, "uint32"))
        return schemes.integers(
            stream, k, 4, groups.along_rows(group, k), dense_view(scales).T, points, **options
        )

    return parts.module("awq", (8 * words, k), scales.form.type, build)


def _zero_points(words: Words) -> Bytes:
    points = column_codes(transposed(words), 4).reshape(-1, 8, len(words))
    return points.take(np.argsort(_OUTPUTS), axis=1).reshape(-1, len(words))


def _stream(words: Words) -> Bytes:
    """The words of eight inputs are a square of nibbles, whose transpose has a word for each output."""
    if short := -len(words) % 8:
        words = np.pad(words, ((0, short), (0, 0)))
    squares = words.reshape(-1, 8, words.shape[1])
    out = np.empty((words.shape[1], 8, len(squares)), np.uint32)
    for slab in slabs(len(squares), squares[0].nbytes, _INPUTS_AT_ONCE // 8):
        rows = squares[slab].swapaxes(0, 1).copy()
        exchange(rows)
        for nibble, output in enumerate(_OUTPUTS):
            transposed(rows[nibble], out[:, output, slab])
    return out.reshape(-1, len(squares)).view(np.uint8)
