"""What a writer is told of each array, and how it then gets the bytes."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from arrayops._arrays import dtype_name
from arrayops._formats import PACKED
from arrayops._io.errors import unwritable
from arrayops._io.model import Model
from arrayops._io.safetensors_quantized import to_rows
from arrayops._io.tensors import Form, Module, Records, Stored
from arrayops._operands import namespace_for
from arrayops._ops.decoding import dequantize
from arrayops._ops.moving import on_host
from arrayops._ops.packing import blocks_of, why_no_blocks
from arrayops._quantized import QuantizedArray


class Entry(NamedTuple):
    """No entry holds an array, so a lazy mapping's are in memory one at a time."""

    name: str
    form: Form
    data: Callable[[], memoryview]


def entries_of(path: Path, arrays: Mapping[str, Any]) -> list[Entry]:
    if isinstance(arrays, Model):
        return [_stored(path, tensor) for tensor in arrays._tensors.values()]
    return [_held(path, arrays, name) for name in arrays]


def _stored(path: Path, tensor: Stored) -> Entry:
    """A tensor's bytes go from file to file as they are, so its type needs no decoder."""
    if isinstance(tensor, Module):
        # Its scheme depends on its zero points and group index, so it is read twice.
        return Entry(tensor.name, _form(tensor.read()), lambda: bytes_of(tensor.read()))
    if tensor.form.kind == "unknown":
        raise unwritable(path, f"tensor {tensor.name!r} has the unknown type {tensor.form.type!r}")
    return Entry(tensor.name, tensor.form, tensor.view)


def _held(path: Path, arrays: Mapping[str, Any], name: str) -> Entry:
    if not isinstance(name, str):
        raise TypeError(f"the names of arrays must be strings, not {name!r}")
    try:
        form = _form(arrays[name])
    except TypeError as error:
        raise TypeError(f"cannot save {name!r}: {error}") from None

    def data() -> memoryview:
        x = arrays[name]
        if _form(x) != form:
            raise unwritable(path, f"array {name!r} changed its shape or type while it was being saved")
        return bytes_of(x)

    return Entry(name, form, data)


def bytes_of(x: Any) -> memoryview:
    form = _form(x)
    host = (
        to_rows(x, form)
        if form.records
        else on_host(blocks_of(x) if form.kind == "blocks" else dequantize(x))
    )
    return np.ascontiguousarray(host, host.dtype.newbyteorder("<")).reshape(-1).view(np.uint8).data


def _form(x: Any) -> Form:
    xp = namespace_for(x)
    dtype = dtype_name(x.dtype, xp)
    if isinstance(x, QuantizedArray) and x.format not in PACKED:
        records = Records(x.scheme, x._layout.scheme, x._order is not None) if why_no_blocks(x) else None
        return Form("blocks", x.format, (*x._batch, *x._matrix), dtype, x._transposed, records)
    return Form("dense", dtype, tuple(x.shape))
