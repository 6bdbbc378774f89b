"""Arguments as a plan remembers them: with no values."""

import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple, TypeAlias

import array_api_compat
import numpy as np

from arrayops._arrays import DTYPES, DType, Namespace, dtype_name, is_scalar, namespace_of
from arrayops._libraries import library_name
from arrayops._quantized import QuantizedArray

OpenShape: TypeAlias = tuple[int | None, ...]


@dataclass(frozen=True, init=False)
class Spec:
    """Stands for a dense array in `plan`. A size of None is any number of rows.

    `dtype` is a library's dtype, or a name such as "float16".
    """

    shape: OpenShape
    dtype: DType

    def __init__(self, shape: Sequence[int | None], dtype: DType) -> None:
        try:
            sizes = tuple(None if n is None else operator.index(n) for n in shape)
        except TypeError:
            raise TypeError(f"shape must be a sequence of integers and Nones, not {shape!r}") from None
        if any(n is not None and n < 0 for n in sizes):
            raise ValueError(f"shape must have no negative size, not {sizes}: None stands for any")
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "dtype", dtype)
        name_of(dtype)


def library_of(dtype: DType) -> Namespace:
    """The library that a dtype comes from, or else NumPy."""
    module = import_module(type(dtype).__module__.partition(".")[0])
    if array_api_compat.is_torch_namespace(module):
        return import_module("array_api_compat.torch")
    module = getattr(module, "numpy", module)  # As JAX has it.
    standard = module is not np and hasattr(module, "__array_api_version__")
    return module if standard else namespace_of(np.empty(0))


def name_of(dtype: DType) -> str:
    name = dtype_name(dtype, library_of(dtype))
    if name not in DTYPES:
        raise TypeError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    return name


class Form(NamedTuple):
    """What an argument must be. A number has no dtype, and None has no shape either.

    Attributes:
        library: None where any will do.
        packing: All else that kernels know of a quantized array.
    """

    shape: OpenShape | None = None
    dtype: str | None = None
    library: str | None = None
    format: str | None = None
    packing: Hashable = None

    def admits(self, x: Any) -> bool:
        if self.shape == () and self.dtype is None:
            return isinstance(x, complex | np.generic) or is_scalar(x)
        given = form_of(x)
        wanted, shape = self.shape or (), given.shape or ()
        fits = len(wanted) == len(shape) and all(n in (None, m) for n, m in zip(wanted, shape, strict=True))
        same = (given.dtype, given.format, given.packing) == (self.dtype, self.format, self.packing)
        return fits and same and self.library in (None, given.library) and (x is None) == (self.shape is None)

    def __str__(self) -> str:
        if self.dtype is None:
            return "None" if self.shape is None else "a number"
        kind = f"{self.format} of {self.dtype}" if self.format else self.dtype
        return f"{kind} {self.shape}" + (f" in {self.library}" if self.library else "")


def form_of(x: Any) -> Form:
    if x is None:
        return Form()
    if isinstance(x, Spec):
        return Form(x.shape, name_of(x.dtype))
    if isinstance(x, QuantizedArray):
        format = (
            x.format + ".mT" * x._transposed + " with permuted columns" * (len(x.buffers) > len(x._tiles))
        )
        return Form(x.shape, x._dtype, None, format, x._layout)
    if isinstance(x, int | float | complex | np.generic):
        return Form(())
    xp = namespace_of(x)
    return Form(tuple(x.shape), dtype_name(x.dtype, xp), library_name(xp))
