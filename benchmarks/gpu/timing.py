"""Device time, from replays of a CUDA graph, so that no launch waits for Python."""

import math
import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any

import cupy

ROTATED_BYTES = 200 << 20  # Four times the H100's L2.
_MOST_COPIES = 64
_LEAST_CALLS = 8  # In a graph, which then hides the cost of starting one.
_REPLAYS = 7
_HOST_CALLS = 200  # Too few to fill the queue of launches.

Calls = Sequence[Callable[[], Any]]


def copies_of(nbytes: int) -> int:
    """How many inputs of this size to take in turn. Tiny ones stay in L2, for every contestant."""
    return min(_MOST_COPIES, math.ceil(ROTATED_BYTES / nbytes) + (nbytes > ROTATED_BYTES // 4))


def _repeated(calls: Calls) -> Calls:
    return [*calls] * math.ceil(_LEAST_CALLS / len(calls))


def _replayed(replay: Callable[[], Any], stream: Any) -> float:
    replay()
    events = [cupy.cuda.Event() for _ in range(_REPLAYS + 1)]
    for event in events:
        replay()
        event.record(stream)
    stream.synchronize()
    return float(median(map(cupy.cuda.get_elapsed_time, events, events[1:]))) / 1e3


def on_cupy(calls: Calls) -> tuple[float, Any]:
    """Seconds for one call, and what a replay left as the last one's result."""
    calls, pool = _repeated(calls), _pool
    cupy.cuda.Device().synchronize()
    with _stream, cupy.cuda.using_allocator(pool.malloc):
        calls[0]()
        _stream.begin_capture()
        try:
            results = [call() for call in calls]
        finally:
            graph = _stream.end_capture()
        return _replayed(graph.launch, _stream) / len(calls), results[-1]


def on_torch(calls: Calls) -> tuple[float, Any]:
    import torch

    calls, graph = _repeated(calls), torch.cuda.CUDAGraph()
    cupy.cuda.Device().synchronize()
    calls[0]()
    with torch.cuda.graph(graph):
        results = [call() for call in calls]
    return _replayed(graph.replay, cupy.cuda.Stream.null) / len(calls), results[-1]


def on_host(call: Callable[[], Any]) -> float:
    """Seconds until an eager call returns."""
    times = []
    for _ in range(_REPLAYS):
        cupy.cuda.Device().synchronize()
        start = time.perf_counter()
        for _ in range(_HOST_CALLS):
            call()
        times.append((time.perf_counter() - start) / _HOST_CALLS)
    return median(times)


_stream, _pool = cupy.cuda.Stream(non_blocking=True), cupy.cuda.MemoryPool()
