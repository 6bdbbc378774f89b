"""Plans that hand a product to cuBLAS: dense operands as they lie, and a quantized weight in slabs."""

from math import prod

from arrayops.extend import TILE_ROWS, itemsize
from arrayops_kernels.cuda.blocking import RUN
from arrayops_kernels.cuda.decode import add_decoding
from arrayops_kernels.cuda.operands import OUT, WEIGHT, Operands, X
from arrayops_kernels.cuda.program import GEMM_WORKSPACE, VECTOR, Gemm, Matrices, Pointer, ceil_div, stride
from arrayops_kernels.cuda.stacks import Operand

_LEAST_WORK = 1 << 24  # Multiplications below which cuBLAS costs the host more than it saves.
_MOST_MATRICES = (1 << 16) - 1  # The height of a CUDA grid.
_DECODED_ROWS = 1024  # From here, decoding a weight costs less than the faster product saves.
_SLAB = 1 << 27  # Bytes that are decoded at a time, at most about.
_SLAB_ROWS = 256  # A multiple of cuBLAS's largest tile.


def _matrices(
    o: Operands, pointer: Pointer, array: int, steps: tuple[int, int], shape: tuple[int, int]
) -> Matrices | None:
    """An operand as cuBLAS takes it, if it is aligned and has rows or columns that lie side by side."""
    item, between = itemsize(pointer.dtype), o.matrices[0].strides[array] if o.matrices else 0
    for turned in (False, True):
        (outer, inner), (count, length) = (pair[:: -1 if turned else 1] for pair in (steps, shape))
        pitch = outer if count > 1 else length * item + -length * item % VECTOR
        fits = (inner == item or length == 1) and length * item <= pitch < 1 << 31 and between >= 0
        if fits and pointer.aligned and pitch % VECTOR == between % VECTOR == 0:
            return Matrices(pointer, between // item, pitch // item, turned)
    return None


def _ends(o: Operands, dtype: str) -> tuple[Matrices, Matrices] | None:
    """`x` and the result, if cuBLAS can take them, keeps to the error bound, and has nothing else to do."""
    p, work = o.problem, o.work
    if p.scale or p.bias or p.activation or o.routed or max(len(o.matrices), len(o.rows)) > 1:
        return None
    if "int" in dtype or o.x.dtype != dtype or p.out.dtype not in (dtype, "float32"):
        return None
    if p.out.dtype == "float32" and p.precision == "full" and work.depth > RUN:
        return None
    if prod(work) < _LEAST_WORK or work.matrices > _MOST_MATRICES or max(work) >= 1 << 31:
        return None
    down = o.rows[0].strides if o.rows else (0, 0)
    x = _matrices(o, o.x, X, (down[X], o.x_view.strides[-1]), (work.rows, work.depth))
    out = _matrices(o, o.out, OUT, (down[OUT], p.out.strides[-1]), (work.rows, work.channels))
    return (x, out) if x and out else None


def add_dense(o: Operands, dtype: str) -> bool:
    """Whether it could."""
    ends, view = _ends(o, dtype), o.views[0].mT
    if not ends or o.problem.layout or o.index or view.dtype != dtype:
        return False
    weight = _matrices(
        o, o.buffers[0], WEIGHT, (view.strides[-2], view.strides[-1]), (o.work.depth, o.work.channels)
    )
    if weight:
        o.program.steps.append(
            Gemm(ends[0], weight, ends[1], o.work, o.program.reserve(GEMM_WORKSPACE, "uint8"))
        )
    return bool(weight)


def add_slabs(o: Operands, dtype: str) -> bool:
    """Whether it could, and that was worth while."""
    ends, layout, (_, rows, channels, depth) = _ends(o, dtype), o.problem.layout, o.work
    if not ends or not layout or o.matrices or rows < _DECODED_ROWS:
        return False
    (x, out), pitch, item = ends, depth + -depth % VECTOR, itemsize(dtype)
    height = ceil_div(channels, ceil_div(channels * pitch * item, _SLAB) * _SLAB_ROWS) * _SLAB_ROWS
    slab, workspace = (
        o.program.reserve(min(height, channels) * pitch, dtype),
        o.program.reserve(GEMM_WORKSPACE, "uint8"),
    )
    for top in range(0, channels, height):
        count = min(height, channels - top)
        buffers = [
            b.advanced(top // TILE_ROWS * v.strides[-3]) for b, v in zip(o.buffers, o.views, strict=True)
        ]
        views = [
            v._replace(shape=(*v.shape[:-3], ceil_div(count, TILE_ROWS), *v.shape[-2:])) for v in o.views
        ]
        target = Operand(slab, (0,), (stride(pitch * item, dtype),), 1)
        add_decoding(o.program, layout, o.stack(buffers, views, count), target, (1, count, depth))
        part = out._replace(pointer=out.pointer.advanced(top * o.problem.out.strides[-1]))
        o.program.steps.append(
            Gemm(x, Matrices(slab, 0, pitch, True), part, (1, rows, count, depth), workspace)
        )
    return True
