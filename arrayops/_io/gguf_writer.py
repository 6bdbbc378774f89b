"""Writing GGUF version 3. `gguf` and `gguf_values` describe the layout."""

import math
import struct
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from arrayops._formats import FORMATS
from arrayops._io.entries import Entry
from arrayops._io.errors import unwritable
from arrayops._io.gguf import DEFAULT_ALIGNMENT, shard_path
from arrayops._io.gguf_types import TENSOR_TYPES
from arrayops._io.gguf_values import ARRAY, SCALARS, STRING, Metadata

MAX_ALIGNMENT = 2**24

_TENSOR_IDS = {kind.name: type_id for type_id, kind in TENSOR_TYPES.items()}
_SCALAR_IDS = {np.dtype(code).name: type_id for type_id, code in SCALARS.items()}
# A Python int takes the first type that holds it. llama.cpp wants counts unsigned and lists signed.
_LONE_INTEGERS = ("uint32", "int32", "int64", "uint64")
_LISTED_INTEGERS = ("int32", "int64", "uint64")


def pieces(path: Path, entries: Sequence[Entry], metadata: Mapping[str, Any]) -> Iterator[bytes | memoryview]:
    """The file's bytes. Everything is checked before this returns, and arrays are read as it is iterated."""
    if shard_path(path, 1) != shard_path(path, 2):
        raise unwritable(path, "it is named as a shard, and `save` writes a whole model")
    alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int | np.integer) or not 0 < alignment <= MAX_ALIGNMENT:
        raise unwritable(path, f"'general.alignment' must be from 1 to {MAX_ALIGNMENT}, not {alignment!r}")
    step = int(alignment)

    header = bytearray(struct.pack("<4sIQQ", b"GGUF", 3, len(entries), len(metadata)))
    for key in metadata:
        try:
            type_id, value = _kept(metadata, key) or _encode(metadata[key])
        except (TypeError, OverflowError) as error:
            raise unwritable(path, f"GGUF cannot hold the value of key {key!r}: {error}") from None
        header += _string(key) + struct.pack("<I", type_id) + value
    offset = 0
    for entry in entries:
        type_id, size = _placed(path, entry)
        shape = entry.form.shape[::-1]
        header += _string(entry.name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, type_id, offset)
        offset += size + -size % step

    def contents() -> Iterator[bytes | memoryview]:
        yield from _padded(memoryview(header), step)
        for entry in entries:
            yield from _padded(entry.data(), step)

    return contents()


def _padded(data: memoryview, alignment: int) -> tuple[memoryview, bytes]:
    return data, bytes(-len(data) % alignment)


def _placed(path: Path, entry: Entry) -> tuple[int, int]:
    """The tensor's type and its size in bytes."""
    name, form = entry.name, entry.form
    advice = "; a .safetensors file can hold it"
    if form.records:
        kind = f"is {form.type}, which GGUF has no type for"
        if form.type in FORMATS and FORMATS[form.type].blocks:
            kind = f"is {form.type}, but not in a form that gives GGUF's blocks"
        raise unwritable(path, f"array {name!r} {kind}{advice}")
    if form.type not in _TENSOR_IDS:
        raise unwritable(path, f"array {name!r} is {form.type}, which GGUF has no type for")
    if form.transposed:
        raise unwritable(path, f"array {name!r} is transposed, and GGUF's blocks run along rows{advice}")
    _, block, nbytes = TENSOR_TYPES[_TENSOR_IDS[form.type]]
    if form.shape and form.shape[-1] % block:
        raise unwritable(
            path, f"array {name!r} has shape {form.shape}, and {form.type} needs blocks of {block}{advice}"
        )
    return _TENSOR_IDS[form.type], math.prod(form.shape) // block * nbytes


def _kept(metadata: Mapping[str, Any], key: str) -> tuple[int, bytes] | None:
    """The value as a GGUF file had it, if it comes from one."""
    if isinstance(metadata, ChainMap):
        return _kept(next(layer for layer in metadata.maps if key in layer), key)
    return metadata.encoded(key) if isinstance(metadata, Metadata) else None


def _encode(value: Any) -> tuple[int, bytes]:
    if isinstance(value, str):
        return STRING, _string(value)
    if isinstance(value, np.ndarray | np.generic) and value.ndim < 2 and value.dtype.kind != "U":
        type_id, data = _numbers(value)
        return (ARRAY, struct.pack("<IQ", type_id, value.size) + data) if value.ndim else (type_id, data)
    if isinstance(value, int | float):
        return _numbers(_typed([value], _LONE_INTEGERS))
    if not isinstance(value, list | tuple | np.ndarray):
        raise TypeError(f"it has no type for {type(value).__name__}")
    if all(type(item) in (bool, int, float) for item in value):
        return _encode(_typed(value, _LISTED_INTEGERS))
    type_ids, items = zip(*map(_encode, value), strict=True)
    if len(set(type_ids)) > 1:
        raise TypeError("the items of a list must have one type")
    return ARRAY, struct.pack("<IQ", type_ids[0], len(items)) + b"".join(items)


def _typed(values: Any, integers: Sequence[str]) -> np.ndarray:
    """Python's numbers, in the type that llama.cpp expects of them."""
    if any(isinstance(value, float) for value in values):
        return np.frombuffer(struct.pack(f"<{len(values)}f", *values), "<f4")  # Refuses an overflow.
    if len(values) and all(isinstance(value, bool) for value in values):
        return np.array(values, bool)
    low, high = min(values, default=0), max(values, default=0)
    for name in integers:
        if np.iinfo(name).min <= low and high <= np.iinfo(name).max:
            return np.array(values, name)
    raise OverflowError("it takes more than 64 bits")


def _numbers(values: np.ndarray | np.generic) -> tuple[int, bytes]:
    if values.dtype.name not in _SCALAR_IDS:
        raise TypeError(f"it has no type for {values.dtype.name}")
    return _SCALAR_IDS[values.dtype.name], values.astype(values.dtype.newbyteorder("<")).tobytes()


def _string(text: str) -> bytes:
    data = text.encode("utf-8", "surrogateescape")
    return struct.pack("<Q", len(data)) + data
