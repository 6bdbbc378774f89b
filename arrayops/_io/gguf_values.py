"""The values in a GGUF header, checked when the file is opened and decoded when they are read.

All are little-endian. A string is a uint64 length and UTF-8 bytes. An array is a uint32 type, a uint64 count
and its items, which carry no type of their own.
"""

import struct
from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import Any

from arrayops._io.errors import check_limit, refusal
from arrayops._io.mapped import MAX_HEADER_BYTES, MappedFile

MAX_ARRAY_LENGTH = 2**22
MAX_NESTING = 8
MAX_NAME_BYTES = 2**16 - 1

STRING, ARRAY = 8, 9
# The other value types, as `struct` codes.
SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}

_length_at = struct.Struct("<Q").unpack_from


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")  # A token may be part of a character.


class Cursor:
    """A position in a header, which cannot pass the end of the file or the limit on headers."""

    def __init__(self, file: MappedFile, at: int) -> None:
        self.file = file
        self.at = at

    def require(self, nbytes: int) -> None:
        check_limit(self.file.path, "the header's size in bytes", self.at + nbytes, MAX_HEADER_BYTES)
        self.file.require(self.at + nbytes, "its header")

    def advance(self, nbytes: int) -> int:
        """Step over `nbytes`, and return where they begin."""
        self.require(nbytes)
        self.at += nbytes
        return self.at - nbytes

    def unpack(self, codes: str) -> tuple[Any, ...]:
        codes = "<" + codes
        return struct.unpack_from(codes, self.file.data, self.advance(struct.calcsize(codes)))

    def name(self) -> str:
        (length,) = self.unpack("Q")
        check_limit(self.file.path, "the length of a name", length, MAX_NAME_BYTES)
        return _text(self.file.data[self.advance(length) : self.at])

    def skip(self, key: str, type_id: int, count: int = 1, depth: int = 0) -> None:
        """Step over `count` values, checking all that `read` relies on."""
        path = self.file.path
        if type_id in SCALARS:
            self.advance(count * struct.calcsize("<" + SCALARS[type_id]))
        elif type_id == STRING:
            self._skip_strings(count)
        elif type_id == ARRAY:
            check_limit(path, f"the nesting of arrays in key {key!r}", depth + 1, MAX_NESTING)
            self.require(12 * count)
            for _ in range(count):
                item_type, length = self.unpack("IQ")
                check_limit(path, f"the length of an array in key {key!r}", length, MAX_ARRAY_LENGTH)
                self.skip(key, item_type, length, depth + 1)
        else:
            raise refusal(path, f"key {key!r} has the unknown value type {type_id}")

    def read(self, type_id: int, count: int = 1) -> list[Any]:
        """Decode `count` values that `skip` has accepted."""
        if type_id == STRING:
            return self._strings(count)
        if type_id == ARRAY:
            return [self.read(*self.unpack("IQ")) for _ in range(count)]
        return list(self.unpack(f"{count}{SCALARS[type_id]}"))

    def _skip_strings(self, count: int) -> None:
        # A vocabulary makes this loop most of the time that opening takes, so bounds are checked after it.
        self.require(8 * count)
        data, at = self.file.data, self.at
        try:
            for _ in range(count):
                at += 8 + _length_at(data, at)[0]
        except (struct.error, OverflowError):
            at += 8  # The length that could not be read.
        self.advance(at - self.at)

    def _strings(self, count: int) -> list[str]:
        data, at = self.file.data, self.at
        strings = []
        for _ in range(count):
            start = at + 8
            at = start + _length_at(data, at)[0]
            strings.append(_text(data[start:at]))
        self.at = at
        return strings


class Metadata(Mapping[str, Any]):
    """A GGUF file's keys. Each read decodes the value afresh, to a number, bool, string or list."""

    def __init__(self, file: MappedFile, entries: dict[str, tuple[int, int]]) -> None:
        self._file = file
        self._entries = entries  # Each key's type, and the position of its value.

    def __getitem__(self, key: str) -> Any:
        type_id, at = self._entries[key]
        return Cursor(self._file, at).read(type_id)[0]

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return "{" + ", ".join(f"{key!r}: {self._summary(key)}" for key in self) + "}"

    def __or__(self, changes: Mapping[str, Any]) -> Mapping[str, Any]:
        """These keys with `changes` over them. Unlike in a dict, the others keep their types for `save`."""
        return ChainMap(dict(changes), self)  # type: ignore[arg-type]  # Only the first map is written to.

    def encoded(self, key: str) -> tuple[int, bytes]:
        """The key's type, and the bytes of its value."""
        type_id, at = self._entries[key]
        cursor = Cursor(self._file, at)
        cursor.skip(key, type_id)
        return type_id, self._file.data[at : cursor.at]

    def without(self, *keys: str) -> "Metadata":
        return Metadata(self._file, {key: entry for key, entry in self._entries.items() if key not in keys})

    def _summary(self, key: str) -> str:
        type_id, at = self._entries[key]
        if type_id == ARRAY:
            return f"<list of {Cursor(self._file, at).unpack('IQ')[1]}>"
        return repr(self[key])
