"""Ops on arrays that are spread over devices. A quantized weight stays where it is.

`run` is the op on the arrays of one device.
"""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters import mlir
from jax.sharding import NamedSharding, PartitionSpec

from arrayops.extend import Array, Call
from arrayops_jax.op import Labels, Op, Operands


class _Split(NamedTuple):
    """How each operand and result is sharded, and the mesh axes that split a reduction."""

    operands: list[PartitionSpec | None]
    results: list[PartitionSpec]
    summed: tuple[str, ...]


def is_local(scope: Any) -> bool:
    """Whether code that is being lowered sees only one device's arrays."""
    if isinstance(scope, mlir.SPMDAxisContext):
        return all(size == 1 or name in scope.manual_axes for name, size in scope.mesh.shape.items())
    return bool(scope.num_devices == 1)


def with_mesh(context: Any) -> Any:
    """Where XLA spreads arrays over a mesh, a lowering context in which `automatically` can be lowered.

    JAX names the devices only for its own primitives. Just their number and the mesh's shape matter.
    """
    module, meshes = context.module_context, [kind.sharding.mesh for kind in context.avals_in]
    scope = module.axis_context
    if not isinstance(scope, mlir.ShardingContext) or scope.num_devices == 1:
        return None
    mesh, devices = next((m for m in meshes if m.size == scope.num_devices), None), jax.devices()
    if mesh is None or len(devices) < mesh.size:
        return None
    scope = mlir.ShardingContext(mesh.size, scope.device_assignment or tuple(devices[: mesh.size]), mesh)
    return context.replace(module_context=module.replace(axis_context=scope))


def explicit_mesh(types: Sequence[Any]) -> Any:
    """The mesh, if any type says that its array is sharded."""
    return next((kind.sharding.mesh for kind in types if kind is not None and any(kind.sharding.spec)), None)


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
    summed = tuple(name for label in axes.reduced for name in chosen.get(label, ()))
    return _Split(operands, list(map(spec, axes.results, op.results(xs))), summed)


def _locally(run: Call, summed: tuple[str, ...], *xs: Array | None) -> list[Array]:
    return [lax.psum(y, summed) if summed else y for y in run(*xs)]


def result_specs(op: Op, types: Sequence[Any]) -> list[PartitionSpec]:
    """Where shardings are part of the types."""
    mesh = explicit_mesh(types)
    return _explicit_split(op, types, mesh).results if mesh else [PartitionSpec()] * len(op.results(types))


def _explicit_split(op: Op, types: Sequence[Any], mesh: Any) -> _Split:
    return _split(op, types, [None if kind is None else kind.sharding.spec for kind in types], mesh)


def explicitly(op: Op, run: Call, mesh: Any, *xs: Array | None) -> list[Array]:
    """The op on operands whose types have shardings, with the results that `result_specs` says."""
    split = _explicit_split(op, [None if x is None else jax.typeof(x) for x in xs], mesh)
    with jax.sharding.use_abstract_mesh(mesh):
        if op.packed and not op.linear and split.summed:
            return op.differentiable(*xs)
        if split.summed and not op.linear:
            by_xla = jax.sharding.auto_axes(
                op.definition, axes=mesh.explicit_axes, out_sharding=split.results
            )
            return list(by_xla(*xs))
        local, specs = partial(_locally, run, split.summed), tuple(split.operands)
        by_us = jax.shard_map(
            local, in_specs=specs, out_specs=split.results, axis_names={*mesh.explicit_axes}
        )
        return list(by_us(*jax.tree.map(jax.sharding.reshard, tuple(xs), specs)))


def automatically(op: Op, run: Call, *xs: Array | None) -> list[Array]:
    """Where XLA chooses the shardings, and asks for each device's code while it compiles."""
    if not op.linear:
        return op.differentiable(*xs)

    def partition(mesh: Any, types: Sequence[Any], _: Any) -> Any:
        split = _split(op, types, [getattr(getattr(x, "sharding", None), "spec", ()) for x in types], mesh)
        operands, results = jax.tree.map(partial(NamedSharding, mesh), (tuple(split.operands), split.results))
        return mesh, partial(_locally, run, split.summed), results, operands

    rule, sizes = _rule(op, xs)
    function = custom_partitioning(lambda *xs: run(*xs))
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
