"""Write a model with its matrices quantized."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from arrayops._cli.choosing import KEEP, Policy
from arrayops._cli.importance import Importances
from arrayops._cli.report import Tally, print_report
from arrayops._cli.text import printable
from arrayops._formats import FORMATS
from arrayops._formats.rounding import BY_SEARCH
from arrayops._formats.scheme import LONGEST_SPAN
from arrayops._io import load
from arrayops._io.arrays import to_array
from arrayops._io.entries import Entry, bytes_of, entries_of
from arrayops._io.gguf_values import Metadata
from arrayops._io.safetensors_quantized import form_of
from arrayops._io.saving import write
from arrayops._io.tensors import Stored
from arrayops._ops.decoding import dequantize
from arrayops._ops.encoding import quantize
from arrayops._ops.searching import refusal

_ENCODED = [name for name, format in FORMATS.items() if format.encoder]
_IN_GGUF = [name for name in _ENCODED if not form_of(name, (1, LONGEST_SPAN)).records]
# GGUF's `general.file_type`. Of llama.cpp's mixes, the small one is nearest to a single format.
_FILE_TYPES = {"q4_0": 2, "q4_1": 3, "q8_0": 7, "q5_0": 8, "q5_1": 9, "iq4_nl": 25, "iq4_xs": 30}
_FILE_TYPES |= {"q2_k": 10, "q3_k": 11, "q4_k": 14, "q5_k": 16, "q6_k": 18}


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="IN", help="a model's file, shard, index or folder")
    parser.add_argument("target", metavar="OUT", type=Path, help="a .gguf or .safetensors file")
    parser.add_argument("--format", required=True, type=str.lower, choices=_ENCODED)
    parser.add_argument(
        "--tensor",
        action="append",
        default=[],
        type=_rule,
        metavar="PATTERN=FORMAT",
        help=f"another format, or '{KEEP}', for the names that match a shell pattern; the last match wins",
    )
    parser.add_argument(
        "--importance",
        type=Path,
        metavar="FILE",
        help="an importance matrix in GGUF, as llama-imatrix writes",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace OUT if it exists")


def _rule(text: str) -> tuple[str, str]:
    pattern, _, format = text.rpartition("=")
    if not pattern or format.lower() not in (*_ENCODED, KEEP):
        raise ArgumentTypeError(f"{text!r} is not PATTERN= and one of {', '.join(_ENCODED)} or {KEEP}")
    return pattern, format.lower()


def run(options: Namespace) -> None:
    model, path = load(options.source), options.target
    to_gguf = path.suffix.lower() == ".gguf"
    _check(options, model, to_gguf)
    policy = Policy(
        options.format, options.tensor, to_gguf, to_gguf and "general.architecture" in model.metadata
    )
    importances = Importances(options.importance) if options.importance else None
    tallies: dict[str, Tally] = defaultdict(Tally)
    total = sum(tensor.nbytes for tensor in model._tensors.values())

    def data(
        tensor: Stored, format: str, importance: np.ndarray | None, kept: Callable[[], memoryview]
    ) -> memoryview:
        tally = tallies[tensor.form.type if format == KEEP else format]
        result = kept() if format == KEEP else _encode(tensor, format, importance, tally)
        tally.count(tensor.nbytes, len(result))
        progress.update(tensor.nbytes)
        return result

    entries, remarks, weighted = [], [], 0
    for name, form, kept in entries_of(path, model):
        tensor, importance = model._tensors[name], None
        format, reason = policy.choose(tensor)
        if reason:
            remarks.append(f"{name} {f'stays {form.type}' if format == KEEP else f'gets {format}'}: {reason}")
        if format != KEEP:
            if importances:
                unusable = refusal(FORMATS[format].scheme)
                if (importance := None if unusable else importances.of(tensor)) is None:
                    remarks.append(f"{name} gets no importance: {unusable or 'the file has none for it'}")
                weighted += importance is not None
            if reason and importance is None and FORMATS[format].encoder is not BY_SEARCH:
                importance = np.ones((1, form.shape[-1]))  # It stands in for a searched format.
            dtype = form.type if form.kind == "dense" else form.dtype
            form = form_of(format, form.shape, dtype, form.transposed)
        entries.append(Entry(name, form, partial(data, tensor, format, importance, kept)))
    if importances and not weighted:
        raise ValueError(
            f"{str(importances.path)!r} names no tensor that gets a format which can use importance"
        )
    with tqdm(total=total, unit="B", unit_scale=True, leave=False, disable=None) as progress:
        write(path, entries, _metadata(model.metadata, options.format, to_gguf))
    for remark in remarks:
        print(printable(remark))
    print_report(tallies)


def _check(options: Namespace, names: Collection[str], to_gguf: bool) -> None:
    if options.target.exists() and not options.overwrite:
        raise ValueError(f"{str(options.target)!r} exists: pass --overwrite to replace it")
    for pattern, _ in options.tensor:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise ValueError(f"no tensor's name matches {pattern!r}")
    for format in (options.format, *(format for _, format in options.tensor)):
        if to_gguf and format not in (*_IN_GGUF, KEEP):
            raise ValueError(
                f"GGUF cannot hold our {format}: write .safetensors, or use {', '.join(_IN_GGUF)}"
            )


def _metadata(metadata: Mapping[str, Any], format: str, to_gguf: bool) -> Mapping[str, Any]:
    kept = metadata.without("general.file_type") if isinstance(metadata, Metadata) else dict(metadata)
    if not to_gguf:
        return kept
    file_type = {"general.file_type": _FILE_TYPES[format]} if format in _FILE_TYPES else {}
    return kept | {"general.quantization_version": 2, **file_type}


def _encode(tensor: Stored, format: str, importance: np.ndarray | None, tally: Tally) -> memoryview:
    x = dequantize(to_array(tensor._replace(form=tensor.form._replace(transposed=False)), None, None))
    x = x.reshape(1 if importance is None else len(importance), -1, x.shape[-1])
    if len(x) == 1:
        x, importance = x[0], None if importance is None else importance[0]
    try:
        q = quantize(x, format, importance=importance)
    except ValueError as error:
        raise ValueError(f"tensor {tensor.name!r}, seen with shape {x.shape}: {error}") from None
    tally.compare(x, q)
    return bytes_of(q)
