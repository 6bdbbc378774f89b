"""The dense ops under `jax.jit` on the CPU, on operands that JAX already holds."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.operations import Case
from benchmarks.peers.jax_formulas import formulas
from benchmarks.timing import Contestant

_config: Any = jax.config
_config.update("jax_platforms", "cpu")
# Every call is waited for, so handing it to another thread would only add to its time.
_config.update("jax_cpu_enable_async_dispatch", False)


def contestant(case: Case) -> Contestant:
    return Contestant("JAX", timed(jax.jit(formulas(case.axis)[case.op]), case), case.expected)


def timed(compiled: Callable[..., Any], case: Case) -> Callable[[], Any]:
    operands = tuple(jnp.array(operand) for operand in case.operands)

    def pair() -> Any:
        weights, total = compiled(*operands)
        return weights.block_until_ready(), total.block_until_ready()

    return pair if case.op == "exp_sum" else lambda: compiled(*operands).block_until_ready()
