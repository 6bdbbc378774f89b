"""A memory-mapped file, and where a tensor lies in one."""

import math
import mmap
import stat
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple

from arrayops._formats import Scheme
from arrayops._io.errors import check_limit, refusal

MAX_HEADER_BYTES = 100_000_000  # The safetensors format's own limit.
MAX_TENSORS = 2**18
MAX_DIMENSIONS = 32
MAX_ELEMENTS = 2**48

Container = Literal["GGUF", "safetensors"]
Kind = Literal["dense", "blocks", "module", "unknown"]


class MappedFile:
    """A file's bytes, read-only. Nothing closes the map: it goes with the last view of it."""

    def __init__(self, path: Path) -> None:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # Opening a pipe would block.
            raise refusal(path, "it is not a regular file")
        self.path = path
        with path.open("rb") as stream:
            # An empty file cannot be mapped.
            self.data = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) if status.st_size else b""

    def require(self, size: int, purpose: str) -> None:
        if size > len(self.data):
            raise refusal(
                self.path,
                f"it is cut short or damaged: it has {len(self.data)} bytes, "
                f"and needs at least {size} for {purpose}",
            )

    def container(self) -> Container:
        """Go by the first bytes, since a failed download keeps a model's name."""
        if self.data[:4] == b"GGUF":
            return "GGUF"
        self.require(9, "a header")
        # Text can have white space there too, but not after a length that ends in zeros.
        if self.data[8:9] == b"{" or (self.data[8:9].isspace() and self.data[4:8] == bytes(4)):
            return "safetensors"
        raise refusal(
            self.path, f"it is not a model file (GGUF or safetensors): it begins {self.data[:64]!r}"
        )

    def expect(self, container: Container) -> None:
        if (found := self.container()) != container:
            raise refusal(self.path, f"it is a {found} file, not {container}")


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
