"""The quantized array type."""

from collections.abc import Hashable, Sequence
from copy import deepcopy
from functools import lru_cache
from itertools import count
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

import arrayops as ao  # Ops are defined on this type, so its methods reach them only when called.
from arrayops._arrays import (
    Array,
    DType,
    Namespace,
    Shape,
    dtype_named,
    namespace_of,
)
from arrayops._formats.format import Label
from arrayops._formats.layout import Layout
from arrayops._formats.scheme import Scheme
from arrayops._libraries import adapter_of
from arrayops._operators import Operators

if TYPE_CHECKING:
    from arrayops._ops.parts import Parts

_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")


class QuantizedArray(Operators):
    """A matrix, or a batch of them, held as codes and scales in another library's arrays.

    Make one with `quantize`, `from_bytes`, `from_parts` or `load`, and multiply by it with `x @ q.mT`.
    Other operators decode it. NumPy and CuPy refuse it on the right of an in-place one, so write
    `x = x + q` or `x += dequantize(q)`.

    Invariants:
        The stored matrix is `(N, K)` with its groups along K. A transposed array shows it as `(K, N)`.
        The buffers are `[*batch, n_tiles, k_tiles, bytes]`, and they give the shape: only the number of
        rows and columns of padding is recorded beside them.
        If the columns are permuted, a last buffer says how: int32 `[*batch, 1, 1, K]`.
    """

    __slots__ = (
        "__weakref__",
        "_buffers",
        "_dtype",
        "_label",
        "_layout",
        "_mT",
        "_padding",
        "_signature",
        "_static",
        "_transposed",
    )
    _static: Any  # Kept by `flatten`.
    __array_ufunc__ = None  # NumPy's and CuPy's operators then defer to ours.

    def __init__(
        self,
        buffers: Sequence[Array],
        layout: Layout,
        matrix: Shape,
        *,
        label: Label,
        dtype: str,
        transposed: bool = False,
    ) -> None:
        adapter, (n, k) = adapter_of(buffers[0]), matrix
        count = len(layout.leaves)
        self._buffers = (*map(adapter.adopt, buffers[:count]), *buffers[count:])
        self._layout, self._label, self._dtype, self._transposed = layout, label, dtype, transposed
        self._padding = (-n % layout.rows, -k % layout.scheme.span)
        self._static = None
        self._mT: QuantizedArray | None = None
        self._signature = _token(
            layout, label, self._padding, dtype, transposed, *map(adapter.signature, self._buffers)
        )

    def _with(
        self,
        buffers: Sequence[Array] | None = None,
        matrix: Shape | None = None,
        *,
        dtype: str | None = None,
        transposed: bool | None = None,
    ) -> "QuantizedArray":
        return QuantizedArray(
            buffers or self._buffers,
            self._layout,
            matrix or self._matrix,
            label=self._label,
            dtype=dtype or self._dtype,
            transposed=self._transposed if transposed is None else transposed,
        )

    def _retiled(
        self, tiles: Sequence[Array], matrix: Shape | None = None, **changes: Any
    ) -> "QuantizedArray":
        """`_with` other rows, in the same order of columns."""
        return self._with([*tiles, *self._buffers[len(tiles) :]], matrix, **changes)

    def _ordered(self, order: Array | None) -> "QuantizedArray":
        """With `order` in place of its own."""
        return self._with([*self._tiles, *([] if order is None else [order[..., None, None, :]])])

    @property
    def _tiles(self) -> tuple[Array, ...]:
        """The layout's buffers."""
        return self._buffers[: len(self._layout.leaves)]

    @property
    def _order(self) -> Array | None:
        """`(*batch, K)`: the column that each stored one shows as."""
        return self._buffers[-1][..., 0, 0, :] if len(self._buffers) > len(self._layout.leaves) else None

    @property
    def _batch(self) -> Shape:
        return tuple(self._buffers[0].shape[:-3])

    @property
    def _matrix(self) -> tuple[int, int]:
        """The stored `(N, K)`."""
        (n_tiles, k_tiles), (rows, columns) = self._buffers[0].shape[-3:-1], self._padding
        return n_tiles * self._layout.rows - rows, k_tiles * self._layout.scheme.span - columns

    @property
    def _row_axis(self) -> int:
        """The axis that shows the stored N."""
        return self.ndim - 2 + self._transposed

    @property
    def _stored(self) -> "QuantizedArray":
        return self.mT if self._transposed else self

    @property
    def buffers(self) -> tuple[Array, ...]:
        """The underlying arrays. Their order in memory belongs to the device and may change."""
        return self._buffers

    @property
    def format(self) -> str:
        return self._label.name

    @property
    def scheme(self) -> Scheme:
        return self._label.scheme

    @property
    def shape(self) -> Shape:
        n, k = self._matrix
        return (*self._batch, k, n) if self._transposed else (*self._batch, n, k)

    @property
    def dtype(self) -> DType:
        """The dtype that it decodes to."""
        return dtype_named(self._dtype, namespace_of(*self._buffers))

    @property
    def ndim(self) -> int:
        return int(self._buffers[0].ndim) - 1

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of the buffers."""
        order = 0 if self._order is None else 4 * prod(self._buffers[-1].shape)
        return sum(prod(buffer.shape) for buffer in self._tiles) + order

    @property
    def device(self) -> Any:
        return adapter_of(self._buffers[0]).logical_device(self)

    @property
    def mT(self) -> "QuantizedArray":
        """The last two axes swapped, on the same buffers."""
        if self._mT is None:
            self._mT = self._with(transposed=not self._transposed)
        return self._mT

    @property
    def T(self) -> "QuantizedArray":
        if self.ndim != 2:
            raise ValueError(f"`T` needs 2 dimensions, not shape {self.shape}: `mT` swaps the last two")
        return self.mT

    def to_device(self, device: Any, /, *, stream: None = None) -> "QuantizedArray":
        """The same as the function `to_device`."""
        if stream is not None:
            raise ValueError(f"stream must be None, not {stream!r}: a move uses the stream that is current")
        moved: QuantizedArray = ao.to_device(self, device)
        return moved

    def to_bytes(self) -> bytes:
        """The format's blocks, row after row: the inverse of `from_bytes`."""
        from arrayops._ops.packing import to_bytes

        return to_bytes(self)

    def to_parts(self) -> "Parts":
        """A named tuple of the arguments that `from_parts` makes the same values from."""
        from arrayops._ops.parts import to_parts

        return to_parts(self)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Any:
        """Batch indices and slices of stored rows stay quantized. Anything else comes out dense."""
        from arrayops._ops.indexing import getitem

        return getitem(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TypeError(
            "a quantized array has no item assignment: `assign` whole rows, or `dequantize` first"
        )

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Namespace:
        """The same as `array_namespace(self)`."""
        xp = ao.array_namespace(self)
        latest = getattr(xp, "__array_api_version__", _VERSIONS[-1])
        if api_version not in (None, *_VERSIONS, latest):
            raise ValueError(f"api_version must be from {_VERSIONS[0]} to {latest}, not {api_version!r}")
        return xp

    def __array__(self, dtype: DType = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a quantized array cannot be viewed as a dense one: decoding copies")
        return np.asarray(ao.dequantize(self), dtype)

    def __copy__(self) -> "QuantizedArray":
        from arrayops._ops.shifting import copied

        return copied(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "QuantizedArray":
        if self._signature < 0:  # It carries other leaves than buffers.
            from arrayops._trees import unflatten

            return unflatten(self._static, deepcopy(self._buffers, memo))
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        from arrayops._ops.pickling import reduce

        return reduce(self)

    def __repr__(self) -> str:
        if self._signature < 0:  # It carries other leaves than buffers.
            return f"QuantizedArray(format={self.format!r}, buffers={self._buffers})"
        return (
            f"QuantizedArray(shape={self.shape}, format={self.format!r}, dtype={self._dtype}, "
            f"nbytes={self.nbytes}, device={self.device})"
        )


_tokens = count()


@lru_cache(maxsize=4096)
def _token(*description: Hashable) -> int:
    """Stands for `description` in a plan's key, and is quicker to hash."""
    return next(_tokens)
