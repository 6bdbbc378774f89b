"""Device time, from replays of a CUDA graph, so that no launch waits for Python."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import median
from typing import Any

import cupy

from benchmarks.timing import Result

ROTATED_BYTES = 200 << 20  # Four times the H100's L2.
_MOST_COPIES = 64
_LEAST_CALLS = 8  # In a graph, which then hides the cost of starting one.
_REPLAYS = 7
_HOST_CALLS = 200  # Too few to fill the queue of launches.
_PASSES = 5
_PEERS_SLACK = 10
_MOST_JITTED, _JITTED_CALLS = 64, 20
_JITTED_SECONDS = 1e-3  # Of device time in one jitted call, which hide JAX's time on the host.

Calls = Sequence[Callable[[], Any]]
Timer = Callable[[], tuple[float, Any]]  # Seconds for one call, and what the last call gave.
Error = Callable[[Any], float]  # Of a result.

_stream = cupy.cuda.Stream(non_blocking=True)


def copies_of(nbytes: int) -> int:
    """How many inputs of this size to take in turn. Tiny ones stay in L2, for every contestant."""
    return min(_MOST_COPIES, math.ceil(ROTATED_BYTES / nbytes))


def rotated(x: Any) -> list[Any]:
    return [x, *(x.copy() for _ in range(copies_of(x.nbytes) - 1))]


def _repeated(calls: Calls) -> Calls:
    return [*calls] * math.ceil(_LEAST_CALLS / len(calls))


def _replayed(replay: Callable[[], Any], stream: Any) -> float:
    events = [cupy.cuda.Event() for _ in range(_REPLAYS + 1)]
    for event in events:
        replay()
        event.record(stream)
    stream.synchronize()
    return float(median(map(cupy.cuda.get_elapsed_time, events, events[1:]))) / 1e3


def _on_cupy(result: Any) -> Any:
    return tuple(map(cupy.from_dlpack, result)) if isinstance(result, tuple) else cupy.from_dlpack(result)


def on_cupy(calls: Calls) -> Timer:
    calls = _repeated(calls)
    cupy.cuda.Device().synchronize()
    with _stream:
        calls[0]()
        _stream.begin_capture()
        try:
            results = [call() for call in calls]
        finally:
            graph = _stream.end_capture()
    return lambda: (_replayed(partial(graph.launch, _stream), _stream) / len(calls), results[-1])


def on_torch(calls: Calls) -> Timer:
    import torch

    calls, graph = _repeated(calls), torch.cuda.CUDAGraph()
    cupy.cuda.Device().synchronize()
    calls[0]()
    with torch.cuda.graph(graph):
        results = [call() for call in calls]
    return lambda: (
        _replayed(graph.replay, cupy.cuda.Stream.null) / len(calls),
        _on_cupy(results[-1]),
    )


def on_jax(function: Callable[..., Any], operands: Sequence[tuple[Any, ...]], seconds: float = 1e-6) -> Timer:
    """Of calls that take about `seconds`, in one jitted function. Barriers keep XLA from merging them."""
    import jax

    count = max(len(operands), min(_MOST_JITTED, math.ceil(_JITTED_SECONDS / seconds)))

    def chain(operands: Sequence[tuple[Any, ...]]) -> Any:
        results: list[Any] = []
        for i in range(count):
            inputs, results[-1:] = jax.lax.optimization_barrier((operands[i % len(operands)], results[-1:]))
            results.append(function(*inputs))
        # Each array that leaves the function costs the host more than a small call costs the device.
        return results[-1], jax.numpy.stack([y.ravel()[0] for y in jax.tree.leaves(results)])

    jitted = jax.jit(chain)

    def timer() -> tuple[float, Any]:
        jax.block_until_ready([jitted(operands), jitted(operands)])
        start = time.perf_counter()
        for _ in range(_JITTED_CALLS):
            results = jitted(operands)
        jax.block_until_ready(results)
        return (time.perf_counter() - start) / _JITTED_CALLS / count, _on_cupy(results[0])

    cupy.cuda.Device().synchronize()
    return timer


def on_host(call: Callable[[], Any]) -> Timer:
    """Until an eager call returns."""

    def timer() -> tuple[float, Any]:
        call()
        cupy.cuda.Device().synchronize()
        start = time.perf_counter()
        for _ in range(_HOST_CALLS):
            result = call()
        return (time.perf_counter() - start) / _HOST_CALLS, result

    return timer


def in_turns(timers: Mapping[str, Timer]) -> dict[str, tuple[float, Any]]:
    """Each one's median time and last output. They take turns, since a hot card slows its clock."""
    rounds = [[timer() for timer in timers.values()] for _ in range(_PASSES)]
    return {
        name: (median(seconds for seconds, _ in turns), turns[-1][1])
        for name, turns in zip(timers, zip(*rounds, strict=True), strict=True)
    }


def race(timers: Mapping[str, Timer], error: Error | Mapping[str, Error], bound: float) -> list[Result]:
    """Only ours, the first, must keep within `bound`."""
    results: list[Result] = []
    for name, (seconds, output) in in_turns(timers).items():
        found = (error[name] if isinstance(error, Mapping) else error)(output)
        fault = None if found <= bound * (_PEERS_SLACK if results else 1) else f"error {found:.1e}"
        results.append(Result(name, seconds, fault))
    return results


def distance(got: Any, want: Any) -> float:
    return float(cupy.linalg.norm((got - want).ravel()) / cupy.linalg.norm(want.ravel()))
