"""Programs: compiled code and the numbers that fit it to one problem."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from arrayops_kernels.cpu.staging import CACHE_LINE, I64, Value, Word, load


@dataclass(frozen=True)
class Program:
    """Run it as the C call `status = entry(plan, buffers, scratch)`, which needs no GIL.

    `buffers` points to the addresses of the problem's inputs and then of its outputs, with any value for
    one that is None. `scratch` is aligned to a cache line. A status other than 0 says that an index was
    out of range, and that the rows which it selected are NaN, or 0 if they are integers.

    Attributes:
        scratch: The bytes that a call needs.
        brief: Whether a call is too short to be worth releasing a lock for.
        tables: What `plan` points to.
    """

    entry: int
    plan: int
    scratch: int
    brief: bool
    tables: "Tables"


class Tables:
    """Words that compiled code reads. They last as long as this object."""

    def __init__(self) -> None:
        self._arrays: list[np.ndarray] = []

    def add(self, words: Sequence[int] | Sequence[Sequence[int]]) -> int:
        """The address of a copy of `words`."""
        self._arrays.append(np.array(words, np.int64))
        return int(self._arrays[-1].__array_interface__["data"][0])

    def add_text(self, text: str) -> int:
        """The address of a C string."""
        data = text.encode()
        return self.add(np.frombuffer(data + bytes(8 - len(data) % 8), np.int64).tolist())


FOREVER = Tables()  # For what compiled code reads until the very end of the interpreter.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(FOREVER))


class Scratch:
    """Lays out the regions of a scratch buffer."""

    def __init__(self) -> None:
        self.size = 0

    def reserve(self, size: int) -> int:
        """The offset of `size` more bytes."""
        offset, self.size = self.size, self.size + size + -size % CACHE_LINE
        return offset


def word(table: Word, i: Word) -> Value:
    return load(I64, table, i * 8)
