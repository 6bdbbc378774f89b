"""The one primitive, and how JAX's transformations reach an op's own rules."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from arrayops.extend import Array, Call
from arrayops_jax import sharding
from arrayops_jax.op import XLA, Op, Operands

_primitive = Primitive("arrayops")
_primitive.multiple_results = True

Given = tuple[bool, ...]  # For each of an op's operands, whether the primitive has it.


def apply(op: Op, *xs: Array | None) -> list[Array]:
    arrays, given = [x for x in xs if x is not None], tuple(x is not None for x in xs)
    # JAX cannot differentiate one `shard_map` inside another, so there ours waits for the lowering.
    if (mesh := sharding.explicit_mesh(list(map(jax.typeof, arrays)))) and not mesh.manual_axes:
        return sharding.explicitly(op, partial(apply, op), mesh, *xs)
    # Under `shard_map`, an operand that is the same on each device gets the sum of their cotangents.
    varying = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    lacking = [tuple(frozenset().union(*varying) - own) for own in varying]
    arrays = [
        lax.pcast(x, axes, to="varying") if axes else x for x, axes in zip(arrays, lacking, strict=True)
    ]
    return list(_primitive.bind(*arrays, op=op, given=given))


def _spread(values: Iterable[Any], given: Given) -> list[Any]:
    rest = iter(values)
    return [next(rest) if there else None for there in given]


def _run(*arrays: Array, op: Op, given: Given) -> Any:
    with jax.disable_jit(False):
        return _compiled(*arrays, op=op, given=given)


_compiled = jax.jit(_primitive.bind, static_argnames=("op", "given"))


def _types(*types: Any, op: Op, given: Given) -> list[Any]:
    like = next((kind for kind in types if not kind.sharding.mesh.empty), types[0])
    operands = _spread(types, given)
    return [
        like.update(
            shape=shape,
            dtype=jax.numpy.dtype(dtype),
            weak_type=False,
            sharding=like.sharding.update(spec=spec),
        )
        for (shape, dtype), spec in zip(
            op.results(operands), sharding.result_specs(op, operands), strict=True
        )
    ]


def _batch(arrays: Sequence[Array], dims: Sequence[int | None], *, op: Op, given: Given) -> Any:
    return op.batched(_spread(arrays, given), _spread(dims, given))


def _of_some(op: Op, xs: Operands, some: dict[int, Array]) -> list[Array]:
    return op.differentiable(*(some.get(i, x) for i, x in enumerate(xs)))


def _jvp(arrays: Sequence[Array], tangents: Sequence[Any], *, op: Op, given: Given) -> Any:
    xs = _spread(arrays, given)
    changes = {
        i: t for i, t in enumerate(_spread(tangents, given)) if t is not None and type(t) is not ad.Zero
    }
    if op.linear:
        return apply(op, *xs), [op.tangent(changes[0], xs)]
    return jax.jvp(partial(_of_some, op, xs), [{i: xs[i] for i in changes}], [changes])


def _transpose(cotangents: Sequence[Any], *arrays: Any, op: Op, given: Given) -> list[Any]:
    xs, cotangents = _spread(arrays, given), list(map(ad.instantiate_zeros, cotangents))
    types = {i: x.aval for i, x in enumerate(xs) if ad.is_undefined_primal(x)}
    if op.linear:
        changes = {0: op.transposed(cotangents[0], [types[0], *xs[1:]])}
        if sharding.explicit_mesh([types[0], jax.typeof(changes[0])]):
            changes[0] = jax.sharding.reshard(changes[0], types[0].sharding)
    else:
        (changes,) = jax.linear_transpose(partial(_of_some, op, xs), types)(cotangents)
    return [changes.get(i) for i, there in enumerate(given) if there]


def _lower(platform: str | None, context: Any, *values: Any, op: Op, given: Given) -> Any:
    def through(function: Call, context: Any = context) -> Any:
        return mlir.lower_fun(lambda *xs: function(*_spread(xs, given)))(context, *values)

    if mesh := sharding.explicit_mesh(context.avals_in):
        return through(partial(sharding.explicitly, op, partial(apply, op), mesh))
    if op.packed and (spread := sharding.with_mesh(context)):
        return through(partial(sharding.automatically, op, partial(apply, op)), spread)
    if platform and op.kernel != XLA and sharding.is_local(context.module_context.axis_context):
        from arrayops_jax.lowering import custom_call  # It brings in the compiler.

        types: Operands = _spread(context.avals_in, given)
        if results := custom_call(platform, context, op, types, _spread(values, given)):
            return results
    if op.kernel not in (None, XLA):
        raise ValueError(
            f"kernel {op.kernel!r} was forced, but cannot run the op as it is now batched, sharded or "
            f"placed, on operands {', '.join(kind.str_short() for kind in context.avals_in)}"
        )
    return through(op.definition)


_primitive.def_impl(_run)
_primitive.def_abstract_eval(_types)
batching.primitive_batchers[_primitive] = _batch
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
mlir.register_lowering(_primitive, partial(_lower, None))
for _platform in ("cpu", "cuda"):  # A cached lowering could not see where its operands come from.
    mlir.register_lowering(_primitive, partial(_lower, _platform), platform=_platform, cacheable=False)
