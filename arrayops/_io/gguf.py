"""GGUF versions 2 and 3, whole or in shards.

A file holds the magic, the version, the counts of tensors and of keys, the keys with their values, a record
for each tensor, padding to the alignment, and the data. Tensors' offsets count from the start of the data.
"""

import math
import os
import re
from pathlib import Path

from arrayops._io.errors import check_limit, refusal
from arrayops._io.gguf_types import TENSOR_TYPES
from arrayops._io.gguf_values import Cursor, Metadata
from arrayops._io.mapped import MappedFile
from arrayops._io.tensors import MAX_DIMENSIONS, MAX_TENSORS, Form, Tensor, check_extents, check_shape

MAX_KEYS = 2**16
DEFAULT_ALIGNMENT = 32

_SHARD_NAME = re.compile(r"(.*-)([0-9]{5})(-of-([0-9]{5})\.gguf)", re.IGNORECASE)


def read(file: MappedFile) -> tuple[dict[str, Tensor], Metadata]:
    """The whole model that `file` is, or is a shard of."""
    if match := _SHARD_NAME.fullmatch(file.path.name):
        number, count = int(match[2]), int(match[4])
        if not 1 <= number <= count:
            raise refusal(file.path, f"it is named as shard {number} of {count}")
        return _read_shards(file.path, count)
    tensors, metadata = _read_file(file, DEFAULT_ALIGNMENT)
    if (count := _integer(file, metadata, "split.count", 1)) > 1:
        raise refusal(
            file.path,
            f"it is one of {count} shards, and the others cannot be found unless its name ends "
            f"like '-00001-of-{count:05}.gguf'",
        )
    return tensors, metadata


def shard_path(path: Path, number: int) -> Path:
    """Another shard of the same model, counting from 1. A whole model's path is returned as it is."""
    match = _SHARD_NAME.fullmatch(path.name)
    return path.with_name(f"{match[1]}{number:05}{match[3]}") if match else path


def _read_shards(path: Path, count: int) -> tuple[dict[str, Tensor], Metadata]:
    first = _open_shard(path, 1)
    tensors, metadata = _read_shard(first, 1, count, DEFAULT_ALIGNMENT)
    # The gguf package pads every shard alike, but records the alignment only in the first.
    alignment = _integer(first, metadata, "general.alignment", DEFAULT_ALIGNMENT)
    for number in range(2, count + 1):
        file = _open_shard(path, number)
        for tensor in _read_shard(file, number, count, alignment)[0].values():
            _add(tensors, tensor)
    if (expected := _integer(first, metadata, "split.tensors.count", len(tensors))) != len(tensors):
        raise refusal(first.path, f"its shards hold {len(tensors)} tensors, and should hold {expected}")
    return tensors, metadata.without("split.no", "split.count", "split.tensors.count")


def _open_shard(path: Path, number: int) -> MappedFile:
    shard = shard_path(path, number)
    if not os.path.isfile(shard):
        raise refusal(path, f"shard {shard.name!r} is missing")
    file = MappedFile(shard)
    file.expect("GGUF")
    return file


def _read_shard(
    file: MappedFile, number: int, count: int, alignment: int
) -> tuple[dict[str, Tensor], Metadata]:
    tensors, metadata = _read_file(file, alignment)
    own_number = _integer(file, metadata, "split.no", number - 1) + 1
    own_count = _integer(file, metadata, "split.count", count)
    if (own_number, own_count) != (number, count):
        raise refusal(file.path, f"its header says that it is shard {own_number} of {own_count}")
    return tensors, metadata


def _read_file(file: MappedFile, default_alignment: int) -> tuple[dict[str, Tensor], Metadata]:
    cursor = Cursor(file, 4)
    _check_version(file, *cursor.unpack("I"))
    n_tensors, n_keys = cursor.unpack("QQ")
    check_limit(file.path, "the number of tensors", n_tensors, MAX_TENSORS)
    check_limit(file.path, "the number of keys", n_keys, MAX_KEYS)

    metadata = _read_keys(cursor, n_keys)
    alignment = _integer(file, metadata, "general.alignment", default_alignment)
    if alignment < 1:
        raise refusal(file.path, f"its alignment is {alignment}")

    records = [_read_record(cursor, alignment) for _ in range(n_tensors)]
    base = cursor.at + -cursor.at % alignment
    tensors: dict[str, Tensor] = {}
    for record in records:
        _add(tensors, record._replace(start=base + record.start, stop=base + record.stop))
    check_extents(file, tensors.values())
    return tensors, metadata


def _check_version(file: MappedFile, version: int) -> None:
    # The magic is the same in both byte orders, so only the version tells them apart.
    if version and not version & 0xFFFF:
        raise refusal(file.path, "big-endian GGUF is not supported")
    if version not in (2, 3):
        raise refusal(file.path, f"GGUF version {version} is not supported, only 2 and 3")


def _read_keys(cursor: Cursor, count: int) -> Metadata:
    entries = {}
    for _ in range(count):
        key = cursor.name()
        if key in entries:
            raise refusal(cursor.file.path, f"key {key!r} appears twice")
        (type_id,) = cursor.unpack("I")
        entries[key] = (type_id, cursor.at)
        cursor.skip(key, type_id)
    return Metadata(cursor.file, entries)


def _read_record(cursor: Cursor, alignment: int) -> Tensor:
    """The next tensor, placed relative to the start of the data."""
    file, name = cursor.file, cursor.name()
    (ndim,) = cursor.unpack("I")
    check_limit(file.path, f"the number of dimensions of tensor {name!r}", ndim, MAX_DIMENSIONS)
    shape = cursor.unpack(f"{ndim}Q")[::-1]  # The file lists the contiguous axis first.
    check_shape(file.path, name, shape)
    type_id, start = cursor.unpack("IQ")
    if start % alignment:
        raise refusal(file.path, f"tensor {name!r} is at offset {start}, not a multiple of {alignment}")
    if type_id not in TENSOR_TYPES:
        return Tensor(file, name, Form("unknown", str(type_id), shape), start, start)

    type_name, block, nbytes = TENSOR_TYPES[type_id]
    if (shape[-1] if shape else 1) % block:
        raise refusal(
            file.path, f"tensor {name!r} has shape {shape}, and {type_name} needs blocks of {block}"
        )
    stop = start + math.prod(shape) // block * nbytes
    return Tensor(file, name, Form("dense" if block == 1 else "blocks", type_name, shape), start, stop)


def _add(tensors: dict[str, Tensor], tensor: Tensor) -> None:
    if tensor.name in tensors:
        raise refusal(tensor.file.path, f"tensor {tensor.name!r} appears twice")
    tensors[tensor.name] = tensor


def _integer(file: MappedFile, metadata: Metadata, key: str, default: int) -> int:
    value = metadata.get(key, default)
    if type(value) is not int:
        raise refusal(file.path, f"key {key!r} is not an integer")
    return value
