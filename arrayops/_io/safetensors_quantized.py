"""Our quantized arrays in safetensors: uint8 tensors of a format's blocks, declared in the metadata.

Saved files depend on this form, which `docs/files.md` specifies. Any change to it takes a new version.
"""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from arrayops._formats import FORMATS, Scheme
from arrayops._formats.layout import serial
from arrayops._formats.scheme import LONGEST_SPAN
from arrayops._io.errors import refusal
from arrayops._io.json_object import parse_object, unique_keys
from arrayops._io.tensors import Form, Records, Tensor, check_shape
from arrayops._ops.moving import on_host
from arrayops._ops.packing import records_of, restore_records
from arrayops._quantized import QuantizedArray

KEY = "arrayops"
VERSION = 1

_ORDER = np.dtype("<i4")


def form_of(format: str, shape: tuple[int, ...], dtype: str = "float32", transposed: bool = False) -> Form:
    """That of what `quantize` gives for a named format."""
    scheme, blocks = FORMATS[format].scheme, FORMATS[format].blocks
    plain = blocks and blocks.layout.scheme == scheme
    records = None if plain else Records(scheme, scheme.stored(shape[-1]))
    return Form("blocks", format, shape, dtype, transposed, records)


def stored_shape(form: Form) -> tuple[int, ...]:
    """Each row's bytes, with the last block filled out. More rows may follow, with the order of columns."""
    if form.records is None:
        blocks = FORMATS[form.type].blocks
        assert blocks
        return (*form.shape[:-1], math.prod(blocks.shape(form.shape)[-2:]))
    *batch, n, k = form.shape
    size = math.prod(serial(form.records.stored).shapes((1, k))[0])
    return (*batch, n + (-(-_ORDER.itemsize * k // size) if form.records.permuted and k else 0), size)


def to_rows(q: QuantizedArray, form: Form) -> np.ndarray:
    """The tensor for a form with `records`."""
    (*batch, rows, size), (n, k) = stored_shape(form), form.shape[-2:]
    records = on_host(records_of(q)).reshape(*batch, n * size)
    if q._order is None:
        return records
    order = np.zeros((*batch, (rows - n) * size), np.uint8)
    order[..., : _ORDER.itemsize * k] = on_host(q._order).astype(_ORDER, order="C").view(np.uint8)
    return np.concatenate([records, order], axis=-1)


def from_rows(path: Path, name: str, data: np.ndarray, form: Form) -> QuantizedArray:
    """The inverse of `to_rows`."""
    assert form.records
    (*batch, rows, size), (n, k) = stored_shape(form), form.shape[-2:]
    scheme, stored, permuted = form.records
    data, order = data.reshape(*batch, rows * size), None
    if permuted:
        order = data[..., n * size :][..., : _ORDER.itemsize * k].copy().view(_ORDER)
        if (np.sort(order) != np.arange(k)).any():
            raise refusal(path, f"the permutation of tensor {name!r} does not name each column once")
    records = data[..., : n * size].reshape(serial(stored).shapes(form.shape)[0])
    return restore_records(records, form.type, (n, k), form.dtype, form.transposed, scheme, stored, order)


def declaration(forms: Mapping[str, Form]) -> str:
    schemes: dict[Scheme, int] = {}  # A table is listed once, however many tensors use it.
    tensors: dict[str, dict[str, Any]] = {}
    for name, (_, format, shape, dtype, transposed, records) in forms.items():
        tensors[name] = {"format": format, "shape": shape, "dtype": dtype, "transposed": transposed}
        if records:
            shown, stored = (schemes.setdefault(scheme, len(schemes)) for scheme in records[:2])
            tensors[name] |= {"scheme": shown, "stored": stored, "permuted": records.permuted}
    listed = {"schemes": [scheme.arguments() for scheme in schemes]} if schemes else {}
    return json.dumps({"version": VERSION, "tensors": tensors, **listed}, separators=(",", ":"))


def declared(path: Path, text: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those of a file's tensors that the declaration `text` names, as it says they are."""
    match parse_object(path, f"its metadata key {KEY!r}", text.encode(errors="replace"), unique_keys):
        case {"version": version} if version != VERSION:
            raise refusal(path, f"its quantized arrays are in version {version!r}, and we read {VERSION}")
        case {"version": _, "tensors": dict(entries), **others}:
            if missing := entries.keys() - tensors.keys():
                raise refusal(path, f"it declares tensor {min(missing)!r} as quantized, but does not hold it")
            schemes = _schemes(path, others.get("schemes", []))
            return {name: _quantized(path, tensors[name], entry, schemes) for name, entry in entries.items()}
    raise refusal(path, f"its metadata key {KEY!r} has no 'version' and 'tensors'")


def _schemes(path: Path, listed: Any) -> list[Scheme]:
    try:
        if any("floats" in arguments for arguments in listed):
            raise ValueError("they have no scales")
        return [Scheme(**arguments) for arguments in listed]
    except (TypeError, ValueError, OverflowError) as error:
        raise refusal(path, f"its schemes are not valid: {error}") from None


def _records(entry: Any, schemes: Sequence[Scheme]) -> Records | None:
    """None unless the stored scheme is one that a layout can have, for the values that the other shows."""
    match entry:
        case {"scheme": int(i), "stored": int(j), "permuted": bool(permuted), "shape": [*_, _, k]} if (
            0 <= i < len(schemes) and 0 <= j < len(schemes)
        ):
            shown, stored = schemes[i], schemes[j]
            if isinstance(stored.group, int) and LONGEST_SPAN % stored.group == 0:
                nested = shown.columns(k) >= k or shown.group % stored.group == 0
                return Records(shown, stored, permuted) if nested and shown.levels == stored.levels else None
    return None


def _quantized(path: Path, tensor: Tensor, entry: Any, schemes: Sequence[Scheme]) -> Tensor:
    match entry:
        case {"format": str(format)} if "stored" not in entry and not (
            format in FORMATS and FORMATS[format].blocks
        ):
            return tensor._replace(form=Form("unknown", format, tensor.form.shape))
        case {
            "format": str(format),
            "shape": [_, *_] as sizes,
            "dtype": "float16" | "bfloat16" | "float32" | "float64" as dtype,
            "transposed": bool(transposed),
        } if all(type(n) is int and n >= 0 for n in sizes) and (
            "stored" not in entry or _records(entry, schemes)
        ):
            form = Form("blocks", format, tuple(sizes), dtype, transposed, _records(entry, schemes))
        case _:
            raise refusal(path, f"tensor {tensor.name!r} is declared as quantized, but not validly")
    check_shape(path, tensor.name, form.shape)
    if tensor.form != Form("dense", "uint8", needed := stored_shape(form)):
        raise refusal(
            path,
            f"tensor {tensor.name!r} is {tensor.form.type} of shape {tensor.form.shape}, "
            f"and {format} of shape {form.shape} takes uint8 of shape {needed}",
        )
    return tensor._replace(form=form)
