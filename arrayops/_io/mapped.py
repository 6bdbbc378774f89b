"""A memory-mapped file, and which container it is."""

import mmap
import stat
from pathlib import Path
from typing import Literal

from arrayops._io.errors import refusal

MAX_HEADER_BYTES = 100_000_000  # The safetensors format's own limit.

Container = Literal["GGUF", "safetensors"]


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
