"""All that adapters and kernel packages see of the core."""

from arrayops._adapters import Adapter, Dispatcher, Kernel
from arrayops._arrays import Array, Shape, itemsize
from arrayops._formats.layout import CHUNK, TILE_ROWS, Layout, Leaf, tiled
from arrayops._formats.record import Piece
from arrayops._formats.scheme import Scheme
from arrayops._formulas import Activation, Formula, Maths, polynomial, width
from arrayops._polynomials import EXPM1
from arrayops._problems import Decode, Fused, Lookup, Matmul, Problem, Repack, View
from arrayops._threads import MAX_THREADS, get_num_threads

__all__ = [
    "CHUNK",
    "EXPM1",
    "MAX_THREADS",
    "TILE_ROWS",
    "Activation",
    "Adapter",
    "Array",
    "Decode",
    "Dispatcher",
    "Formula",
    "Fused",
    "Kernel",
    "Layout",
    "Leaf",
    "Lookup",
    "Maths",
    "Matmul",
    "Piece",
    "Problem",
    "Repack",
    "Scheme",
    "Shape",
    "View",
    "get_num_threads",
    "itemsize",
    "polynomial",
    "tiled",
    "width",
]
