"""GPTQ. Codes are streams down the columns of `qweight`, and zero points are streams along `qzeros`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from arrayops._io.arrays import dense_view
from arrayops._io.checkpoints import groups, schemes
from arrayops._io.checkpoints.bits import Bytes, Words, ceil_div, column_codes, reordered, transposed
from arrayops._io.checkpoints.parts import SCALES, WORDS, Checkpoint, Parts, raw
from arrayops._io.checkpoints.settings import Settings, is_size
from arrayops._io.tensors import Module
from arrayops._quantized import QuantizedArray

_WIDTHS = (2, 3, 4, 8)
_VERSIONS = ("gptq", "gptq_v2")
_FLAGS = (True, False)
_ONE_GROUP = 2**62


class _Variant(NamedTuple):
    bits: int
    group: int
    symmetric: bool
    act_order: bool


def modules(checkpoint: Checkpoint, settings: Settings) -> Iterator[Module]:
    settings.forbid("is_marlin_format", "rotation")
    settings.choice("pack_dtype", ["int32"], "int32")
    version = settings.choice("checkpoint_format", _VERSIONS, settings.choice("format", _VERSIONS, "gptq"))
    settings.choice("format", [version], version)
    default = _variant(settings)
    # `dynamic` is keyed by patterns for the names in a running model, which may not be those in its file.
    # The shapes of a module's tensors tell which of the overrides it has.
    overrides = settings.section("dynamic")
    variants = {default: None} | {
        _variant(overrides.section(pattern), default): None
        for pattern in overrides.values
        if not pattern.startswith("-:")
    }
    for parts in checkpoint.having("qweight", "qzeros"):
        yield _module(parts, list(variants), less_one=version == "gptq")


def group_size(settings: Settings, default: int | None = None) -> int:
    size = settings.get("group_size", default)
    if size != -1 and not is_size(size):
        raise settings.unsupported("group_size", "a positive integer or -1")
    return _ONE_GROUP if size == -1 else int(size)


def _variant(settings: Settings, default: _Variant | None = None) -> _Variant:
    bits, group, symmetric, act_order = default or (None, -1, True, False)
    return _Variant(
        settings.choice("bits", _WIDTHS, bits),
        group_size(settings, group),
        settings.choice("sym", _FLAGS, symmetric),
        settings.choice("desc_act", _FLAGS, act_order),
    )


def _module(parts: Parts, variants: list[_Variant], less_one: bool) -> Module:
    codes, zeros = parts.matrix("qweight", WORDS), parts.matrix("qzeros", WORDS)
    scales = parts.matrix("scales", SCALES)
    (words, n), count = codes.form.shape, scales.form.shape[0]
    index = parts.optional("g_idx", ("int32", "int64"))
    if index and len(index.form.shape) != 1:
        raise parts.refusal(f"has {index.name!r} of shape {index.form.shape}, which must be a vector")

    def columns(bits: int) -> int:
        return index.form.shape[0] if index else words * 32 // bits

    def fits(variant: _Variant) -> bool:
        bits, k = variant.bits, columns(variant.bits)
        needed = ceil_div(k * bits, 32), ceil_div(k, variant.group), ceil_div(n * bits, 32)
        return needed == (words, count, zeros.form.shape[1])

    fitting = list(filter(fits, variants))
    if len({(v.bits, None if index or count == 1 else v.group) for v in fitting}) != 1:
        shapes = ", ".join(f"{t.name!r} {t.form.shape}" for t in (codes, zeros, scales, index) if t)
        which = "more than one" if fitting else "no"
        raise parts.refusal(f"has shapes that fit {which} 'bits' and 'group_size' in its config: {shapes}")
    bits, group, _, _ = fitting[0]
    k, symmetric = columns(bits), any(variant.symmetric for variant in fitting)
    parts.take("scales", SCALES, (count, n))
    parts.take("qzeros", WORDS, (count, zeros.form.shape[1]))
    if count > 1 and any(variant.act_order for variant in fitting):
        parts.take("g_idx", None)

    def build(**options: Any) -> QuantizedArray:
        runs = groups.indexed(parts, dense_view(index), count) if index else groups.Columns(group)
        points = _zero_points(raw(zeros, "uint32"), bits, less_one)[:n]
        stream = transposed(raw(codes, "uint32"))
        if runs.order is not None:
            reordered(stream, bits, runs.order, out=stream)
        return schemes.integers(
            stream.view(np.uint8),
            k,
            bits,
            groups.along_rows(runs.size, k),
            runs.pick(dense_view(scales).T),
            None if symmetric and (points == 1 << bits - 1).all() else runs.pick(points),
            permutation=runs.order,
            **options,
        )

    return parts.module("gptq", (n, k), scales.form.type, build)


def _zero_points(words: Words, bits: int, less_one: bool) -> Bytes:
    """A row for each output. Version 1 takes one from every field by one subtraction from the whole word,
    so a zero point of 0 borrows from the next. At 3 bits, where fields cross words, each wraps alone.
    """
    mask = (1 << bits) - 1
    if less_one and bits != 3:
        words = words + np.uint32(0xFFFFFFFF // mask)
    points = column_codes(transposed(words), bits)
    if less_one and bits == 3:
        points += 1
        points &= mask
    return points
