"""The costs around the arithmetic: a call, opening a file, and reading its tensors."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import arrayops as ao
from benchmarks.checks import Expected, product, relative
from benchmarks.options import Options
from benchmarks.report import Report, Table, dimensions, racing, say
from benchmarks.timing import Contestant, Result, race
from benchmarks.weights import BLOCKS, normal, random_blocks

_TINY = (32, 32)
_TENSOR = (4096, 4096)
_VOCABULARY = 49_000
_FORMATS = ("q4_0", "q4_k", "q6_k", "q8_0")

_CALL = Result("limit", 3e-6)
_OPEN = Result("limit", 0.05)
_READ_RATE = 1e9


def run(options: Options, report: Report) -> None:
    say("## Overheads")
    files = racing(options, "gguf")
    table = Table(report, ["case"])
    _calls(options, table)
    _plans(options, table)
    if files:
        with TemporaryDirectory() as folder:
            path = Path(folder, "model.gguf")
            tensors = {
                format: random_blocks(format, _TENSOR)
                for format in options.formats or _FORMATS
                if format in BLOCKS
            }
            _write(path, tensors)
            _open(path, options, table)
            for format, blocks in tensors.items():
                _read(path, format, blocks, options, table)
    table.close()


def _calls(options: Options, table: Table) -> None:
    q, x = ao.from_bytes(random_blocks("q4_0", _TINY), "q4_0", _TINY), normal((1, _TINY[1]))
    w = q.mT
    dense = ao.dequantize(w)
    full, int8 = (product(x, dense, "float32", precision) for precision in ("full", "int8"))
    contestants = [
        Contestant("`x @ q.mT`", lambda: x @ q.mT, full, ours=True),
        Contestant("`matmul(x, w)`", lambda: ao.matmul(x, w), full, ours=True),
        Contestant('`matmul(x, w, precision="int8")`', lambda: ao.matmul(x, w, precision="int8"), int8, True),
        Contestant("NumPy float32", lambda: x @ dense, full),
    ]
    *calls, peer = race(contestants, options.passes)
    for call in calls:
        table.add([f"{call.name} on {dimensions(_TINY)} q4_0"], call, _CALL, 1, [peer])


def _plans(options: Options, table: Table) -> None:
    w, x = ao.from_bytes(random_blocks("q4_0", _TINY), "q4_0", _TINY).mT, normal((1, _TINY[1]))
    full = product(x, ao.dequantize(w), "float32", "full")
    stream = ao.plan(ao.matmul, ao.Spec((None, _TINY[1]), x.dtype), w)
    forced = ao.plan(ao.matmul, x, w, kernel=stream.kernel)
    contestants = [
        Contestant("a plan for any rows", lambda: stream(x, w), full, ours=True),
        Contestant("a plan with a forced kernel", lambda: forced(x, w), full, ours=True),
        Contestant("`matmul(x, w)`", lambda: ao.matmul(x, w), full, ours=True),
    ]
    *plans, plain = race(contestants, options.passes)
    for plan in plans:
        table.add([f"{plan.name} on {dimensions(_TINY)} q4_0"], plan, plain, 1)


def _write(path: Path, tensors: dict[str, np.ndarray]) -> None:
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_token_list([f"token{i}" for i in range(_VOCABULARY)])
    writer.add_token_types([1] * _VOCABULARY)
    writer.add_token_merges([f"to ken{i}" for i in range(_VOCABULARY)])
    for format, blocks in tensors.items():
        writer.add_tensor(format, blocks, raw_dtype=gguf.GGMLQuantizationType[format.upper()])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _open(path: Path, options: Options, table: Table) -> None:
    import gguf

    key = "tokenizer.ggml.tokens"
    expected = Expected((np.array(_VOCABULARY, np.float64),), "int64", relative(0))
    contestants = [
        Contestant("arrayops", lambda: ao.load(path), expected, True, read=lambda m: len(m.metadata[key])),
        Contestant("gguf", lambda: gguf.GGUFReader(path), expected, read=lambda r: len(r.fields[key].data)),
    ]
    ours, peer = race(contestants, options.passes)
    table.add([f"open a GGUF of {_VOCABULARY:,} tokens"], ours, _OPEN, 1, [peer])


def _read(path: Path, format: str, blocks: np.ndarray, options: Options, table: Table) -> None:
    import gguf

    model = ao.load(path)
    want = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[format.upper()])
    expected = Expected((want.astype(np.float64),), "float32", relative(0))
    contestant = Contestant("arrayops", lambda: model[format], expected, ours=True, read=ao.dequantize)
    (ours,) = race([contestant], options.passes)
    rate = blocks.nbytes / ours.seconds
    case = f"read {dimensions(_TENSOR)} {format} from the page cache: {rate / 1e9:.2f} GB/s"
    table.add([case], ours, Result(f"{_READ_RATE / 1e9:g} GB/s", blocks.nbytes / _READ_RATE), 1)
