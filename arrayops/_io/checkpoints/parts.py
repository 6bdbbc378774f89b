"""Finding the tensors that make up each quantized module, and checking them against one another."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from arrayops._arrays import Shape
from arrayops._io.arrays import dense_view
from arrayops._io.errors import FormatError, refusal
from arrayops._io.tensors import Form, Module, Tensor, check_shape
from arrayops._quantized import QuantizedArray

SCALES = ("float16", "bfloat16", "float32")
WORDS = ("int32", "uint32")
SCALARS = ((), (1,), (1, 1))


class Checkpoint(NamedTuple):
    """`dtype` is the model's, if its config has one."""

    path: Path
    tensors: Mapping[str, Tensor]
    dtype: str | None

    def having(self, *markers: str) -> Iterator["Parts"]:
        """The modules that have one of these parts. A marker that begins with "." or "_" extends any name."""
        stems = {
            name.removesuffix(marker): None
            for name in self.tensors
            for marker in markers
            if f".{name}".endswith(marker if marker[0] in "._" else f".{marker}")
        }
        return (Parts(self, stem) for stem in stems)


@dataclass
class Parts:
    """The tensors whose names begin with `stem`. Those that are taken belong to the module."""

    checkpoint: Checkpoint
    stem: str
    _taken: dict[str, Tensor] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.stem.removesuffix(".")

    def type_of(self, part: str) -> str | None:
        tensor = self.checkpoint.tensors.get(self.stem + part)
        return tensor.form.type if tensor else None

    def take(self, part: str, types: Sequence[str] | None, *shapes: Shape) -> Tensor:
        """A part that has one of `types` and one of `shapes`, where any are given."""
        name = self.stem + part
        if (tensor := self.checkpoint.tensors.get(name)) is None:
            raise self.refusal(f"lacks the tensor {name!r}; if this is one shard, load the folder")
        form = tensor.form
        if form.kind != "dense" or (types and form.type not in types):
            wanted = " or ".join(types or ["of a known type"])
            raise self.refusal(f"has {name!r} of type {form.type}, which must be {wanted}")
        if shapes and form.shape not in shapes:
            raise self.refusal(f"has {name!r} of shape {form.shape}, and its settings need {shapes[0]}")
        self._taken[name] = tensor
        return tensor

    def optional(self, part: str, types: Sequence[str] | None, *shapes: Shape) -> Tensor | None:
        return self.take(part, types, *shapes) if self.type_of(part) else None

    def matrix(self, part: str, types: Sequence[str], *, stacked: bool = False) -> Tensor:
        """A part whose shape tells those of the others."""
        tensor = self.take(part, types)
        shape = tensor.form.shape
        if len(shape) < 2 or (len(shape) > 2 and not stacked) or 0 in shape:
            raise self.refusal(f"has {tensor.name!r} of shape {shape}, which must be a matrix, and not empty")
        return tensor

    def stated_shape(self, part: str) -> tuple[int, int]:
        rows, columns = dense_view(self.take(part, ("int32", "int64"), (2,))).tolist()
        if min(rows, columns) < 1:
            raise self.refusal(f"states the shape {(rows, columns)}, which must be positive")
        return rows, columns

    def refusal(self, cause: str) -> FormatError:
        return refusal(self.checkpoint.path, f"module {self.name!r} {cause}")

    def module(
        self,
        format: str,
        shape: Shape,
        fallback: str | None,
        build: Callable[..., QuantizedArray],
        part: str = "weight",
    ) -> Module:
        """The array that stands for the parts taken. `build` is given its `name` and `dtype` by keyword.

        The dtype is the model's, or else `fallback` if that is a float.
        """
        name = self.stem + part
        if name in self.checkpoint.tensors and name not in self._taken:
            raise self.refusal(f"has both codes and a tensor {name!r}")
        check_shape(self.checkpoint.path, name, shape)
        dtype = self.checkpoint.dtype or (fallback if fallback in SCALES else "float32")
        form = Form("module", format, shape, dtype)
        return Module(name, form, tuple(self._taken.values()), partial(build, name=format, dtype=dtype))


def raw(tensor: Tensor, dtype: str = "uint8") -> NDArray[Any]:
    """A matrix's bytes as another dtype, which changes the length of its rows."""
    return dense_view(tensor).view(dtype)
