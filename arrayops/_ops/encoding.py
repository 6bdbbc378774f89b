"""From values to codes."""

import functools
import operator
from math import prod

import numpy as np
from array_api_compat import device

from arrayops import _dispatch
from arrayops._arrays import (
    Array,
    at_once,
    cast,
    dtype_name,
    float_name,
    is_number,
    known,
    namespace_of,
    normalize_axis,
    pad,
    runs_of,
)
from arrayops._dispatch import Call, portable
from arrayops._formats import FORMATS, Format, Scheme, find_format
from arrayops._formats.format import Label, label
from arrayops._formats.layout import unpacked
from arrayops._formats.rounding import Encoder
from arrayops._operands import on_its_device
from arrayops._ops import reductions, searching
from arrayops._ops.decoding import dequantize
from arrayops._ops.moving import returned
from arrayops._ops.parts import assemble
from arrayops._quantized import QuantizedArray

_ENCODED_AT_ONCE = 1 << 17  # Elements. An encoder's temporaries then stay in cache.


def quantize(
    x: Array, /, format: str | Scheme, *, axis: int = -1, importance: Array | None = None
) -> QuantizedArray:
    """Encode a matrix or a batch of them, with groups along `axis`, which is one of the last two.

    A weight of shape (out, in) takes the default axis and is used as `x @ q.mT`; one of shape (in, out)
    takes `axis=-2` and is used as `x @ q`. An axis of any length is padded in memory.

    The k-quants, iq4_nl and iq4_xs search for the scales with the least error, and so do other formats
    when they get `importance`. The search runs on the host, and its result returns to `x`'s device.

    Args:
        importance: What a squared error costs at each place along `axis`, such as the mean square of the
            activations that meet it. Its shape is `(K,)`, or broadcasts to `(*batch, K)`.

    Raises:
        ValueError: For a value that is not finite or is too large for the format's scales. Where
            the values are traced, its block becomes NaN instead.
        TypeError: For a search of traced or lazy values, as under `jit` or with Dask.
    """
    chosen, x = find_format(format), dequantize(x)
    float_name(x.dtype, namespace_of(x), "x")
    if chosen.encoder is None:
        names = ", ".join(name for name, each in FORMATS.items() if each.encoder)
        raise NotImplementedError(f"{chosen.name} can be read but not encoded; `quantize` writes {names}")
    if x.ndim < 2:
        raise ValueError(f"x must have at least 2 dimensions, not shape {tuple(x.shape)}")
    if normalize_axis(axis, x.ndim) < x.ndim - 2:
        raise ValueError(f"axis must be one of the last two of shape {tuple(x.shape)}, not {axis}")
    transposed = axis % x.ndim == x.ndim - 2
    if importance is not None or chosen.encoder.encode is None:
        return _searched(x, format, transposed, importance)
    result: tuple[QuantizedArray, Array] = _dispatch.run(_plan_quantize, (format, transposed), x)
    q, within = result
    if known(within, wait=True) is not None and not within:
        _check_each(x, chosen, transposed)
    return q


def _label(asked: str | Scheme) -> Label:
    format = find_format(asked)
    return label(format.name, asked if isinstance(asked, Scheme) else format.scheme)


def _searched(x: Array, asked: str | Scheme, transposed: bool, importance: Array | None) -> QuantizedArray:
    format = find_format(asked)
    if reason := searching.refusal(format.scheme):
        raise ValueError(f"{format.name} cannot use importance: {reason}")
    host = searching.visible(x, "x")
    stored = host.mT if transposed else host
    weights = None if importance is None else searching.checked_importance(importance, stored.shape)
    if host.size:
        extremes = np.array([reductions.min(host), reductions.max(host)], np.float64)
        assert format.encoder
        if not _plainly_within(extremes, format.encoder, format.scheme):
            _check_each(host, format, transposed)
    q = searching.search(stored, weights, format.scheme, _label(asked))
    placed: QuantizedArray = returned(q.mT if transposed else q, x)
    return placed


def _plan_quantize(asked: str | Scheme, transposed: bool, x: Array) -> Call:
    """The call also says whether all values were within the format's limits."""
    xp, format = namespace_of(x), find_format(asked)
    scheme, dtype = format.scheme, dtype_name(x.dtype, xp)

    def definition(x: Array) -> tuple[QuantizedArray, Array]:
        stored = xp.matrix_transpose(x) if transposed else x
        *leading, k = stored.shape
        count = prod(leading)
        columns = [xp.reshape(stored, (count, k)), *_matrix_extremes(stored, scheme)]
        runs = runs_of(count, at_once(x, count, _ENCODED_AT_ONCE, k))
        *parts, within = zip(*(_encode(format, *(a[run, ...] for a in columns)) for run in runs), strict=True)
        codes, *factors = (xp.reshape(xp.concat(part), (*leading, *part[0].shape[1:])) for part in parts)
        q = assemble(unpacked(scheme.stored(k)), _label(asked), k, codes, factors, dtype)
        return q.mT if transposed else q, functools.reduce(operator.and_, within)

    return portable(definition, x)


def _matrix_extremes(stored: Array, scheme: Scheme) -> list[Array]:
    """Where a scale serves a whole matrix: for each row, its matrix's lowest and highest values."""
    xp, rows = namespace_of(stored), tuple(stored.shape[:-1])
    if scheme.group != "tensor" and scheme.block_dtype != "float32":
        return []
    if 0 in stored.shape:
        return [xp.zeros((prod(rows), 1, 1), dtype=xp.float32, device=device(stored))] * 2
    extremes = (cast(reduce(stored, axis=(-2, -1)), "float32") for reduce in (reductions.min, reductions.max))
    return [xp.reshape(xp.broadcast_to(value[..., None], rows), (-1, 1, 1)) for value in extremes]


def _groups(rows: Array, scheme: Scheme) -> Array:
    k = rows.shape[-1]
    group = min(scheme.columns(k), max(k, scheme.stored(k).group))
    count = -(-k // group)
    padded = pad(cast(rows, "float32"), count * group, axis=-1)
    return namespace_of(rows).reshape(padded, (*rows.shape[:-1], count, group))


def _encode(format: Format, rows: Array, *matrix: Array) -> list[Array]:
    """What `assemble` takes, and whether all groups fit. Any other gets every bit set."""
    xp, scheme, groups, bad = namespace_of(rows), format.scheme, _groups(rows, format.scheme), None
    assert format.encoder
    assert format.encoder.encode
    judged = xp.concat(matrix, axis=-1) if matrix else groups
    if not _plainly_within(judged, format.encoder, scheme):
        bad = xp.any(_outside(judged, format)[0], axis=-1, keepdims=True)
        groups = xp.where(bad, xp.zeros_like(groups), groups)
        matrix = tuple(xp.where(bad, xp.zeros_like(value), value) for value in matrix)
    fields, buffers = format.encoder.encode(groups, scheme, *matrix), []
    for name, kind in scheme.stored(rows.shape[-1]).fields.items():
        values = fields[name]
        if bad is not None:
            values = xp.where(bad, xp.full_like(values, -1 if kind.bits > 8 else 2**kind.bits - 1), values)
        if kind.bits > 8:
            values = xp.concat([values >> shift & 0xFF for shift in range(0, kind.bits, 8)], axis=-1)
        buffers.append(xp.astype(values, xp.uint8, copy=False))
    buffers[0] = xp.reshape(buffers[0], (rows.shape[0], prod(groups.shape[1:])))
    return [*buffers, True if bad is None else ~xp.any(bad)]


def _plainly_within(groups: Array, encoder: Encoder, scheme: Scheme) -> bool:
    """A quick look at the extremes, where the values can be seen."""
    xp = namespace_of(groups)
    if 0 in groups.shape or known(groups) is None:
        return 0 in groups.shape
    low, high = encoder.limits(xp.min(groups), scheme)
    return bool(xp.min(groups) >= low and xp.max(groups) <= min(high, -low))


def _outside(groups: Array, format: Format) -> tuple[Array, float, Array]:
    """Which values the format cannot hold, and its limits."""
    xp = namespace_of(groups)
    assert format.encoder
    lowest = xp.min(xp.where(xp.isfinite(groups), groups, xp.zeros_like(groups)), axis=-1, keepdims=True)
    low, high = format.encoder.limits(lowest, format.scheme)
    return ~((groups >= low) & (groups <= high)), low, high


@on_its_device
@np.errstate(all="ignore")
def _check_each(x: Array, format: Format, transposed: bool) -> None:
    """Raise ValueError for the first value that the format cannot hold."""
    xp = namespace_of(x)
    groups = _groups(xp.matrix_transpose(x) if transposed else x, format.scheme)
    outside, low, high = _outside(groups, format)
    if not xp.any(outside):
        return
    first = int(xp.argmax(xp.astype(outside, xp.uint8)))
    *batch, n, group, column = (int(i) for i in np.unravel_index(first, groups.shape))
    limit = high if is_number(high) else float(high[(*batch, n, group, 0)])
    column += group * groups.shape[-1]
    position = (*batch, column, n) if transposed else (*batch, n, column)
    raise ValueError(
        f"cannot quantize {float(x[position]):g} at {position}: "
        f"{format.name} holds finite values from {low:g} to {limit:g} there"
    )
