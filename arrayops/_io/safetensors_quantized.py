"""Our quantized arrays in safetensors: uint8 tensors of a format's blocks, declared in the metadata.

Saved files depend on this form, which `docs/files.md` specifies. Any change to it takes a new version.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from arrayops._formats import FORMATS
from arrayops._io.errors import refusal
from arrayops._io.json_object import parse_object, unique_keys
from arrayops._io.mapped import Form, Tensor, check_shape

KEY = "arrayops"
VERSION = 1


def stored_shape(format: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Each row's bytes, with the last block filled out."""
    ((*_, blocks, nbytes),) = FORMATS[format].layout.shapes((1, shape[-1]))
    return (*shape[:-1], blocks * nbytes)


def declaration(forms: Mapping[str, Form]) -> str:
    tensors = {
        name: {"format": form.type, "shape": form.shape, "dtype": form.dtype, "transposed": form.transposed}
        for name, form in forms.items()
    }
    return json.dumps({"version": VERSION, "tensors": tensors}, separators=(",", ":"))


def declared(path: Path, text: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those of a file's tensors that the declaration `text` names, as it says they are."""
    match parse_object(path, f"its metadata key {KEY!r}", text.encode(errors="replace"), unique_keys):
        case {"version": version} if version != VERSION:
            raise refusal(path, f"its quantized arrays are in version {version!r}, and we read {VERSION}")
        case {"version": _, "tensors": dict(entries)}:
            if missing := entries.keys() - tensors.keys():
                raise refusal(path, f"it declares tensor {min(missing)!r} as quantized, but does not hold it")
            return {name: _quantized(path, tensors[name], entry) for name, entry in entries.items()}
    raise refusal(path, f"its metadata key {KEY!r} has no 'version' and 'tensors'")


def _quantized(path: Path, tensor: Tensor, entry: Any) -> Tensor:
    match entry:
        case {"format": str(format)} if format not in FORMATS:
            return tensor._replace(form=Form("unknown", format, tensor.form.shape))
        case {
            "format": str(format),
            "shape": [_, *_] as sizes,
            "dtype": "float16" | "bfloat16" | "float32" | "float64" as dtype,
            "transposed": bool(transposed),
        } if all(type(n) is int and n >= 0 for n in sizes):
            form = Form("blocks", format, tuple(sizes), dtype, transposed)
        case _:
            raise refusal(path, f"tensor {tensor.name!r} is declared as quantized, but not validly")
    check_shape(path, tensor.name, form.shape)
    if tensor.form != Form("dense", "uint8", needed := stored_shape(format, form.shape)):
        raise refusal(
            path,
            f"tensor {tensor.name!r} is {tensor.form.type} of shape {tensor.form.shape}, "
            f"and {format} of shape {form.shape} takes uint8 of shape {needed}",
        )
    return tensor._replace(form=form)
