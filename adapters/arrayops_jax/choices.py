"""The choice of kernel that a lowering would make, told beforehand so that a plan can show it or force it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax

from arrayops.extend import Array, Call, Fused, Kernel, Lookup, Matmul, Problem
from arrayops_jax import gpu, sharding
from arrayops_jax.formulas import LEFT_TO_XLA
from arrayops_jax.kernels import KERNELS
from arrayops_jax.op import XLA
from arrayops_jax.product import is_outer

_XLA_ERROR = 6 * 2.0**-23  # Of its own tanh and erf in float32.


def choices(like: Array) -> Sequence[Kernel[Any, Call]]:
    """The platform's kernels, and then XLA's own code. A tracer is taken to be on the default device."""
    concrete = like is not None and not isinstance(like, jax.core.Tracer)
    devices = like.sharding.device_set if concrete else ()
    platform = _platform(devices)
    spread = len(devices) > 1 and not sharding.explicit_mesh([jax.typeof(like)])
    found: list[Kernel[Any, Call]] = []
    for own in KERNELS:
        build: Callable[..., Call] = own.build
        for kernel in _kernels_on(platform):
            if kernel.solves is own.solves:
                refusal = partial(_refusal, own, kernel, platform, spread)
                found.append(Kernel(kernel.name, own.solves, refusal, partial(build, kernel=kernel.name)))
        found.append(replace(own, build=partial(build, kernel=XLA), error=_xla_error))
    return found


def _platform(devices: Any) -> str:
    return str(next(iter(devices)).platform if devices else jax.default_backend())


def _kernels_on(platform: str) -> Sequence[Kernel[Any, Any]]:
    if platform != "cpu":
        return gpu.kernels()
    from arrayops_kernels import cpu  # It brings in the compiler.

    return cpu.KERNELS


def _refusal(
    own: Kernel[Any, Call], kernel: Kernel[Any, Any], platform: str, spread: bool, problem: Problem
) -> str | None:
    if _fusible(problem):
        return "XLA can fuse this op with its neighbours"
    if spread and not (isinstance(problem, Matmul) and problem.layout):
        return "XLA spreads this op over the devices"
    return own.refusal(problem) or (platform != "cpu" and gpu.refusal(problem)) or kernel.refusal(problem)


def _fusible(problem: Problem) -> bool:
    if isinstance(problem, Matmul):
        return is_outer(problem.layout, problem.x)
    return isinstance(problem, Lookup) or (
        isinstance(problem, Fused) and repr(problem.formula) in LEFT_TO_XLA
    )


def _xla_error(problem: Problem) -> float:
    loose = isinstance(problem, Fused) and repr(problem.formula) in ("tanh", "erf")
    return _XLA_ERROR if loose and problem.outputs[0].dtype == "float32" else 0.0
