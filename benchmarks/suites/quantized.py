"""Products with the four main formats, against llama.cpp, ONNX Runtime, NumPy and the read bandwidth."""

from contextlib import ExitStack

from benchmarks import machine
from benchmarks.options import Options, Shape
from benchmarks.products import Weight, numpy_product
from benchmarks.report import Report, Table, dimensions, racing, say
from benchmarks.timing import Contestant, race
from benchmarks.weights import normal, whole_blocks

_BITS = {"q4_0": 4, "q4_k": 4, "q6_k": 8, "q8_0": 8}  # Of the ONNX Runtime weight that each format races.
_SHAPES = ((576, 576), (1536, 576), (4096, 4096), (14336, 4096))
_ROWS = (1, 2, 4, 7, 8, 32, 128, 512)


def run(options: Options, report: Report) -> None:
    say("## Quantized products")
    say(
        f"Up to {machine.STREAMED_ROWS} rows, every contestant takes copies of its weight in turn, so that "
        "they come from memory. Bandwidth counts a format's bytes in a file, and a target marked "
        f"(bandwidth) is lowered to {machine.BANDWIDTH_SHARE:.0%} of it. K is rounded up to whole blocks, so "
        "576 is 768 for q4_k and q6_k."
    )
    llama, onnx = racing(options, "llama_cpp"), racing(options, "onnxruntime")
    if llama:
        from benchmarks.peers import ggml

        say(f"llama.cpp uses {ggml.features()}. Its name shows the buffer that holds the weights.")
    table = Table(report, ["format", "weight", "rows", "precision"])
    for format in [name for name in options.formats or _BITS if name in _BITS]:
        for shape in options.shapes or _SHAPES:
            with ExitStack() as stack:
                _race_weight(format, whole_blocks(shape, format), options, table, stack, llama, onnx)
    table.close()


def _race_weight(
    format: str, shape: Shape, options: Options, table: Table, stack: ExitStack, llama: bool, onnx: bool
) -> None:
    counts, threads = options.rows or _ROWS, options.threads
    weight = Weight(format, shape, counts)
    ggml_peer = onnx_peer = None
    if llama:
        from benchmarks.peers import ggml

        ggml_peer = ggml.MatMul(weight, threads, stack)
    if onnx and "full" in options.precisions and any(1 < rows <= machine.STREAMED_ROWS for rows in counts):
        from benchmarks.peers import onnx_ops

        onnx_peer = onnx_ops.MatMulNBits(_BITS[format], shape, threads)

    for rows in counts:
        x = normal((rows, shape[1]))
        for precision in [p for p in options.precisions if rows > 1 or p == "full"]:
            ours = weight.contestant(x, precision)
            peer: Contestant | None
            if rows == 1 or precision == "int8":
                peer = ggml_peer.contestant(x, ours.expected) if ggml_peer else None
            elif rows <= machine.STREAMED_ROWS:
                peer = onnx_peer.contestant(x) if onnx_peer else None
            else:
                peer = numpy_product("NumPy float32", x, [weight.dense], ours.expected)
            limit = machine.reader(weight.blocks.nbytes, threads) if rows == 1 else None
            result, *rivals = race([c for c in (ours, limit, peer) if c], options.passes)
            labels, target = [format, dimensions(shape), rows, precision], _target(format, rows, precision)
            floor = 0.0 if limit else weight.floor(rows, threads)
            table.add(labels, result, next(iter(rivals), None), target, rivals, floor=floor)


def _target(format: str, rows: int, precision: str) -> float | None:
    if rows == 1:
        return machine.BANDWIDTH_SHARE
    if precision == "full":
        return 1.5 if rows <= machine.STREAMED_ROWS else 0.95 if rows >= 128 else None
    return 1.5 if rows < 8 else 3 if rows >= 128 and format in ("q4_0", "q8_0") else 2
