"""A format is bytes in a file, a scheme is arithmetic, and a layout is order in memory."""

from arrayops._formats.ggml import FORMATS, PACKED, Format, find_format, formats

__all__ = ["FORMATS", "PACKED", "Format", "find_format", "formats"]
