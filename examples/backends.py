"""All that differs between array libraries: their names, and whether a step is compiled."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

MODULES = {"numpy": "numpy", "jax": "jax.numpy", "array_api_strict": "array_api_strict"}

STRIDE = 32  # Places of the cache by which attention's reach grows. Each new reach costs a few new plans,
_COMPILED_STRIDE = 512  # or a compilation.
_CONSTANT = 1 << 19  # Bytes up to which an array is compiled in, since each argument costs time on each call.


def prepare(xp: Any, forward: Callable[..., Any], weights: Any) -> tuple[Callable[..., Any], int]:
    """`forward` as a function of `(pasts, tokens, start, span)`, and the stride that suits it."""
    if xp.__name__ != MODULES["jax"]:
        return lambda pasts, tokens, *where: forward(weights, pasts, xp.asarray(tokens), *where), STRIDE

    import jax

    leaves, structure = jax.tree.flatten(weights)
    large = {i: leaf for i, leaf in enumerate(leaves) if leaf.nbytes > _CONSTANT}

    @partial(jax.jit, donate_argnames="pasts", static_argnames="span")  # The cache is updated in place.
    def jitted(large: dict[int, Any], pasts: Any, tokens: Any, start: int, span: int) -> Any:
        weights = structure.unflatten([large.get(i, leaf) for i, leaf in enumerate(leaves)])
        return forward(weights, pasts, tokens, start, span)

    def step(pasts: Any, tokens: Sequence[int], start: int, span: int) -> Any:
        return jitted(large, pasts, np.asarray(tokens, np.int32), start, span)

    return step, _COMPILED_STRIDE
