"""Ops on arrays that are spread over devices. A quantized weight stays where it is."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters import mlir
from jax.sharding import NamedSharding, PartitionSpec

from arrayops.extend import Array
from arrayops_jax.op import Labels, Op, Operands


class _Split(NamedTuple):
    """How each operand and result is sharded, and the mesh axes over which partial sums are left."""

    operands: list[PartitionSpec | None]
    results: list[PartitionSpec]
    summed: tuple[str, ...]


def is_local(scope: Any) -> bool:
    """Whether code that is being lowered sees only one device's arrays."""
    if isinstance(scope, mlir.SPMDAxisContext):
        return all(size == 1 or name in scope.manual_axes for name, size in scope.mesh.shape.items())
    return not is_automatic(scope)


def is_automatic(scope: Any) -> bool:
    """Whether XLA decides all that is spread over several devices."""
    return isinstance(scope, mlir.ShardingContext) and scope.num_devices > 1


def explicit_mesh(arrays: Sequence[Array]) -> Any:
    """The mesh, if any array's type says that it is sharded."""
    return next((s.mesh for s in (jax.typeof(x).sharding for x in arrays) if any(s.spec)), None)


def _split(op: Op, xs: Sequence[Any], specs: Sequence[Any], mesh: Any) -> _Split:
    """Each label takes the mesh axes that the first operand with that label has on it, if they are free."""
    axes, chosen = op.axes(xs), dict[str | None, tuple[str, ...]]({None: ()})
    for i in axes.priority:
        for label, size, entry in (
            zip(axes.operands[i], xs[i].shape, specs[i], strict=False) if xs[i] is not None else ()
        ):
            wanted = entry if isinstance(entry, tuple) else (entry,) if entry else ()
            free = not any(name in taken for name in wanted for taken in chosen.values())
            if wanted and free and size % prod(mesh.shape[name] for name in wanted) == 0:
                chosen.setdefault(label, wanted)
        if op.packed and i == 1:  # A weight that is whole along an axis may not have the tiles to split.
            chosen = {"n": (), "k": ()} | chosen

    def spec(labels: Labels, x: Any) -> PartitionSpec:
        return PartitionSpec(
            *(chosen.get(label) or None if n > 1 else None for label, n in zip(labels, x.shape, strict=True))
        )

    operands = [None if x is None else spec(labels, x) for labels, x in zip(axes.operands, xs, strict=True)]
    return _Split(operands, list(map(spec, axes.results, op.results(xs))), chosen.get("k", ()))


def _locally(op: Op, summed: tuple[str, ...], *xs: Array | None) -> list[Array]:
    from arrayops_jax.primitive import apply  # Which lowers through this module.

    return [lax.psum(y, summed) if summed else y for y in apply(op, *xs)]


def explicitly(op: Op, mesh: Any, xs: Operands) -> list[Array]:
    """Where shardings are part of the types."""
    split = _split(op, xs, [None if x is None else jax.typeof(x).sharding.spec for x in xs], mesh)
    with jax.sharding.use_abstract_mesh(mesh):
        if not op.packed:
            return list(
                jax.sharding.auto_axes(op.definition, axes=mesh.explicit_axes, out_sharding=split.results)(
                    *xs
                )
            )
        if not op.linear:
            return op.differentiable(*xs)
        xs = [
            x if x is None else jax.sharding.reshard(x, spec)
            for x, spec in zip(xs, split.operands, strict=True)
        ]
        local = partial(_locally, op, split.summed)
        specs: Any = tuple(split.operands)
        return jax.shard_map(
            local, in_specs=specs, out_specs=split.results, axis_names={*mesh.explicit_axes}
        )(*xs)


def automatically(op: Op, *xs: Array | None) -> list[Array]:
    """Where XLA chooses the shardings, and asks for each device's code while it compiles."""
    if not op.linear:
        return op.differentiable(*xs)

    def partition(mesh: Any, types: Sequence[Any], _: Any) -> Any:
        split = _split(op, types, [getattr(getattr(x, "sharding", None), "spec", ()) for x in types], mesh)
        operands, results = jax.tree.map(partial(NamedSharding, mesh), (tuple(split.operands), split.results))
        return mesh, partial(_locally, op, split.summed), results, operands

    rule, sizes = _rule(op, xs)
    function = custom_partitioning(lambda *xs: op.definition(*xs))
    function.def_partition(partition, sharding_rule=rule, **sizes)
    return list(function(*xs))


def _rule(op: Op, xs: Operands) -> tuple[str, dict[str, Any]]:
    """In Shardy's notation, where an axis of whole tiles is a product of two factors."""
    axes = op.axes(xs)
    arrays = [(labels, x.shape) for labels, x in zip(axes.operands, xs, strict=True) if x is not None]
    arrays += [(labels, result.shape) for labels, result in zip(axes.results, op.results(xs), strict=True)]
    counts = dict(zip(*arrays[1], strict=True))  # The weight's, which are in tiles.
    sizes: dict[str, Any] = {}

    def factor(label: str | None, size: int, unique: str) -> str:
        count = counts.get(label, size) if label in ("n", "k") else size
        if label is None or count == 1:
            return unique
        if size == count:
            return label
        sizes[f"{label}_tile"] = size // count
        return f"({label} {label}_tile)"

    *operands, result = (
        " ".join(factor(label, size, f"u{i}_{j}") for j, (label, size) in enumerate(zip(*array, strict=True)))
        for i, array in enumerate(arrays)
    )
    return f"{', '.join(operands)} -> {result}", sizes
