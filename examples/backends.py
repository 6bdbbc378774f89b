"""All that differs between array libraries: their names, and whether a step is compiled or replayed."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

MODULES = {
    "numpy": "numpy",
    "jax": "jax.numpy",
    "cupy": "array_api_compat.cupy",
    "array_api_strict": "array_api_strict",
}

STRIDE = 32  # Places of the cache by which attention's reach grows. Each new reach costs a few new plans,
_COMPILED_STRIDE = 512  # or a compilation, or a graph.
_CONSTANT = 1 << 19  # Bytes up to which an array is compiled in, since each argument costs time on each call.

Step = Callable[..., Any]


def prepare(xp: Any, forward: Callable[..., Any], weights: Any) -> tuple[Step, int]:
    """`forward` as a function of `(pasts, tokens, start, span)`, and the stride that suits it."""
    if xp.__name__ == MODULES["jax"]:
        return _jitted(forward, weights), _COMPILED_STRIDE

    def step(pasts: Any, tokens: Sequence[int], start: Any, span: int) -> Any:
        return forward(weights, pasts, xp.asarray(tokens), start, span)

    return (_Replayed(step), _COMPILED_STRIDE) if xp.__name__ == MODULES["cupy"] else (step, STRIDE)


def _jitted(forward: Callable[..., Any], weights: Any) -> Step:
    import jax

    leaves, structure = jax.tree.flatten(weights)
    large = {i: leaf for i, leaf in enumerate(leaves) if leaf.nbytes > _CONSTANT}

    @partial(jax.jit, donate_argnames="pasts", static_argnames="span")  # The cache is updated in place.
    def jitted(large: dict[int, Any], pasts: Any, tokens: Any, start: int, span: int) -> Any:
        weights = structure.unflatten([large.get(i, leaf) for i, leaf in enumerate(leaves)])
        return forward(weights, pasts, tokens, start, span)

    def step(pasts: Any, tokens: Sequence[int], start: int, span: int) -> Any:
        return jitted(large, pasts, np.asarray(tokens, np.int32), start, span)

    return step


class _Replayed:
    """Runs single tokens from a CUDA graph, since their kernels are shorter than Python's calls.

    A graph holds addresses, so each cache and reach has its own, and a pool that nothing else takes from.
    """

    def __init__(self, step: Step) -> None:
        import cupy

        self._cuda, self._step, self._inputs = cupy.cuda, step, cupy.zeros(2, np.int64)
        self._captured: tuple[Any, int] = None, 0

    def __call__(self, pasts: Any, tokens: Sequence[int], start: int, span: int) -> Any:
        if len(tokens) > 1:
            return self._step(pasts, tokens, start, span)
        if self._captured[0] is not pasts[0].keys or self._captured[1] != span:
            self._capture(pasts, span)
        self._inputs.set(np.array([*tokens, start], np.int64))
        self._graph.launch()
        return self._logits.copy(), pasts

    def _capture(self, pasts: Any, span: int) -> None:
        self._captured, self._pool = (pasts[0].keys, span), self._cuda.MemoryPool()
        with self._cuda.Stream(non_blocking=True) as stream, self._cuda.using_allocator(self._pool.malloc):
            stream.begin_capture()
            try:
                self._logits, _ = self._step(pasts, self._inputs[:1], self._inputs[1], span)
            finally:
                self._graph = stream.end_capture()
