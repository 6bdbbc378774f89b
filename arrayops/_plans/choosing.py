"""Why a kernel is chosen, and running the one that was asked for."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from arrayops import _dispatch
from arrayops._adapters import Array, Call, Kernel, is_empty
from arrayops._libraries import adapter_of
from arrayops._problems import Problem, best_kernel

PORTABLE = "portable"


def refusals(kernels: Sequence[Kernel[Any, Any]], problem: Problem | None) -> dict[str, str | None]:
    """For each kernel of the problem's kind in order of preference, why it refuses, or None."""
    found = {
        kernel.name: "no kernel takes an empty array" if is_empty(problem) else kernel.refusal(problem)
        for kernel in kernels
        if problem and isinstance(problem, kernel.solves)
    }
    return found | {PORTABLE: None}


def choose(reasons: dict[str, str | None], forced: str | None) -> str:
    if forced is None:
        return next(name for name, reason in reasons.items() if reason is None)
    if forced not in reasons:
        raise ValueError(f"no kernel named {forced!r} is for this call; the names are {', '.join(reasons)}")
    if reasons[forced]:
        raise ValueError(f"kernel {forced!r} refuses this call: {reasons[forced]}")
    return forced


@dataclass(unsafe_hash=True)
class _Forced:
    """A route on which one kernel solves each problem of its kind. Its calls have keys of their own."""

    name: str
    reached: bool = field(default=False, compare=False)

    def run(self, planner: Callable[..., Call], options: tuple[Hashable, ...], *operands: Any) -> Any:
        return _dispatch.direct(_plan, (self, planner, options), *operands)

    def find_kernel(self, problem: Problem, like: Array) -> Call | None:
        if self.name == PORTABLE or is_empty(problem):
            return None
        adapter = adapter_of(like)
        for kernel in adapter.choices(like):
            if kernel.name == self.name and isinstance(problem, kernel.solves):
                choose(refusals([kernel], problem), self.name)
                self.reached = True
                return adapter.bind(problem, kernel.build(problem), like)
        return best_kernel(problem, like)


def _plan(_: _Forced, planner: Callable[..., Call], options: tuple[Hashable, ...], *operands: Any) -> Call:
    return planner(*options, *operands)


def forced_call(name: str, planner: Callable[..., Call], *arguments: Any) -> Call:
    """`planner(*arguments)` with one kernel. Unless that is a launch, it may dispatch again as it runs."""
    route = _Forced(name)
    with _dispatch.following(route):
        call = planner(*arguments)

    def on_route(*operands: Any) -> Any:
        with _dispatch.following(route):
            return call(*operands)

    return call if route.reached else on_route
