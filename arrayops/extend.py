"""All that adapters and kernel packages see of the core."""

from arrayops._adapters import Adapter, Array, Call, Dispatcher, Kernel, Shape, first_kernel
from arrayops._arrays import FLOATS, accumulator, itemsize, numpy_dtype
from arrayops._formats.layout import TILE_ROWS, Layout, Leaf, tiled
from arrayops._formats.record import Piece
from arrayops._formats.scheme import CHUNK, Scheme
from arrayops._formulas import FORMULAS, Activation, Formula, Maths, polynomial, width
from arrayops._importing import after_import
from arrayops._indices import blank, check_indices, in_range
from arrayops._ops.decoding import rows_of, values_of
from arrayops._ops.fusing import ArrayMaths
from arrayops._polynomials import EXPM1
from arrayops._problems import Decode, Encode, Fused, Lookup, Matmul, Problem, Repack, View
from arrayops._quantized import QuantizedArray
from arrayops._storage import DLPACK_CUDA, Chunks, Labelled, Memory
from arrayops._threads import MAX_THREADS, get_num_threads
from arrayops._trees import Static, flatten, unflatten

__all__ = [
    "CHUNK",
    "DLPACK_CUDA",
    "EXPM1",
    "FLOATS",
    "FORMULAS",
    "MAX_THREADS",
    "TILE_ROWS",
    "Activation",
    "Adapter",
    "Array",
    "ArrayMaths",
    "Call",
    "Chunks",
    "Decode",
    "Dispatcher",
    "Encode",
    "Formula",
    "Fused",
    "Kernel",
    "Labelled",
    "Layout",
    "Leaf",
    "Lookup",
    "Maths",
    "Matmul",
    "Memory",
    "Piece",
    "Problem",
    "QuantizedArray",
    "Repack",
    "Scheme",
    "Shape",
    "Static",
    "View",
    "accumulator",
    "after_import",
    "blank",
    "check_indices",
    "first_kernel",
    "flatten",
    "get_num_threads",
    "in_range",
    "itemsize",
    "numpy_dtype",
    "polynomial",
    "rows_of",
    "tiled",
    "unflatten",
    "values_of",
    "width",
]
