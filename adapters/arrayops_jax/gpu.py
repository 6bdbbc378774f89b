"""Which problems go to the CUDA kernels, and their programs."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

import jax

from arrayops.extend import Fused, Kernel, Problem
from arrayops_jax.description import Request
from arrayops_kernels.cuda import Card, Program, kernels_for
from arrayops_kernels.cuda.driver import card_of, context_of, driver, setting_up

# XLA runs other formulas and shorter rows as fast as memory allows, and can fuse them with their neighbours.
_FASTER = ("softmax", "log_softmax", "logsumexp")
_LEAST_ROW = 1 << 15


def refusal(problem: Problem) -> str | None:
    """Why XLA's own code should run, whatever the kernels accept."""
    if not isinstance(problem, Fused):
        return None
    row = prod(problem.results[0].shape[axis] for axis in problem.axes)
    if repr(problem.formula) in _FASTER and row >= _LEAST_ROW:
        return None
    return f"XLA is as fast, but for {', '.join(_FASTER)} over {_LEAST_ROW} elements or more"


def _first_gpu() -> int | None:
    try:
        return int(jax.local_devices(backend="cuda")[0].local_hardware_id)
    except RuntimeError:  # A function may be exported for a GPU that is elsewhere.
        return None


def kernels() -> Sequence[Kernel[Any, Any]]:
    ordinal = _first_gpu()
    return () if ordinal is None else kernels_for(card_of(ordinal))


def _program(request: Request, card: Card) -> Program | None:
    kernel = request.solver(kernels_for(card))
    return kernel.build(request.problem)(card) if kernel else None


def request_for(request: Request) -> tuple[Request, int] | None:
    """With its scratch and the context of the first GPU, or None if XLA's own code should run."""
    problem = request.problem
    if refusal(problem) or (ordinal := _first_gpu()) is None:
        return None
    if isinstance(problem, Fused):
        inputs = tuple(view and view._replace(number=False) for view in problem.inputs)
        request = request._replace(problem=replace(problem, inputs=inputs))
    program = _program(request, card_of(ordinal))
    return (request._replace(scratch=program.scratch), context_of(ordinal)) if program else None


def link(request: Request, context: int) -> tuple[Any, int]:
    """The program for the GPU of `context`, and its address."""
    from arrayops_kernels.cuda.linking import Linked  # It brings in Triton.

    with setting_up(context):
        card = card_of(driver().get("cuCtxGetDevice"))
    program = _program(request, card)
    if program is None or program.scratch > request.scratch:
        raise ValueError(
            "this function was compiled for another kind of GPU, or by another version of arrayops"
        )
    linked = Linked(program, context)
    return linked, linked.address
