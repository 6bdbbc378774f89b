"""Products of dense operands."""

from collections.abc import Sequence
from functools import partial
from itertools import product

import numpy as np

import arrayops as ao
from benchmarks import checks, machine
from benchmarks.options import PRODUCTS, Options, Shape
from benchmarks.products import arrayops_product, in_turn, numpy_product
from benchmarks.report import Report, Table, dimensions, racing, say
from benchmarks.timing import Contestant, fastest, race
from benchmarks.weights import normal

_SHAPES = ((1536, 576), (4096, 4096))
_ORDERS = ("(N, K)", "(K, N)")  # How the weight lies in memory.
_ATTENTION = ((9, 1, 256, 64), (9, 256, 256, 64), (32, 1, 2048, 128), (32, 128, 512, 128))
_CALL = 3e-6  # Seconds that a call may add to NumPy's.


def run(options: Options, report: Report) -> None:
    say("## Dense products")
    say(
        f"Up to {machine.STREAMED_ROWS} rows, float weights are taken from copies in turn, so that they come "
        f"from memory. The float32 target allows {_CALL * 1e6:g} µs for the call."
    )
    kinds = [kind for kind in options.ops or PRODUCTS if kind in PRODUCTS]
    torch = bool({"attention", "int8"} & {*kinds}) and racing(options, "torch")
    table = Table(report, ["product", "right operand", "rows", "order"])
    for kind in kinds:
        if kind == "attention":
            _attention(options, table, torch)
            continue
        for shape in options.shapes or _SHAPES:
            if kind == "int8":
                _int8(shape, options, table, torch)
            elif kind == "pack":
                _packed(shape, options, table)
            elif kind in options.dtypes:
                for order in _ORDERS:
                    (_float16 if kind == "float16" else _float32)(shape, order, options, table)
    table.close()


def _float16(shape: Shape, order: str, options: Options, table: Table) -> None:
    weights = _copies(normal(shape, "float16", seed=0), order)
    wide = weights[0].astype(np.float32)
    for rows in options.rows or (1, 128, 512):
        x, labels = normal((rows, shape[1]), "float16"), ["float16", dimensions(shape), rows, order]
        expected = checks.product(x, wide, "float16")
        contestant = arrayops_product("arrayops", x, in_turn(weights, rows), expected)
        if rows <= machine.STREAMED_ROWS:
            ours, limit = race(
                [contestant, machine.reader(weights[0].nbytes, options.threads)], options.passes
            )
            table.add(labels, ours, limit, machine.BANDWIDTH_SHARE if rows == 1 else None)
        else:
            ours, blas = race([contestant, _blas(x, wide, expected)], options.passes)
            table.add(labels, ours, blas, 0.9)


def _float32(shape: Shape, order: str, options: Options, table: Table) -> None:
    weights = _copies(normal(shape, seed=0), order)
    for rows in options.rows or (1, 8, 32, 128, 512):
        x = normal((rows, shape[1]))
        work = x, in_turn(weights, rows), checks.product(x, weights[0], "float32")
        ours, peer = race(
            [arrayops_product("arrayops", *work), numpy_product("NumPy", *work)], options.passes
        )
        table.add(["float32", dimensions(shape), rows, order], ours, peer, 1, allowance=_CALL)


def _packed(shape: Shape, options: Options, table: Table) -> None:
    """Packing chooses a layout, so NumPy gets the better of its two as well."""
    plain = {order: _copies(normal(shape, seed=0), order) for order in _ORDERS}
    packed = [ao.pack(weight) for weight in plain["(K, N)"]]
    for rows in options.rows or (2, 4, 8, 16, 32):
        x = normal((rows, shape[1]))
        expected = checks.product(x, plain["(K, N)"][0], "float32")
        peers = [numpy_product(f"NumPy {o}", x, in_turn(plain[o], rows), expected) for o in _ORDERS]
        contestant = arrayops_product("arrayops", x, in_turn(packed, rows), expected)
        ours, *rivals = race([contestant, *peers], options.passes)
        target = 2 if 2 <= rows <= 32 else None
        table.add(["pack float32", dimensions(shape), rows, "packed"], ours, fastest(rivals), target, rivals)


def _attention(options: Options, table: Table, torch: bool) -> None:
    for (heads, rows, length, width), dtype in product(_ATTENTION, options.dtypes):
        if options.rows and rows not in options.rows:
            continue
        cache = normal((heads, length, width), dtype, seed=0)
        for name, x, right, order in (
            ("scores", normal((heads, rows, width), dtype), cache.mT, "(N, K)"),
            ("values", normal((heads, rows, length), dtype), cache, "(K, N)"),
        ):
            ours = arrayops_product("arrayops", x, [right], checks.product(x, right, dtype))
            labels = [f"attention {name} {dtype}", dimensions(cache.shape), rows, order]
            _without_target(labels, ours, x, right, options, table, torch)


def _int8(shape: Shape, options: Options, table: Table, torch: bool) -> None:
    random = np.random.default_rng(0)
    weight = random.integers(-128, 128, shape, np.int8).T
    for rows in options.rows or (1, 32, 512):
        x = random.integers(-128, 128, (rows, shape[1]), np.int8)
        call = partial(ao.matmul, x, weight, dtype=np.int32)
        ours = Contestant("arrayops", call, checks.product(x, weight, "int32"), ours=True)
        _without_target(["int8", dimensions(shape), rows, "(N, K)"], ours, x, weight, options, table, torch)


def _without_target(
    labels: Sequence[object],
    contestant: Contestant,
    x1: np.ndarray,
    x2: np.ndarray,
    options: Options,
    table: Table,
    torch: bool,
) -> None:
    peers = [_blas(x1, x2, contestant.expected)]
    if torch:
        from benchmarks.peers import torch_ops

        peers.append(torch_ops.product(x1, x2, contestant.expected))
    ours, *rivals = race([contestant, *peers], options.passes, fastest_peer=True)
    table.add(labels, ours, fastest(rivals), None, rivals)


def _blas(x1: np.ndarray, x2: np.ndarray, expected: checks.Expected) -> Contestant:
    """The same product on operands that were widened beforehand."""
    x1, x2 = np.asarray(x1, np.float32), np.asarray(x2, np.float32)
    return numpy_product("NumPy float32", x1, [x2], expected._replace(dtype="float32"))


def _copies(weight: np.ndarray, order: str) -> list[np.ndarray]:
    """Right-hand operands (K, N) from a weight (N, K)."""
    first = weight.T if order == "(N, K)" else weight.T.copy()
    return [first.copy("K") for _ in range(machine.copies(weight.nbytes))]
