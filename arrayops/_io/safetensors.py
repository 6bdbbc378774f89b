"""safetensors, whole or in shards with an index.

A file holds a little-endian uint64 length, a JSON header of that length, and the data. The header gives each
tensor's dtype, shape and range of the data, and the ranges cover the data exactly.
"""

import math
import os
from pathlib import Path, PureWindowsPath
from typing import Any

from arrayops._io import safetensors_quantized as quantized
from arrayops._io.errors import check_limit, refusal
from arrayops._io.json_object import parse_object, read_object, unique_keys
from arrayops._io.mapped import MAX_HEADER_BYTES, MappedFile
from arrayops._io.tensors import MAX_TENSORS, Form, Tensor, check_extents, check_shape

INDEX_SUFFIX = ".safetensors.index.json"

# Each label's dtype and item size. F4 and F6 pack items across bytes, which no dtype can view.
DTYPES = {
    "BOOL": ("bool", 1),
    **{f"U{bits}": (f"uint{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"I{bits}": (f"int{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"F{bits}": (f"float{bits}", bits // 8) for bits in (16, 32, 64)},
    "C64": ("complex64", 8),
    "BF16": ("bfloat16", 2),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1),
}


def read(file: MappedFile) -> tuple[dict[str, Tensor], dict[str, str]]:
    """One file's tensors and its `__metadata__`."""
    length = int.from_bytes(file.data[:8], "little")
    check_limit(file.path, "the header's size in bytes", length, MAX_HEADER_BYTES)
    base = 8 + length
    file.require(base, "its header")
    header = parse_object(file.path, "its header", file.data[8:base], unique_keys)

    metadata = header.pop("__metadata__", None)
    if metadata is not None and not _maps_to_strings(metadata):
        raise refusal(file.path, "its '__metadata__' is not a map of strings")
    check_limit(file.path, "the number of tensors", len(header), MAX_TENSORS)
    tensors = {name: _tensor(file, name, entry, base) for name, entry in header.items()}
    check_extents(file, tensors.values())
    if spare := len(file.data) - base - sum(tensor.nbytes for tensor in tensors.values()):
        raise refusal(file.path, f"{spare} of its bytes belong to no tensor")
    if metadata and quantized.KEY in metadata:
        tensors |= quantized.declared(file.path, metadata.pop(quantized.KEY), tensors)
    return tensors, metadata or {}


def read_index(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors of every shard that an index names, and the union of their `__metadata__`."""
    homes: Any = read_object(path).get("weight_map")
    if not _maps_to_strings(homes):
        raise refusal(path, "it has no 'weight_map' from tensor names to file names")
    shards = {shard: read(_open_shard(path, shard)) for shard in sorted(set(homes.values()))}

    tensors: dict[str, Tensor] = {}
    metadata: dict[str, str] = {}
    for shard_tensors, shard_metadata in shards.values():
        tensors |= shard_tensors
        metadata |= shard_metadata
    for name, shard in homes.items():  # The index decides where two shards hold the same name.
        if name not in shards[shard][0]:
            raise refusal(path, f"shard {shard!r} does not hold tensor {name!r}")
        tensors[name] = shards[shard][0][name]
    return tensors, metadata


def _open_shard(index: Path, shard: str) -> MappedFile:
    # Only the name is judged, since the hub's cache links every file to another folder. Windows' rules know
    # both separators, and drives.
    name = PureWindowsPath(shard)
    if name.anchor or ".." in name.parts:
        raise refusal(index, f"shard {shard!r} is outside the index's folder")
    if not os.path.isfile(index.parent / shard):
        raise refusal(index, f"shard {shard!r} is missing")
    file = MappedFile(index.parent / shard)
    file.expect("safetensors")
    return file


def _tensor(file: MappedFile, name: str, entry: Any, base: int) -> Tensor:
    match entry:
        case {"dtype": str(label), "shape": list(sizes), "data_offsets": [start, stop]} if (
            all(type(n) is int and 0 <= n < 2**64 for n in (*sizes, start, stop)) and start <= stop
        ):
            shape = tuple(sizes)
        case _:
            raise refusal(file.path, f"tensor {name!r} has no valid 'dtype', 'shape' and 'data_offsets'")
    check_shape(file.path, name, shape)
    if label not in DTYPES:
        return Tensor(file, name, Form("unknown", label, shape), base + start, base + stop)

    dtype, itemsize = DTYPES[label]
    if (needed := math.prod(shape) * itemsize) != stop - start:
        raise refusal(
            file.path,
            f"tensor {name!r} has {stop - start} bytes, and {dtype} of shape {shape} takes {needed}",
        )
    return Tensor(file, name, Form("dense", dtype, shape), base + start, base + stop)


def _maps_to_strings(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(item, str) for item in value.values())
