"""The list of kernels. A kernel's program is made for one card."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from arrayops.extend import Decode, Fused, Kernel, Lookup, Matmul, Problem
from arrayops_kernels.cuda import decode, fused, matmul
from arrayops_kernels.cuda.compiler import compiled
from arrayops_kernels.cuda.program import Card, Launch, Program

Recipe: TypeAlias = Callable[[Card], Program]


def _fitted(add: Callable[[Any, Program], None], problem: Problem, card: Card) -> Program:
    """Only the compiler knows the shared memory that a tile takes, so a plan may have to aim lower."""
    for quarters in (4, 3, 2, 1):
        program = Program(problem, card._replace(shared=card.shared * quarters // 4))
        add(problem, program)
        launches = (step for step in program.steps if isinstance(step, Launch))
        if all(compiled(launch, card.architecture).shared <= card.shared for launch in launches):
            return program
    raise RuntimeError(f"no tile for {problem} fits {card.shared} bytes of shared memory")


def _kernel(
    name: str, solves: Any, refusal: Callable[[Any], str | None], add: Callable[[Any, Program], None]
) -> Kernel[Any, Recipe]:
    return Kernel(name, solves, refusal, lambda problem: partial(_fitted, add, problem))


KERNELS = [
    _kernel("cuda-matmul", Matmul, matmul.refusal, matmul.build),
    _kernel("cuda-fused", Fused, lambda _: None, fused.build_fused),
    _kernel("cuda-lookup", Lookup, fused.refuse_lookup, fused.build_lookup),
    _kernel("cuda-decode", Decode, lambda problem: decode.refuse_layout(problem.layout), decode.build),
]
