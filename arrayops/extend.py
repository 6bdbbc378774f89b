"""All that adapters and kernel packages see of the core."""

from arrayops._adapters import Adapter, Kernel
from arrayops._arrays import FLOATS, INTEGERS, Array, Shape
from arrayops._formats.layout import CHUNK, TILE_ROWS, Layout, Leaf, tiled
from arrayops._formats.record import Piece
from arrayops._formats.scheme import Field, Scheme
from arrayops._problems import Decode, Problem, QuantizedMatmul, Repack, View, itemsize
from arrayops._threads import MAX_THREADS, get_num_threads

__all__ = [
    "CHUNK",
    "FLOATS",
    "INTEGERS",
    "MAX_THREADS",
    "TILE_ROWS",
    "Adapter",
    "Array",
    "Decode",
    "Field",
    "Kernel",
    "Layout",
    "Leaf",
    "Piece",
    "Problem",
    "QuantizedMatmul",
    "Repack",
    "Scheme",
    "Shape",
    "View",
    "get_num_threads",
    "itemsize",
    "tiled",
]
