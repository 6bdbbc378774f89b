"""List a model's tensors, with their formats and bits a weight."""

import json
import math
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from arrayops._cli.text import print_table
from arrayops._io import load
from arrayops._io.sizes import size_text
from arrayops._io.tensors import Stored


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("path", help="a model's file, shard, index or folder")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(options: Namespace) -> None:
    tensors = list(load(options.path)._tensors.values())
    by_format = defaultdict(list)
    for tensor in tensors:
        by_format[_format(tensor)].append(tensor)
    listed = [{"name": t.name, "format": _format(t), "shape": _shape(t), **_size([t])} for t in tensors]
    formats = {name: {"tensors": len(group), **_size(group)} for name, group in sorted(by_format.items())}
    total = {"tensors": len(tensors), **_size(tensors)}
    if options.json:
        print(json.dumps({"tensors": listed, "formats": formats, "total": total}, indent=2))
        return
    rows = [[row["name"], row["format"], str(row["shape"]), _bits(row)] for row in listed]
    print_table(["tensor", "format", "shape", "bits a weight"], rows, left=3)
    print()
    rows = [
        [name, str(row["tensors"]), f"{row['weights']:,}", _bytes(row), _bits(row)]
        for name, row in (*formats.items(), ("all", total))
    ]
    print_table(["format", "tensors", "weights", "size", "bits a weight"], rows, left=1)


def _format(tensor: Stored) -> str:
    return f"unknown ({tensor.form.type})" if tensor.form.kind == "unknown" else tensor.form.type


def _shape(tensor: Stored) -> tuple[int, ...]:
    shape = tensor.form.shape
    return (*shape[:-2], *shape[:-3:-1]) if tensor.form.transposed else shape


def _size(tensors: Sequence[Stored]) -> dict[str, Any]:
    weights = sum(math.prod(tensor.form.shape) for tensor in tensors)
    known = all(tensor.form.kind != "unknown" for tensor in tensors)
    nbytes = sum(tensor.nbytes for tensor in tensors)
    return {
        "weights": weights,
        "bytes": nbytes if known else None,
        "bits_per_weight": 8 * nbytes / weights if known and weights else None,
    }


def _bytes(row: dict[str, Any]) -> str:
    return "?" if row["bytes"] is None else size_text(row["bytes"])


def _bits(row: dict[str, Any]) -> str:
    return "?" if row["bits_per_weight"] is None else f"{row['bits_per_weight']:.2f}"
