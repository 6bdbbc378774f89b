"""The kernels that run a formula over tiles of `(rows, columns)`. Reductions run along the columns."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from arrayops_kernels.cuda.common import locate, wait_for_turn
from arrayops_kernels.tracing import REDUCTIONS

_SUM, _MEAN, _MAX, _MIN, _PEAK, _EXPONENTIALS = map(constexpr, range(len(REDUCTIONS)))
_CHAIN = constexpr(32)  # Terms that can be added one by one in float32 within a millionth.
_INFINITY = constexpr(float("inf"))


class Strided(NamedTuple):
    """An array with its strides over the rows' axes and the columns', or none where it does not vary."""

    pointer: Any
    rows: Any
    columns: Any


class Span(NamedTuple):
    """Axes that are walked as one: its length, the extents for `locate`, and a tile's share."""

    length: Any
    extents: Any
    tile: Any


class Space(NamedTuple):
    """
    Attributes:
        parts: The programs that share a row, each of which takes `part` columns.
        ragged: Whether the last tile's mask would stop the loads of the others from being wide.
    """

    rows: Span
    columns: Span
    parts: Any
    part: Any
    ragged: Any
    threads: Any


@triton.jit
def _pointers(array: Strided, space: Space, rows: tensor, left: tensor, stop: tensor) -> tl.tuple:
    """And their mask."""
    pointers, mask = array.pointer + tl.zeros((1, 1), tl.int32), tl.full((1, 1), True, tl.int1)
    if len(array.rows) > 0:
        pointers += locate(rows, space.rows.extents, array.rows)
        mask &= rows < space.rows.length
    if len(array.columns) > 0:
        columns = left + tl.arange(0, space.columns.tile)[None, :]
        pointers += locate(columns, space.columns.extents, array.columns)
        mask &= columns < stop
    return pointers, mask


@triton.jit
def _loaded(
    inputs: tl.tuple, space: Space, rows: tensor, left: tensor, stop: tensor, F: tl.tuple
) -> tl.tuple:
    operands = ()
    for i in tl.static_range(len(inputs)):
        if inputs[i].pointer.dtype.is_ptr():
            pointers, mask = _pointers(inputs[i], space, rows, left, stop)
            x = tl.load(pointers, mask)
        else:
            x = inputs[i].pointer[None, None]
        operands += (x != 0 if F.conditions[i] else x.to(F.accumulator),)
    return operands


@triton.jit
def _store(array: Strided, x: tensor, space: Space, rows: tensor, left: tensor, stop: tensor) -> None:
    pointers, mask = _pointers(array, space, rows, left, stop)
    tl.store(pointers, x, mask)


@triton.jit
def _shift(peak: tensor) -> tensor:
    return tl.where(peak == -_INFINITY, 0.0, peak)


@triton.jit
def _sum(terms: tensor, space: Space) -> tensor:
    """Triton adds a thread's terms one by one, so where it has many they go in two rounds."""
    held: constexpr = terms.shape[0] * terms.shape[1] // space.threads
    if held > _CHAIN and terms.shape[1] > _CHAIN:
        first: constexpr = min(held, terms.shape[1]) // (_CHAIN // 2)
        terms = tl.sum(tl.reshape(terms, terms.shape[0], first, terms.shape[1] // first), 1)
    return tl.sum(terms, 1, keep_dims=True)


@triton.jit
def _reduced(terms: tensor, counts: tensor, inside: tensor, space: Space, KIND: constexpr) -> tl.tuple:
    """A reduction of a tile, and its peak. Exponentials are of `terms`, and each is taken `counts` times."""
    if KIND == _SUM or KIND == _MEAN:
        value = _sum(tl.where(inside, terms, 0.0), space)
    elif KIND == _MIN:
        value = tl.min(tl.where(inside, terms, _INFINITY), 1, keep_dims=True)
    else:
        value = tl.max(tl.where(inside, terms, -_INFINITY), 1, keep_dims=True)
    peak = value
    if KIND == _MAX or KIND == _MIN:  # Triton's overlook a NaN.
        value = tl.where(tl.max(inside & (terms != terms), 1, keep_dims=True) != 0, float("nan"), value)
    elif KIND == _EXPONENTIALS:
        value = _sum(tl.where(inside, counts * tl.exp(terms - _shift(peak)), 0.0), space)
    return value, peak


@triton.jit
def _merged(so_far: tl.tuple, more: tl.tuple, KIND: constexpr) -> tl.tuple:
    """Values run in float64, so that a long row loses nothing."""
    a, b, peak = so_far[0], more[0].to(tl.float64), tl.maximum(so_far[1], more[1])
    if KIND == _EXPONENTIALS:
        value = a * tl.exp(so_far[1] - _shift(peak)) + b * tl.exp(more[1] - _shift(peak))
    elif KIND == _SUM or KIND == _MEAN:
        value = a + b
    else:
        value = tl.where((a != a) | (a < b if KIND == _MIN else a > b), a, b)
    return value, peak


@triton.jit
def _nothing(space: Space, KIND: constexpr, DTYPE: constexpr) -> tl.tuple:
    least = tl.full((space.rows.tile, 1), -_INFINITY, DTYPE)
    start: constexpr = _INFINITY if KIND == _MIN else -_INFINITY if KIND == _MAX or KIND == _PEAK else 0.0
    return tl.full((space.rows.tile, 1), start, tl.float64), least


@triton.jit
def _inside(space: Space, left: tensor, stop: tensor) -> tensor:
    inside = left + tl.arange(0, space.columns.tile)[None, :] < stop
    return tl.broadcast_to(inside, space.rows.tile, space.columns.tile)


@triton.jit
def _share(space: Space) -> tl.tuple:
    """This program's rows and part."""
    program = tl.program_id(0)
    block, part = (program // space.parts).to(space.rows.length.dtype), program % space.parts
    return block * space.rows.tile + tl.arange(0, space.rows.tile)[:, None], part.to(
        space.columns.length.dtype
    )


class Frame(NamedTuple):
    """What the kernels know of a formula.

    Attributes:
        conditions: For each input, whether it is boolean.
    """

    accumulator: Any
    conditions: Any
    passes: Any


@triton.jit
def _all_passes(
    inputs: tl.tuple,
    results: tl.tuple,
    space: Space,
    rows: tensor,
    left: tensor,
    stop: tensor,
    F: Frame,
    FORMULA: constexpr,
) -> None:
    operands, count = _loaded(inputs, space, rows, left, stop, F), space.columns.length.to(F.accumulator)
    known = ()
    for p in tl.static_range(len(F.passes)):
        terms, values = FORMULA(p, operands, known, count)
        for i in tl.static_range(len(values)):
            _store(results[p][i], values[i], space, rows, left, stop)
        for i in tl.static_range(len(terms)):
            known += (_reduced(terms[i], 1.0, _inside(space, left, stop), space, F.passes[p][i])[0],)


@triton.jit
def at_once(
    inputs: tl.tuple, results: tl.tuple, space: Space, F: Frame, FORMULA: constexpr, OVERLAPS: constexpr
) -> None:
    """A tile is read once. It holds whole rows, unless the formula has no reduction.

    `results` has a tuple for each pass.
    """
    rows, part = _share(space)
    left = part * space.columns.tile
    wait_for_turn(OVERLAPS)
    if space.ragged and left + space.columns.tile <= space.columns.length:
        _all_passes(inputs, results, space, rows, left, left + space.columns.tile, F, FORMULA)
    else:
        _all_passes(inputs, results, space, rows, left, space.columns.length, F, FORMULA)


class Partials(NamedTuple):
    """Each part's reductions so far, as `(reductions, 2, rows, parts)`, or with the last two swapped."""

    pointer: Any
    stride: Any
    row_stride: Any
    part_stride: Any
    parts: Any
    tile: Any


@triton.jit
def _gathered(partials: Partials, number: constexpr, space: Space, rows: tensor, KIND: constexpr) -> tensor:
    parts = tl.arange(0, partials.tile)[None, :]
    inside = (parts < partials.parts) & (rows < space.rows.length)
    pointers = partials.pointer + 2 * number * partials.stride
    pointers += rows.to(tl.int64) * partials.row_stride + parts * partials.part_stride
    values = tl.load(pointers, inside)
    terms = tl.load(pointers + partials.stride, inside) if KIND == _EXPONENTIALS else values
    return _reduced(terms, values, inside, space, KIND)[0]


@triton.jit
def _one_tile(
    inputs: tl.tuple,
    results: tl.tuple,
    space: Space,
    rows: tensor,
    left: tensor,
    stop: tensor,
    known: tl.tuple,
    states: tl.tuple,
    F: Frame,
    FORMULA: constexpr,
    PASS: constexpr,
) -> tl.tuple:
    operands, count = _loaded(inputs, space, rows, left, stop, F), space.columns.length.to(F.accumulator)
    merged = ()
    terms, values = FORMULA(PASS, operands, known, count)
    for i in tl.static_range(len(values)):
        _store(results[PASS][i], values[i], space, rows, left, stop)
    for i in tl.static_range(len(states)):
        more = _reduced(terms[i], 1.0, _inside(space, left, stop), space, F.passes[PASS][i])
        merged += (_merged(states[i], more, F.passes[PASS][i]),)
    return merged


@triton.jit
def one_pass(
    inputs: tl.tuple,
    results: tl.tuple,
    space: Space,
    partials: Partials,
    F: Frame,
    FORMULA: constexpr,
    PASS: constexpr,
    OVERLAPS: constexpr,
) -> None:
    """For rows that no tile holds. It finishes the earlier reductions, and leaves its own in parts."""
    rows, part = _share(space)
    wait_for_turn(OVERLAPS)
    known = ()
    for p in tl.static_range(PASS):
        for i in tl.static_range(len(F.passes[p])):
            known += (_gathered(partials, len(known), space, rows, F.passes[p][i]),)
    states = ()
    for i in tl.static_range(len(F.passes[PASS])):
        states += (_nothing(space, F.passes[PASS][i], F.accumulator),)
    start = part * space.part
    length, whole = tl.minimum(space.part, space.columns.length - start), 0
    if space.ragged:
        whole = length // space.columns.tile
        for j in range(0, whole):
            left = start + j * space.columns.tile
            stop = left + space.columns.tile
            states = _one_tile(inputs, results, space, rows, left, stop, known, states, F, FORMULA, PASS)
    for j in range(whole, tl.cdiv(length, space.columns.tile)):
        left, stop = start + j * space.columns.tile, space.columns.length
        states = _one_tile(inputs, results, space, rows, left, stop, known, states, F, FORMULA, PASS)
    pointers = partials.pointer + rows.to(tl.int64) * partials.row_stride + part * partials.part_stride
    for i in tl.static_range(len(states)):
        for half in tl.static_range(2 if F.passes[PASS][i] == _EXPONENTIALS else 1):
            tl.store(
                pointers + (2 * (len(known) + i) + half) * partials.stride,
                states[i][half],
                rows < space.rows.length,
            )


@triton.jit
def look_up(
    table: tensor, step: tensor, codes: Strided, out: Strided, space: Space, OVERLAPS: constexpr
) -> None:
    rows, part = _share(space)
    left = part * space.columns.tile
    wait_for_turn(OVERLAPS)
    pointers, mask = _pointers(codes, space, rows, left, space.columns.length)
    entries = tl.load(table + tl.load(pointers, mask, 0).to(tl.int32) * step)
    _store(out, entries, space, rows, left, space.columns.length)
