"""What our primitive computes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from arrayops.extend import Array, Call, Problem, Shape, View

Operands: TypeAlias = Sequence[Array | None]
Labels: TypeAlias = tuple[str | None, ...]

XLA = "xla"  # In place of a kernel's name: the op's definition.


class Result(NamedTuple):
    shape: Shape
    dtype: str


class Axes(NamedTuple):
    """Axes with one label are sharded alike. Those with None, and those of size 1, are whole on each device.

    Attributes:
        priority: The positions of the operands, starting with the one that is dearest to move.
        reduced: The labels along which a device would have only a part of the answer.
    """

    operands: Sequence[Labels]
    results: Sequence[Labels]
    priority: Sequence[int]
    reduced: Labels


class Op(ABC):
    """Hashable, and free of any size that sharding or batching could change. An absent operand is None.

    Attributes:
        kernel: The name of the only kernel that may run it, or `XLA`. If None, the lowering chooses.
    """

    kernel: str | None

    @abstractmethod
    def results(self, xs: Operands) -> list[Result]:
        """It looks only at shapes and dtypes."""

    @abstractmethod
    def axes(self, xs: Operands) -> Axes: ...

    @abstractmethod
    def definition(self, *xs: Array | None) -> list[Array]:
        """In JAX's own operations, for any platform."""

    @abstractmethod
    def problem(self, views: Sequence[View | None], outputs: tuple[View, ...]) -> Problem | None:
        """For the kernels, unless XLA does as well."""

    @abstractmethod
    def batched(self, xs: Operands, dims: Sequence[int | None]) -> tuple[list[Array], list[int]]:
        """The results under `vmap`, and their mapped axes."""

    def differentiable(self, *xs: Array | None) -> list[Array]:
        """The same results, from operations that have derivatives."""
        return self.definition(*xs)

    @property
    def linear(self) -> bool:
        """Whether the first operand is the only real one, and `tangent` and `transposed` apply."""
        return False

    def tangent(self, change: Array, xs: Operands) -> Array:
        raise NotImplementedError

    def transposed(self, cotangent: Array, xs: Operands) -> Array:
        """The first operand is only a type."""
        raise NotImplementedError

    @property
    def strided(self) -> Sequence[int]:
        """The operands that a kernel reads as fast with their last two axes swapped."""
        return ()

    @property
    def packed(self) -> bool:
        """Whether it multiplies by tiles of a weight, which XLA cannot shard by itself."""
        return False


def mapped_to(axis: int, x: Array | None, dim: int | None) -> Array | None:
    """`x` with its mapped axis at `axis`, or a new one of size 1 there."""
    if x is None:
        return None
    return jnp.expand_dims(x, axis) if dim is None else jnp.moveaxis(x, dim, axis)


def mapped(function: Call, xs: Operands, dims: Sequence[int | None]) -> tuple[list[Array], list[int]]:
    results = jax.vmap(function, tuple(dims))(*xs)
    return results, [0] * len(results)


def names(prefix: str, count: int) -> Labels:
    return tuple(f"{prefix}{i}" for i in range(count))
