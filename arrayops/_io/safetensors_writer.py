"""Writing safetensors. `safetensors` describes the layout, and `safetensors_quantized` our part of it."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from arrayops._formats import FORMATS
from arrayops._io import safetensors_quantized as quantized
from arrayops._io.entries import Entry
from arrayops._io.errors import unwritable
from arrayops._io.safetensors import DTYPES

_LABELS = {dtype: label for label, (dtype, _) in DTYPES.items()}
_WIDEST_ITEM = 8


def pieces(path: Path, entries: Sequence[Entry], metadata: Mapping[str, Any]) -> Iterator[bytes | memoryview]:
    """The file's bytes. Everything is checked before this returns, and arrays are read as it is iterated."""
    if quantized.KEY in metadata:
        raise unwritable(path, f"the metadata key {quantized.KEY!r} is reserved")
    notes = {key: _text(path, key, value) for key, value in metadata.items()}
    records = {entry.name: _record(path, entry) for entry in entries}
    if forms := {entry.name: entry.form for entry in entries if entry.form.kind == "blocks"}:
        notes[quantized.KEY] = quantized.declaration(forms)

    def itemsize(entry: Entry) -> int:
        return DTYPES[records[entry.name]["dtype"]][1]

    # The format allows no gaps, so tensors are aligned by putting the widest items first.
    ordered, offset = sorted(entries, key=itemsize, reverse=True), 0
    for entry in ordered:
        record = records[entry.name]
        start, offset = offset, offset + math.prod(record["shape"]) * itemsize(entry)
        record["data_offsets"] = [start, offset]
    fields = {"__metadata__": notes, **records} if notes else records
    header = json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()
    header += b" " * (-len(header) % _WIDEST_ITEM)
    return chain([len(header).to_bytes(8, "little"), header], (entry.data() for entry in ordered))


def _record(path: Path, entry: Entry) -> dict[str, Any]:
    name, form = entry.name, entry.form
    if name == "__metadata__":
        raise unwritable(path, f"the name {name!r} is reserved")
    if not form.records and form.type not in (FORMATS if form.kind == "blocks" else _LABELS):
        raise unwritable(path, f"array {name!r} is {form.type}, which cannot be saved as safetensors")
    if form.kind == "blocks":
        return {"dtype": "U8", "shape": quantized.stored_shape(form)}
    return {"dtype": _LABELS[form.type], "shape": form.shape}


def _text(path: Path, key: str, value: Any) -> str:
    """The format's metadata are strings, so any other value becomes its JSON."""

    def plain(item: object) -> Any:
        if isinstance(item, np.ndarray | np.generic) and item.dtype.kind in "biufU":
            return item.tolist()
        raise unwritable(path, f"the value of key {key!r} holds a {type(item).__name__}, which is not JSON")

    return value if isinstance(value, str) else json.dumps(value, default=plain)
