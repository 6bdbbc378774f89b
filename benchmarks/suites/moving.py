"""Moving quantized data, `take` from tables of two heights, and calls through the namespace."""

import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

import arrayops as ao
from benchmarks.checks import Expected, product, relative
from benchmarks.options import Options, Shape
from benchmarks.report import Report, Table, dimensions, say
from benchmarks.timing import Contestant, race
from benchmarks.weights import normal, random_weight

_SHAPE = (4096, 4096)
_FORMATS = ("q4_0", "q4_k", "q8_0")
_OFFSET = 5  # Rows: not on the edge of a tile.
_HEIGHTS, _WIDTH = (1024, 131_072), 256

_OF_MEMCPY = 1 / 3
_SAME = 0.9  # What two equal costs may be apart in a race.


def run(options: Options, report: Report) -> None:
    say("## Moving quantized data")
    table = Table(report, ["format", "shape", "case"])
    for format in options.formats or _FORMATS:
        for shape in options.shapes or [_SHAPE]:
            _moves(format, shape, options, table)
    table.close()
    table = Table(report, ["case"])
    _take(options, table)
    _namespace(options, table)
    table.close()


def _exactly(values: np.ndarray) -> Expected:
    return Expected((values,), "float32", relative(0))


def _moves(format: str, shape: Shape, options: Options, table: Table) -> None:
    """Each case writes about as many bytes as `q` has, and `memcpy` writes those to memory that is mapped."""
    q, cache, half = random_weight(format, shape), random_weight(format, shape), shape[0] // 32 * 16
    values, (top, bottom), uneven = (
        ao.dequantize(q),
        (q[:half], q[half : 2 * half]),
        ao.split(q, [half + _OFFSET]),
    )
    experts, pickled, run = ao.stack([cache, cache]), pickle.dumps(q, protocol=5), q[:-_OFFSET]
    twice = ao.concat([q, q])
    cases: dict[str, tuple[Callable[[], Any], Callable[[Any], Any], np.ndarray]] = {
        "`concat` of whole tiles": (lambda: ao.concat([top, bottom]), _same, values[: 2 * half]),
        "`concat` off a tile's edge": (lambda: ao.concat(uneven), _same, values),
        "`stack`": (lambda: ao.stack([top, bottom]), _same, values[: 2 * half].reshape(2, half, -1)),
        "`tile`": (lambda: ao.tile(uneven[0], (2, 1)), _same, np.tile(values[: half + _OFFSET], (2, 1))),
        f"`q[{_OFFSET}:]`": (lambda: q[_OFFSET:], _same, values[_OFFSET:]),
        "`q[::2]`": (lambda: twice[::2], _same, np.tile(values, (2, 1))[::2]),
        "`assign` of a matrix": (lambda: ao.assign(experts, q, index=1), lambda x: x[1], values),
        f"`assign` at row {_OFFSET}": (
            lambda: ao.assign(cache, run, start=_OFFSET),
            lambda x: x[_OFFSET:],
            values[:-_OFFSET],
        ),
        "`pickle.dumps`": (lambda: pickle.dumps(q, protocol=5), pickle.loads, values),
        "`pickle.loads`": (lambda: pickle.loads(pickled), _same, values),
    }
    source, target = np.ones(q.nbytes, np.uint8), np.ones(q.nbytes, np.uint8)
    memcpy = Contestant(
        "`memcpy`",
        lambda: np.copyto(target, source),
        _exactly(np.ones(1)),
        read=lambda _: target[-1:].astype(np.float32),
    )
    plain, ones = pickle.dumps(source, protocol=5), memcpy._replace(name="pickle of a plain array")
    peers = {
        "`pickle.dumps`": [ones._replace(run=lambda: pickle.dumps(source, protocol=5))],
        "`pickle.loads`": [ones._replace(run=lambda: pickle.loads(plain))],
    }
    for case, (move, read, want) in cases.items():
        mover = Contestant("arrayops", move, _exactly(want), ours=True, read=read)
        ours, rival, *others = race([mover, memcpy, *peers.get(case, ())], options.passes)
        table.add([format, dimensions(shape), case], ours, rival, _OF_MEMCPY, others)


def _same(x: Any) -> Any:
    return x


def _take(options: Options, table: Table) -> None:
    def contestant(height: int) -> Contestant:
        q, rows = random_weight("q4_0", (height, _WIDTH)), np.array([3, height // 2, height - 1, 77])
        want = _exactly(ao.dequantize(q)[rows])
        return Contestant(f"{height:,} rows", lambda: ao.take(q, rows, axis=0), want, ours=True)

    short, tall = race(list(map(contestant, _HEIGHTS)), options.passes)
    table.add([f"`take` of 4 from {tall.name} of q4_0"], tall, short, _SAME)


def _namespace(options: Options, table: Table) -> None:
    x, w = normal((1, 32)), random_weight("q4_0", (32, 32)).mT
    xp, want = ao.array_namespace(x, w), product(x, ao.dequantize(w), "float32")
    for name, through, plain, rival, expected, target in (
        ("`xp.matmul`", lambda: xp.matmul(x, w), lambda: ao.matmul(x, w), "`ao.matmul`", want, _SAME),
        ("`xp.add`", lambda: xp.add(x, x), lambda: np.add(x, x), "`np.add`", _exactly(2 * x), None),
    ):
        pair = [Contestant(name, through, expected, ours=True), Contestant(rival, plain, expected)]
        ours, peer = race(pair, options.passes)
        table.add([f"{name} of 32 elements"], ours, peer, target)
