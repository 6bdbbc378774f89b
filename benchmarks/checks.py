"""Whether an output is right, judged against float64."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Bound = Callable[[np.ndarray, np.ndarray], str | None]  # Says how `got` strays from `want`, if it does.

# Peers make their own promises. This admits activations rounded to int8, but not a wrong formula.
_SANITY = 3e-2


class Expected(NamedTuple):
    """The outputs in float64, the dtype of the first, and the bound that arrayops promises."""

    values: tuple[np.ndarray, ...]
    dtype: str
    bound: Bound

    def fault(self, output: Any, *, ours: bool) -> str | None:
        outputs = [np.asarray(part) for part in (output if isinstance(output, tuple | list) else [output])]
        if (shapes := [got.shape for got in outputs]) != [want.shape for want in self.values]:
            return f"shapes {shapes}"
        if outputs[0].dtype != self.dtype:
            return f"dtype {outputs[0].dtype}"
        bound = self.bound if ours else relative(_SANITY)
        return next(filter(None, map(bound, outputs, self.values)), None)


def relative(limit: float, scale: float = 0.0) -> Bound:
    """A bound on `‖got − want‖ / ‖want‖`. Where terms cancel, `scale` stands in for `‖want‖`."""

    def bound(got: np.ndarray, want: np.ndarray) -> str | None:
        slack = float(np.finfo(got.dtype).smallest_subnormal) / 2 if got.dtype.kind == "f" else 0.0
        distance = norm(np.maximum(np.abs(got - want) - slack, 0))
        error = distance / (max(norm(want), scale) or 1.0)
        return None if error <= limit else f"error {error:.1e} > {limit:g}"

    return bound


def ulps(limit: float) -> Bound:
    """A bound on each element, in units of the last place of `got`'s dtype."""

    def bound(got: np.ndarray, want: np.ndarray) -> str | None:
        error = np.max(np.abs(got - want) / np.spacing(np.abs(want).astype(got.dtype)))
        return None if error <= limit else f"{error:.2g} ulp > {limit:g}"

    return bound


def product(x1: np.ndarray, x2: np.ndarray, dtype: str, precision: str = "full") -> Expected:
    """What `x1 @ x2` should give in `dtype`."""
    x1, x2 = np.asarray(x1, np.float64), np.asarray(x2, np.float64)
    limit = 1e-2 if precision == "int8" else {"float32": 1e-5, "float16": 1e-3, "int32": 0}[dtype]
    batches = x2.size // (x2.shape[-2] * x2.shape[-1])
    scale = norm(x1) * norm(x2) / (x1.shape[-1] * batches) ** 0.5
    return Expected((x1 @ x2,), dtype, relative(limit, scale))


def norm(x: np.ndarray) -> float:
    return float(np.linalg.norm(np.ravel(x, "K")))
