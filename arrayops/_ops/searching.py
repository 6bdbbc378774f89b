"""The encoder that searches. It is a kernel for NumPy arrays, so other frameworks' arrays visit the host."""

import numpy as np

from arrayops import _dispatch
from arrayops._arrays import FLOATS, INTEGERS, Array, Shape, broadcasts_to, dtype_of, known
from arrayops._dispatch import Call
from arrayops._formats.format import Label
from arrayops._formats.layout import unpacked
from arrayops._formats.scheme import LONGEST_SPAN, REALS, Scheme
from arrayops._libraries import adapter_of
from arrayops._ops.moving import on_host
from arrayops._ops.packing import from_layout
from arrayops._ops.parts import assemble
from arrayops._problems import Encode, View, find_kernel, view_of
from arrayops._quantized import QuantizedArray

_LONGEST_TABLE = 16  # Entries. Each trial compares each value with them.
_UNUSED = 2.0**-12  # What importance 0 counts for, beside the least of the others: such weights stay close.


def refusal(scheme: Scheme) -> str | None:
    """Why the search cannot write a scheme, or None if it can."""
    if scheme.scale_dtype not in REALS and not scheme.scale_dtype.startswith(("int", "uint")):
        return "the search does not choose scales of 8-bit floats or powers of two"
    if len(scheme.table or ()) > _LONGEST_TABLE:
        return f"the search takes tables of up to {_LONGEST_TABLE} entries"
    if isinstance(scheme.group, str) or scheme.group > LONGEST_SPAN:
        return f"the search takes groups of up to {LONGEST_SPAN} columns, not {scheme.group!r}"
    return None


def visible(x: Array, argument: str) -> np.ndarray:
    """`x` on the host, as kernels can read it."""
    if (values := known(x, wait=True)) is None:
        raise TypeError(
            f"the search for scales needs the values of {argument}, which is traced, lazy or on other hosts: "
            "quantize outside `jit`, compute a lazy array first, or round to a format such as q4_0 with no "
            "importance"
        )
    host = on_host(values)
    readable: np.ndarray = adapter_of(host).readable(host)
    return readable


def checked_importance(importance: Array, shape: Shape) -> np.ndarray:
    """What `Encode` takes, for a matrix `(*batch, N, K)`. Only ratios within a matrix matter."""
    wanted = (*shape[:-2], shape[-1])
    if (dtype := dtype_of(importance)) not in (*FLOATS, *INTEGERS):
        raise TypeError(f"importance must hold real numbers, not {dtype}")
    given = visible(importance, "importance").astype(np.float64)
    if given.shape[-1:] != wanted[-1:] or not broadcasts_to(given.shape, wanted):
        also = f", or broadcast to {wanted}" if shape[:-2] else ""
        raise ValueError(f"importance must have shape {wanted[-1:]}{also}, not {given.shape}")
    if len(bad := np.argwhere(~(np.isfinite(given) & (given >= 0)))):
        at = tuple(bad[0].tolist())
        raise ValueError(f"importance must be finite and not negative, not {given[at]:g} at {at}")
    peak = given.max(axis=-1, keepdims=True, initial=0)
    with np.errstate(under="ignore"):
        given /= np.where(peak > 0, peak, 1)
        least = given.min(axis=-1, keepdims=True, initial=1, where=given > 0)
        return np.broadcast_to(np.where(given > 0, given, least * _UNUSED).astype(np.float32), wanted)


def search(x: np.ndarray, importance: np.ndarray | None, scheme: Scheme, shown: Label) -> QuantizedArray:
    """Groups run along the rows of `x`, whose values the scheme can hold."""
    k, dtype = x.shape[-1], dtype_of(x)
    fields, source = _dispatch.run(_plan_search, (scheme,), x, importance), unpacked(scheme.stored(k))
    if scheme.block:
        return from_layout(
            list(map(np.reshape, fields, source.shapes(x.shape))), source, shown, x.shape[-2:], dtype
        )
    return assemble(source, shown, k, fields[0][..., 0], fields[1:], dtype)


def _plan_search(scheme: Scheme, x: np.ndarray, importance: np.ndarray | None) -> Call:
    columns = x.shape[-1] + -x.shape[-1] % (scheme.block or scheme.group)
    shapes = [(*x.shape[:-1], columns // f.columns, -(-f.bits // 8)) for f in scheme.fields.values()]
    if not x.size:
        return lambda *_: [np.zeros(shape, np.uint8) for shape in shapes]
    outputs = tuple(View.contiguous(shape, "uint8") for shape in shapes)
    problem = Encode(scheme, view_of(x), None if importance is None else view_of(importance), outputs)
    if launch := find_kernel(problem, x):
        return launch
    raise NotImplementedError("the search for scales needs the NumPy adapter, which is not installed")
