"""Random cases that nothing was tuned to, each against its best peer. It finds the slow corners."""

import math
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

import arrayops as ao
from benchmarks import checks
from benchmarks.formats import NAMES
from benchmarks.operations import ALONG_AN_AXIS, OPS, Case, make_case
from benchmarks.options import Options
from benchmarks.report import Report, Table, dimensions, racing, say
from benchmarks.suites import dense
from benchmarks.timing import Contestant, fastest, race
from benchmarks.weights import BLOCKS, Weight, normal, whole_blocks

_FLOOR = 0.9
_MOST_ELEMENTS = 1 << 23
_LONGEST = 8192  # Of a weight's sides.
_MOST_PRODUCTS = 1 << 31  # Multiplications.
_UNROTATED = [1 << 30]  # Rows for which a weight has one copy, so that every contestant finds it in cache.
_ORDERS = ("C", "C", "transposed", "sliced", "strided")
_INTERFACES = ("NumPy", "NumPy", "JAX", "jax.jit")


class _Draw(NamedTuple):
    """What all kinds of case have. JAX's arrays have no order in memory."""

    random: np.random.Generator
    dtype: str
    order: str
    interface: str

    def pick(self, choices: Sequence[Any]) -> Any:
        return choices[int(self.random.integers(len(choices)))]

    def size(self, most: float, least: int = 1) -> int:
        """Even in its logarithm. Half are rounded to the multiples that models have."""
        n = int(math.exp(self.random.uniform(math.log(least), math.log(max(most, least) + 1))))
        return n - n % 32 if n >= 64 and self.random.random() < 0.5 else n

    def laid_out(self, x: np.ndarray) -> np.ndarray:
        if self.order == "transposed":
            return np.asfortranarray(x)
        if self.order == "sliced":
            return np.concatenate([x, x[..., :3]], axis=-1)[..., : x.shape[-1]]
        return np.repeat(x, 2, axis=-1)[..., ::2] if self.order == "strided" else x

    def contestant(
        self, name: str, call: Callable[..., Any], operands: Sequence[Any], expected: Any
    ) -> Contestant:
        """Ours or a peer's, through the interface."""
        ours = name == "arrayops"
        if self.interface == "NumPy":
            return Contestant(name, partial(call, *operands), expected, ours)
        import jax

        held = [ao.to_device(x, xp=jax.numpy) for x in operands]
        call = call if self.interface == "JAX" else jax.jit(call)
        return Contestant(name, lambda: jax.block_until_ready(call(*held)), expected, ours)


Field = tuple[list[object], list[Contestant]]  # The labels, and ours followed by the peers.


def run(options: Options, report: Report) -> None:
    seed = secrets.randbits(32) if options.seed is None else options.seed
    say("## Slow corners")
    say(
        f"{options.cases} cases from `--seed {seed}`. Peers get the same order in memory, and through "
        "JAX the peer is JAX's own ops, eager or jitted like ours. Each contestant reuses one weight."
    )
    peers, racers = dense.peers_of(options), {p for p in ("torch", "llama_cpp", "jax") if racing(options, p)}
    if "jax" in racers:
        import_module("benchmarks.peers.jax_ops")  # It holds JAX's settings.
    table = Table(report, ["case", "op", "shape", "option", "dtype", "order", "interface"])
    for number, draw in _draws(seed, options, "jax" in racers):
        with ExitStack() as stack:
            kind = draw.pick(("op", "op", "quantized", "dense"))
            if kind == "op":
                labels, contestants = _op(draw, peers)
            elif kind == "quantized":
                labels, contestants = _quantized(draw, "llama_cpp" in racers, options.threads, stack)
            else:
                labels, contestants = _product(draw, "torch" in racers)
            ours, *rivals = race(contestants, options.passes, fastest_peer=True)
        table.add([number, *labels, *draw[1:]], ours, fastest(rivals), _FLOOR, rivals)
    table.close()
    table.summarize(1.0)


def _draws(seed: int, options: Options, jax: bool) -> Iterator[tuple[int, _Draw]]:
    """Each has its own generator, so that `--only` can repeat one."""
    for number in options.only or range(options.cases):
        draw = _Draw(np.random.default_rng([seed, number]), "", "", "")
        dtype, order, interface = map(draw.pick, (options.dtypes, _ORDERS, _INTERFACES))
        interface = interface if jax else "NumPy"
        yield number, _Draw(draw.random, dtype, order if interface == "NumPy" else "C", interface)


def _op(draw: _Draw, peers: Sequence[Callable[[Case], Contestant | None]]) -> Field:
    op, left, sizes = draw.pick(OPS), draw.size(_MOST_ELEMENTS, 100), []
    for _ in range(draw.pick((0, 1, 1, 1, 2, 3))):
        sizes.append(draw.size(left // 2))
        left //= sizes[-1]
    shape = tuple(draw.random.permutation([*sizes, left]).tolist())
    axis = draw.pick(range(len(shape))) if op in ALONG_AN_AXIS else -1
    case = make_case(op, shape, draw.dtype, axis)
    case = case._replace(operands=tuple(draw.laid_out(x) if x.shape == shape else x for x in case.operands))
    labels: list[object] = [op, dimensions(shape), f"axis {axis}" if op in ALONG_AN_AXIS else ""]
    if draw.interface == "NumPy":
        rivals = [
            rival for peer in peers if (rival := peer(case)) and (draw.order == "C" or rival.name != "JAX")
        ]
        return labels, [dense.ours(case), *rivals]
    from benchmarks.peers import jax_ops

    call = partial(getattr(ao, op), **({"axis": axis} if op in ALONG_AN_AXIS else {}))
    calls: dict[str, Callable[..., Any]] = {"arrayops": call, "JAX": jax_ops.formulas(axis)[op]}
    return labels, [draw.contestant(*item, case.operands, case.expected) for item in calls.items()]


def _sizes(draw: _Draw, least: int) -> tuple[int, int, int]:
    n, k = draw.size(_LONGEST, least), draw.size(_LONGEST, least)
    return draw.size(min(_LONGEST // 4, _MOST_PRODUCTS / n / k)), n, k


def _quantized(draw: _Draw, llama: bool, threads: int, stack: ExitStack) -> Field:
    format, precision, (m, n, k) = draw.pick(NAMES), draw.pick(("full", "int8")), _sizes(draw, 64)
    n, k = whole_blocks((n, k), format)
    weight, x = Weight(format, (n, k), _UNROTATED), draw.laid_out(normal((m, k), draw.dtype))
    expected, wide = (
        checks.product(x, weight.dense, draw.dtype, precision),
        np.ascontiguousarray(x, np.float32),
    )
    call, plain = partial(ao.matmul, precision=precision), expected._replace(dtype="float32")
    contestants = [draw.contestant("arrayops", call, (x, weight.copies[0]), expected)]
    if draw.interface != "NumPy":
        contestants.append(draw.contestant("JAX, dense", lambda x, w: x @ w, (wide, weight.dense), plain))
    else:
        contestants.append(Contestant("NumPy, dense", partial(np.matmul, wide, weight.dense), plain))
        if llama and format in BLOCKS and (precision == "int8" or m == 1):
            from benchmarks.peers import ggml

            contestants.append(ggml.MatMul(weight, threads, stack).contestant(wide, plain))
    return [format, dimensions((m, k, n)), precision], contestants


def _product(draw: _Draw, torch: bool) -> Field:
    m, n, k = _sizes(draw, 1)
    batch = draw.pick(((), (), (draw.size(min(64, _MOST_ELEMENTS / (m * k + k * n + m * n))),)))
    x, w = normal((*batch, m, k), draw.dtype), normal((*batch, k, n), draw.dtype, seed=0)
    # NumPy hands only matrices to BLAS, and Fortran's order would interleave those of a batch.
    w = np.ascontiguousarray(w.mT).mT if draw.order == "transposed" else draw.laid_out(w)
    expected = checks.product(x, w, draw.dtype)
    contestants = [draw.contestant("arrayops", ao.matmul, (x, w), expected)]
    if draw.interface != "NumPy":
        contestants.append(draw.contestant("JAX", lambda x, w: x @ w, (x, w), expected))
    elif draw.dtype == "float32":
        contestants.append(Contestant("NumPy", partial(np.matmul, x, w), expected))
    else:
        widened = lambda: (x.astype(np.float32) @ w.astype(np.float32)).astype(x.dtype)  # noqa: E731
        contestants.append(Contestant("NumPy, widened", widened, expected))
    if torch and draw.interface == "NumPy":
        from benchmarks.peers import torch_ops

        contestants.append(torch_ops.product(x, w, expected))
    return ["matmul", dimensions((*batch, m, k, n)), ""], contestants
