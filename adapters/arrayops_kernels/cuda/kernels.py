"""The list of kernels. A kernel's program is made for one card."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from arrayops.extend import Decode, Fused, Kernel, Lookup, Matmul, Problem
from arrayops_kernels.cuda import decode, fused, matmul
from arrayops_kernels.cuda.program import Card, Program

Recipe: TypeAlias = Callable[[Card], Program]


def _kernel(
    name: str, solves: Any, refusal: Callable[[Any], str | None], add: Callable[[Any, Program], None]
) -> Kernel[Any, Recipe]:
    def program_for(problem: Problem, card: Card) -> Program:
        program = Program(problem, card)
        add(problem, program)
        return program

    return Kernel(name, solves, refusal, lambda problem: partial(program_for, problem))


KERNELS = [
    _kernel("cuda-matmul", Matmul, matmul.refusal, matmul.build),
    _kernel("cuda-fused", Fused, lambda _: None, fused.build_fused),
    _kernel("cuda-lookup", Lookup, fused.refuse_lookup, fused.build_lookup),
    _kernel("cuda-decode", Decode, lambda problem: decode.refuse_layout(problem.layout), decode.build),
]
