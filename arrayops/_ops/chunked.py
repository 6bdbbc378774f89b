"""Ops on arrays that are held in chunks, as Dask's are. Each chunk goes to the op for its own library.

What runs on a chunk may be pickled for another process, so it holds names and schemes, and no layout.
"""

from collections.abc import Hashable, Sequence
from functools import partial
from math import prod
from operator import mul
from typing import Any, NamedTuple

from arrayops import _dispatch, _formulas
from arrayops._arrays import Array, Shape, along, cast, dtype_named, is_number, namespace_of
from arrayops._dispatch import Call
from arrayops._formats.format import label
from arrayops._formats.layout import TILE_ROWS, tiled
from arrayops._formats.scheme import Scheme
from arrayops._formulas import Formula
from arrayops._libraries import adapter_of
from arrayops._quantized import QuantizedArray
from arrayops._storage import Chunks, Labelled

_TILES_TO_ROWS = partial(mul, TILE_ROWS)


def is_chunked(x: Array) -> bool:
    return adapter_of(x).chunks is not None


def _chunks(x: Array) -> Chunks:
    chunks = adapter_of(x).chunks
    assert chunks
    return chunks


def _map(
    function: Call, operands: Sequence[Labelled], labels: Sequence[Hashable], dtype: str, sizes: Any
) -> Array:
    like = next(x for x, own in operands if own is not None)
    return _chunks(like).map(function, operands, labels, dtype_named(dtype, namespace_of(like)), sizes)


def _whole(count: int) -> list[Hashable]:
    """Labels that nothing else has."""
    return [object() for _ in range(count)]


def _lined_up(own: Shape, labels: Sequence[Hashable], shape: Shape) -> list[Hashable]:
    """The labels of the axes `own`, which broadcast to `shape`."""
    skip = len(shape) - len(own)
    return [
        name if n == full else object()
        for n, name, full in zip(own, labels[skip:], shape[skip:], strict=True)
    ]


def _broadcasting(x: Any, labels: Sequence[Hashable], shape: Shape) -> Labelled:
    return x, None if x is None or is_number(x) else _lined_up(x.shape, labels, shape)


class _Form(NamedTuple):
    """All of a quantized array but its tiles. Without `n`, every row of a tile counts."""

    stored: Scheme
    format: str
    scheme: Scheme
    transposed: bool
    n: int | None
    k: int

    @staticmethod
    def of(q: QuantizedArray, *, cut: bool) -> "_Form":
        n, k = q._matrix
        return _Form(q._layout.scheme, q.format, q.scheme, q._transposed, None if cut else n, k)

    def around(self, tiles: Sequence[Array]) -> QuantizedArray:
        matrix = tiles[0].shape[-3] * TILE_ROWS if self.n is None else self.n, self.k
        shown = label(self.format, self.scheme)
        return QuantizedArray(
            tiles, tiled(self.stored), matrix, label=shown, dtype="float32", transposed=self.transposed
        )


# Formulas


def formula(
    plan: Call,
    chosen: Formula,
    shape: Shape,
    axes: Shape,
    each: str | None,
    rows: str | None,
    keepdims: bool,
    wide: str,
    *operands: Any,
) -> Any:
    """What `fuse` describes. `plan` is its planner for a chunk, and `wide` the accumulator."""
    if each is None and rows:
        reduced = _reduced(plan, chosen, operands[0], axes, rows, wide)
        return reduced if keepdims else namespace_of(reduced).squeeze(reduced, axis=axes)
    assert each
    labels = [("whole", axis) if axis in axes else axis for axis in range(len(shape))]
    labelled = [_broadcasting(x, labels, shape) for x in operands]
    run = partial(_on_chunk, plan, (repr(chosen), axes, each, rows, False))
    lengths = {axis: shape[axis] for axis in axes}
    values = _map(partial(run, 0), labelled, range(len(shape)), each, lengths)
    if rows is None:
        return values
    return values, _map(partial(run, 1), labelled, [i for i in range(len(shape)) if i not in axes], rows, {})


def _reduced(plan: Call, chosen: Formula, x: Array, axes: Shape, dtype: str, wide: str) -> Array:
    """Each chunk is reduced, and then the results are, so that no axis needs to fit one process."""
    every = range(x.ndim)

    def step(chosen: Formula, x: Array, own: Sequence[Hashable], dtype: str, size: Any) -> Array:
        run = partial(_on_chunk, plan, (repr(chosen), axes, None, dtype, True), 0)
        return _map(run, [(x, own)], every, dtype, dict.fromkeys(axes, size))

    if any(_chunks(x).is_cut(x, axis) for axis in axes) and x.size:
        if chosen is _formulas.mean:
            total = _reduced(plan, _formulas.total, x, axes, wide, wide)
            return cast(total / prod(x.shape[axis] for axis in axes), dtype)
        x = step(chosen, x, every, wide, lambda _: 1)
    return step(chosen, x, [object() if axis in axes else axis for axis in every], dtype, 1)


def _on_chunk(plan: Call, options: tuple[Hashable, ...], output: int, *operands: Any) -> Array:
    results = _dispatch.run(plan, options, *operands)
    return results[output] if isinstance(results, tuple) else results


# Quantized arrays


def decoded(dequantize: Call, dtype: str, q: QuantizedArray, rows: None) -> Array:
    batch, (n, k) = range(len(q._batch)), q._matrix
    operands = [(tiles, [*batch, "n", *_whole(2)]) for tiles in q._tiles]
    labels = [*batch, *(("k", "n") if q._transposed else ("n", "k"))]
    run = partial(_decode, dequantize, _Form.of(q, cut=True), dtype)
    return _map(run, operands, labels, dtype, {"n": _TILES_TO_ROWS, "k": k})[along(q._row_axis, slice(0, n))]


def _decode(dequantize: Call, form: _Form, dtype: str, *tiles: Array) -> Array:
    return dequantize(form.around(tiles), dtype=dtype)


def sums_across_chunks(x1: Array, x2: Array) -> bool:
    """Whether a product is of dense arrays whose inner axis is cut, and may be too long to join."""
    if isinstance(x1, QuantizedArray) or isinstance(x2, QuantizedArray):
        return False
    return _chunks(x1).is_cut(x1, -1) or _chunks(x2).is_cut(x2, max(0, x2.ndim - 2))


def product(
    matmul: Call,
    first: bool,
    shape: Shape,
    dtype: str,
    x: Array,
    weight: Array,
    scale: Any,
    bias: Any,
    index: Array | None,
    *,
    terms: bool = False,
) -> Array:
    """A result of `shape`, by `matmul` of each chunk's operands. The weight may come `first`.

    With `terms`, it has a last axis to sum over, with an entry for each chunk of the inner axis.
    """
    ranks = (weight.ndim, x.ndim) if first else (x.ndim, weight.ndim)
    outer = [name for name, rank in zip("mn", ranks, strict=True) if rank > 1]
    batch, (mine, its) = shape[: len(shape) - len(outer)], "nm" if first else "mn"
    labels: list[Hashable] = [*range(len(batch)), *outer]

    def matrix(operand: Array, name: str) -> list[Hashable]:
        return ["k"] if operand.ndim == 1 else ["m", "k"] if name == "m" else ["k", "n"]

    chosen, skipped = ((), 0) if index is None else (tuple(index.shape), 1)
    lined = _lined_up((*chosen, *weight.shape[skipped:-2]), range(len(batch)), batch)
    stack = [*_whole(skipped), *lined[len(chosen) :]]
    operands: list[Labelled] = [
        (x, [*_lined_up(x.shape[:-2], range(len(batch)), batch), *matrix(x, mine)]),
        _broadcasting(scale, labels, shape),
    ]
    routes: Labelled = index, None if index is None else lined[: len(chosen)]
    if not isinstance(weight, QuantizedArray):
        operands += [_broadcasting(bias, labels, shape), routes, (weight, [*stack, *matrix(weight, its)])]
        run = partial(_multiply, matmul, first, None)
        if terms:
            return _map(partial(_as_term, run), operands, [*labels, "k"], dtype, {"k": lambda _: 1})
        return _map(run, operands, labels, dtype, {})
    # Chunks of tiles give chunks of the result, unless they are summed over or must line up with a bias.
    cut, axis = weight._transposed != first and not getattr(bias, "ndim", 0), labels.index(its)
    operands += [_broadcasting(bias, [object() if name == its else name for name in labels], shape), routes]
    operands += [(tiles, [*stack, its if cut else "tiles", *_whole(2)]) for tiles in weight._tiles]
    run = partial(_multiply, matmul, first, _Form.of(weight, cut=cut))
    result = _map(run, operands, labels, dtype, {its: _TILES_TO_ROWS if cut else shape[axis]})
    return result[along(axis, slice(0, shape[axis]))]


def _as_term(run: Call, *operands: Any) -> Array:
    return run(*operands)[..., None]


def _multiply(
    matmul: Call, first: bool, form: _Form | None, x: Array, scale: Any, bias: Any, index: Any, *held: Array
) -> Array:
    weight = held[0] if form is None else form.around(held)
    return matmul(*((weight, x) if first else (x, weight)), scale, bias, index)
