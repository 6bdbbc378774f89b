"""All that can be said of a call before it runs."""

from typing import Any, NamedTuple

import numpy as np

from arrayops._adapters import Array, Call, Namespace
from arrayops._arrays import namespace_of
from arrayops._libraries import adapter_for
from arrayops._plans import costs
from arrayops._plans.choosing import PORTABLE, choose, refusals
from arrayops._plans.sketching import Sketch, outline, sketch
from arrayops._plans.specs import Form, Spec, form_of, library_of, name_of
from arrayops._quantized import QuantizedArray


class Forecast(NamedTuple):
    """For one number of rows.

    Attributes:
        reasons: Each kernel's name, and why it refuses or None.
    """

    results: tuple[Form, ...]
    kernel: str
    reasons: tuple[tuple[str, str | None], ...]
    flops: int
    nbytes: int
    error_bound: float

    def lines(self, forced: bool) -> list[str]:
        chosen = "forced" if forced else "chosen, as the first that accepts"
        chosen = "chosen, as no kernel accepts" if self.kernel == PORTABLE and not forced else chosen
        width = max(len(name) for name, _ in self.reasons)
        return [f"{self.flops:,} flops, {self.nbytes:,} bytes, error at most {self.error_bound:.2g}"] + [
            f"{name:{width}}  " + (chosen if name == self.kernel else f"refused: {why}" if why else "accepts")
            for name, why in self.reasons
        ]


def home(*arguments: Any) -> tuple[Namespace, Array | None]:
    """The call's library and an array on its device. A `Spec`'s dtype says more than a host weight."""
    dense = [x for x in arguments if form_of(x).library]
    weights = [x.buffers[0] for x in arguments if isinstance(x, QuantizedArray)]
    placed = dense + [buffer for buffer in weights if not isinstance(buffer, np.ndarray)]
    if placed:
        return namespace_of(placed[0]), placed[0]
    return library_of(next((x.dtype for x in arguments if isinstance(x, Spec)), np.float32)), None


def sketch_with(rows: int, op: Call, xp: Namespace, args: tuple[Any, ...], options: dict[str, Any]) -> Sketch:
    """With `rows` for each size that is open."""

    def stand_in(x: Any) -> Any:
        if not isinstance(x, Spec):
            return x
        return outline(xp, tuple(rows if n is None else n for n in x.shape), name_of(x.dtype))

    try:
        return sketch(op, xp, *map(stand_in, args), **{name: stand_in(x) for name, x in options.items()})
    except ValueError as error:
        if any(isinstance(x, Spec) and None in x.shape for x in (*args, *options.values())):
            error.add_note(f"Each size that is None was tried as {rows}.")
        raise


def forecast(call: Sketch, like: Array | None, forced: str | None, *, may_refuse: bool = False) -> Forecast:
    """A `forced` kernel that takes few rows `may_refuse` many, which is an error only once they come."""
    kernels = adapter_for(call.xp).choices(like) if call.problem else ()
    reasons = refusals(kernels, call.problem)
    name = "" if may_refuse and forced and reasons[forced] else choose(reasons, forced)
    errors = [kernel.error(call.problem) for kernel in kernels if kernel.name == name and kernel.error]
    results = tuple(Form(*form_of(x)[:2]) for x in call.results)
    bound = max([costs.error_bound(call), *errors])
    return Forecast(results, name, tuple(reasons.items()), costs.flops(call), costs.nbytes(call), bound)
