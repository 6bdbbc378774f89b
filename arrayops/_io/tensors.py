"""What a header says of a tensor: its form, and where it lies in a file."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple

from arrayops._formats import Scheme
from arrayops._io.errors import check_limit, refusal
from arrayops._io.mapped import MappedFile

MAX_TENSORS = 2**18
MAX_DIMENSIONS = 32
MAX_ELEMENTS = 2**48

Kind = Literal["dense", "blocks", "module", "unknown"]


class Records(NamedTuple):
    """Blocks in the `serial` layout of `stored`, for an array that shows `scheme`."""

    scheme: Scheme
    stored: Scheme
    permuted: bool = False


class Form(NamedTuple):
    """What a tensor's bytes mean, as a row-major array.

    `type` is a dtype's name if `kind` is "dense", a format's if "blocks" or "module", and otherwise the
    file's own label. Blocks run along the last axis of `shape` and decode to `dtype`.
    If `transposed`, the array is their `.mT`. Blocks are GGUF's unless there are `records`.
    """

    kind: Kind
    type: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    transposed: bool = False
    records: Records | None = None


class Tensor(NamedTuple):
    """Bytes `start:stop` of a file."""

    file: MappedFile
    name: str
    form: Form
    start: int
    stop: int

    @property
    def nbytes(self) -> int:
        return self.stop - self.start

    def view(self) -> memoryview:
        return memoryview(self.file.data)[self.start : self.stop]


class Module(NamedTuple):
    """A quantized array that a checkpoint stores as several tensors. `read` builds it on the host."""

    name: str
    form: Form
    parts: tuple[Tensor, ...]
    read: Callable[[], Any]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)


Stored = Tensor | Module


def check_shape(path: Path, name: str, shape: tuple[int, ...]) -> None:
    check_limit(path, f"the number of dimensions of tensor {name!r}", len(shape), MAX_DIMENSIONS)
    # The file's size does not bound an empty tensor's other axes.
    if math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise refusal(path, f"tensor {name!r} has shape {shape}, over the limit of {MAX_ELEMENTS} elements")


def check_extents(file: MappedFile, tensors: Iterable[Tensor]) -> None:
    """Refuse tensors that overlap or run past the end of the file."""
    end = 0
    for tensor in sorted(tensors, key=lambda tensor: (tensor.start, tensor.stop)):
        if tensor.start < end:
            raise refusal(file.path, f"tensor {tensor.name!r} overlaps the one before it")
        end = tensor.stop
    file.require(end, "its tensors")
