"""Which problems go to the CUDA kernels, and their programs."""

from dataclasses import replace
from math import prod
from typing import Any

import jax

from arrayops.extend import Fused, Problem, first_kernel
from arrayops_jax.description import Request
from arrayops_kernels.cuda import Card, Program, kernels_for
from arrayops_kernels.cuda.driver import card_of, context_of, driver, setting_up

# XLA runs other formulas and shorter rows as fast as memory allows, and can fuse them with their neighbours.
_FASTER = ("softmax", "log_softmax", "logsumexp")
_LEAST_ROW = 1 << 15


def _program(problem: Problem, card: Card) -> Program | None:
    kernel = first_kernel(kernels_for(card), problem)
    return kernel.build(problem)(card) if kernel else None


def request_for(problem: Problem, offsets: tuple[int, ...]) -> tuple[Request, int] | None:
    """With the context of the first GPU, or None if XLA's own code should run."""
    if isinstance(problem, Fused):
        row = prod(problem.results[0].shape[axis] for axis in problem.axes)
        if repr(problem.formula) not in _FASTER or row < _LEAST_ROW:
            return None
        problem = replace(
            problem, inputs=tuple(view and view._replace(number=False) for view in problem.inputs)
        )
    try:
        ordinal = jax.local_devices(backend="cuda")[0].local_hardware_id
    except RuntimeError:  # A function may be exported for a GPU that is elsewhere.
        return None
    program = _program(problem, card_of(ordinal))
    return (Request(problem, offsets, program.scratch), context_of(ordinal)) if program else None


def link(request: Request, context: int) -> tuple[Any, int]:
    """The program for the GPU of `context`, and its address."""
    from arrayops_kernels.cuda.linking import Linked  # It brings in Triton.

    with setting_up(context):
        card = card_of(driver().get("cuCtxGetDevice"))
    program = _program(request.problem, card)
    if program is None or program.scratch > request.scratch:
        raise ValueError(
            "this function was compiled for another kind of GPU, or by another version of arrayops"
        )
    linked = Linked(program, context)
    return linked, linked.address
