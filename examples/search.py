"""Top-k search over quantized embeddings, for arrays of any library, and its recall against float32.

python examples/search.py --formats q4_0 q8_0
python examples/search.py --xp MODULE --embeddings table.safetensors
"""

import argparse
import importlib
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import arrayops as ao

Array = Any

_BLOCK = 1 << 14  # Rows scored at a time, which bounds the memory that scores take.
_TOPICS, _SPREAD = 64, 0.7  # Made-up embeddings lie around topics, as real ones do.


def top_k(queries: Array, table: Array, k: int) -> Array:
    """For each query, the `k` rows of a dense or quantized table with the largest products, best first."""
    xp = ao.array_namespace(queries, table)
    starts, scores, rows = range(0, table.shape[0], _BLOCK), [], []
    for start, block in zip(starts, xp.split(table, starts[1:]), strict=True):
        products = xp.matmul(queries, xp.matrix_transpose(block))
        best = _largest(products, k)
        scores.append(xp.take_along_axis(products, best, axis=-1))
        rows.append(best + start)
    return xp.take_along_axis(xp.concat(rows, axis=-1), _largest(xp.concat(scores, axis=-1), k), axis=-1)


def _largest(scores: Array, k: int) -> Array:
    return ao.array_namespace(scores).argsort(-scores, axis=-1)[:, : min(k, scores.shape[-1])]


def recall(found: Array, wanted: Array) -> float:
    """The share of the wanted rows that were found."""
    xp = ao.array_namespace(found, wanted)
    return float(xp.mean(xp.astype(xp.any(wanted[:, :, None] == found[:, None, :], axis=-1), xp.float32)))


def normalized(x: Array) -> Array:
    """Rows of length 1, so that a dot product is a cosine."""
    return ao.rms_norm(ao.dequantize(x, dtype="float32"), eps=1e-12) * x.shape[-1] ** -0.5


def made_up(library: Any, count: int, width: int) -> Array:
    seeded = random.Random(0)

    def noise(rows: int) -> Array:
        draws = library.asarray([seeded.gauss() for _ in range(rows * width)], dtype=library.float32)
        return ao.array_namespace(draws).reshape(draws, (rows, width))

    topics = ao.tile(noise(_TOPICS), (-(-count // _TOPICS), 1))
    return topics[:count, :] + _SPREAD * noise(count)


def from_file(library: Any, path: Path, name: str | None) -> Array:
    """The named matrix, or else the first of the tallest."""
    model = ao.load(path)
    heights = {key: x.shape[0] for key in model if name in (None, key) and (x := model[key]).ndim == 2}
    if not heights:
        raise ValueError(f"{path} holds no matrix" + (f" named {name!r}" if name else ""))
    return ao.to_device(model[max(heights, key=heights.__getitem__)], xp=library)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--xp", default="numpy", metavar="MODULE", help="an array library (default: %(default)s)")
    add(
        "--formats",
        nargs="+",
        default=["q8_0", "q5_0", "q4_0"],
        type=str.lower,
        choices=ao.formats(),
        metavar="FORMAT",
    )
    add("--embeddings", type=Path, metavar="FILE", help="GGUF or safetensors (default: made-up embeddings)")
    add("--tensor", metavar="NAME", help="the file's matrix (default: its tallest)")
    add("--rows", type=int, default=20_000, help="of made-up embeddings (default: %(default)s)")
    add("--width", type=int, default=256, help="of made-up embeddings (default: %(default)s)")
    add(
        "--queries", type=int, default=100, help="rows that are held out to search for (default: %(default)s)"
    )
    add("-k", type=int, default=10, help="results for each query (default: %(default)s)")
    return parser


def run(options: argparse.Namespace) -> None:
    if min(options.rows, options.width, options.queries, options.k) < 1:
        raise ValueError("--rows, --width, --queries and -k must be positive")

    library = importlib.import_module(options.xp)
    library = ao.array_namespace(library.asarray(0))
    if options.embeddings:
        embeddings = from_file(library, options.embeddings, options.tensor)
    else:
        embeddings = made_up(library, options.rows + options.queries, options.width)
    if embeddings.shape[0] <= options.queries:
        raise ValueError(f"--queries must be fewer than the {embeddings.shape[0]} embeddings")
    table, queries = ao.split(normalized(embeddings), [-options.queries])
    wanted, (rows, width) = top_k(queries, table, options.k), table.shape
    print(f"{rows:,} embeddings of {width}, {4 * rows * width / 1e6:.1f} MB in float32")
    for format in options.formats:
        q = ao.quantize(table, format)
        share = recall(top_k(queries, q, options.k), wanted)
        print(f"{format:>7}: {q.nbytes / 1e6:6.1f} MB, recall@{options.k} {share:.3f}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = make_parser()
    try:
        run(parser.parse_args(arguments))
    except (ImportError, NotImplementedError, OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
