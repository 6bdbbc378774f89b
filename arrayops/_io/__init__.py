"""Model files. Readers turn headers into `Tensor` records, and `arrays` turns a record into an array."""

from arrayops._io.errors import FormatError
from arrayops._io.model import load
from arrayops._io.saving import save

__all__ = ["FormatError", "load", "save"]
