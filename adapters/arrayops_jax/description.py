"""Problems as text. Compiled XLA code holds no address of ours, so that another process can run it."""

import json
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NamedTuple, TypeVar

from arrayops.extend import (
    FORMULAS,
    Activation,
    Decode,
    Formula,
    Fused,
    Kernel,
    Layout,
    Matmul,
    Problem,
    Scheme,
    View,
    first_kernel,
    tiled,
)

ProgramT = TypeVar("ProgramT")

_BUILDERS: dict[str, Any] = {
    "Layout": lambda scheme: tiled(scheme),
    "Formula": lambda name: FORMULAS[name],
    **{kind.__name__: kind for kind in (Activation, Decode, Fused, Matmul, Scheme, View)},
}


class Request(NamedTuple):
    """What a custom call asks for.

    Attributes:
        offsets: The bytes from the start of each input's buffer to its view.
        scratch: The bytes of a last result that a GPU's program may use.
        kernel: The name of the only kernel that may solve it.
    """

    problem: Problem
    offsets: tuple[int, ...]
    scratch: int = 0
    kernel: str | None = None

    def solver(self, kernels: Sequence[Kernel[Any, ProgramT]]) -> Kernel[Any, ProgramT] | None:
        return first_kernel([k for k in kernels if self.kernel in (None, k.name)], self.problem)


def describe(request: Request) -> str:
    return json.dumps(_plain(request), separators=(",", ":"))


def understand(text: str) -> Request:
    return Request(*_rich(json.loads(text)))


def _plain(x: Any) -> Any:
    name = type(x).__name__
    if name not in _BUILDERS:
        return list(map(_plain, x)) if isinstance(x, tuple) else x
    if isinstance(x, Layout):
        parts: dict[str, Any] = {"scheme": x.scheme}
    elif isinstance(x, Formula):
        parts = {"name": repr(x)}
    else:
        parts = x._asdict() if hasattr(x, "_asdict") else {f.name: getattr(x, f.name) for f in fields(x)}
    return {name: {key: _plain(part) for key, part in parts.items()}}


def _rich(x: Any) -> Any:
    if not isinstance(x, dict):
        return tuple(map(_rich, x)) if isinstance(x, list) else x
    ((name, parts),) = x.items()
    return _BUILDERS[name](**{key: _rich(part) for key, part in parts.items()})
