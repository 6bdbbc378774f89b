"""All that differs between array libraries: their names, and whether a step is compiled."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

MODULES = {"numpy": "numpy", "jax": "jax.numpy", "array_api_strict": "array_api_strict"}

STRIDE = 32  # Places of the cache by which attention's reach grows. Each new reach costs a few new plans,
_COMPILED_STRIDE = 512  # or a compilation.


def prepare(xp: Any, forward: Callable[..., Any], weights: Any) -> tuple[Callable[..., Any], int]:
    """`forward` as a function of `(pasts, tokens, start, span)`, and the stride that suits it."""
    if xp.__name__ != MODULES["jax"]:
        return lambda pasts, tokens, *where: forward(weights, pasts, xp.asarray(tokens), *where), STRIDE

    import jax

    leaves, structure = jax.tree.flatten(weights)  # Once, rather than on each call.
    jitted = jax.jit(
        lambda leaves, *rest: forward(structure.unflatten(leaves), *rest),
        donate_argnums=1,  # The cache is then updated in place.
        static_argnums=4,
    )

    def step(pasts: Any, tokens: Sequence[int], start: int, span: int) -> Any:
        return jitted(leaves, pasts, np.asarray(tokens, np.int32), start, span)

    return step, _COMPILED_STRIDE
