"""A format is bytes in a file, a scheme is arithmetic, and a layout is order in memory."""

from arrayops._formats.format import Format
from arrayops._formats.named import FORMATS, PACKED, find_format, formats, name_of
from arrayops._formats.scheme import Scheme

__all__ = ["FORMATS", "PACKED", "Format", "Scheme", "find_format", "formats", "name_of"]
