"""What the core needs to know about JAX's arrays and tracers."""

import sys
from collections.abc import Hashable, Sequence
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import enable_x64, lax
from jax.core import Tracer
from jax.sharding import NamedSharding, PartitionSpec

from arrayops.extend import DLPACK_CUDA, Adapter, Array, Call, Kernel, Problem, QuantizedArray, flatten


def inlined(function: Call) -> Call:
    """Compiled when it is called eagerly, and under a trace as if its body stood in the caller."""
    compiled: Call = jax.jit(function, inline=jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True)
    return compiled


class JaxAdapter(Adapter[Call]):
    """A program is a function of JAX arrays. Which code it runs is settled when it is lowered."""

    fuses = True

    def kernels(self, like: Array) -> Sequence[Kernel[Any, Call]]:
        from arrayops_jax.kernels import KERNELS

        return KERNELS

    def choices(self, like: Array) -> Sequence[Kernel[Any, Call]]:
        from arrayops_jax.choices import choices

        return choices(like)

    def bind(self, problem: Problem, program: Call, like: Array) -> Call:
        for view in problem.outputs:
            if jax.dtypes.canonicalize_dtype(view.dtype) != view.dtype:
                raise TypeError(f"JAX gives {view.dtype} only with `jax_enable_x64`")
        return program

    def stage(self, definition: Call) -> Call:
        def exactly(*operands: Any) -> Any:
            with jax.default_matmul_precision("highest"):
                return definition(*operands)

        return inlined(exactly)

    def forget(self) -> None:
        if programs := sys.modules.get("arrayops_jax.ffi"):
            programs.forget()

    @staticmethod
    @inlined
    def splice(target: Array, source: Array, starts: Sequence[Array]) -> Array:
        places = [jnp.asarray(start).astype(int) for start in starts]
        fits = [
            (i >= 0) & (i <= size - n) for i, size, n in zip(places, target.shape, source.shape, strict=True)
        ]
        old = lax.dynamic_slice(target, places, source.shape)
        return lax.dynamic_update_slice(target, jnp.where(jnp.stack(fits).all(), source, old), places)

    def signature(self, x: Array) -> Hashable:
        if isinstance(x, Tracer):
            return jax.typeof(x), enable_x64.value
        return x.aval, x.sharding, x.committed, enable_x64.value  # A third of the time that `typeof` takes.

    def known(self, x: Array, *, wait: bool = False) -> Array | None:
        if isinstance(x, Tracer) or not (x.is_fully_addressable or x.is_fully_replicated):
            return None
        return np.asarray(x) if wait or self.takes_host_weights(x) else None

    def is_weak(self, x: Array) -> bool:
        return bool(jax.typeof(x).weak_type)

    def devices(self) -> Sequence[str]:
        return [f"{device.platform}:{device.id} ({device.device_kind})" for device in jax.local_devices()]

    def place(self, x: Array) -> Hashable:
        if isinstance(x, Tracer) or not x.committed:
            return None
        devices = x.sharding.device_set
        return next(iter(devices)) if len(devices) == 1 else frozenset(devices)

    def constant(self, values: Any, xp: Any, like: Array) -> Array:
        return jax.device_put(np.asarray(values))

    def takes_host_weights(self, x: Array) -> bool:
        if isinstance(x, Tracer):
            return bool(jax.default_backend() == "cpu")
        return bool(next(iter(x.sharding.device_set)).platform == "cpu")

    def owns(self, device: Any) -> bool:
        return isinstance(device, jax.Device | jax.sharding.Sharding | PartitionSpec)

    def to_host(self, x: Array) -> np.ndarray:
        return np.asarray(x)

    def export(self, x: Array) -> Array | None:
        if isinstance(x, Tracer) or not x.size or x.sharding.num_devices > 1:
            return None
        on_gpu = next(iter(x.sharding.device_set)).platform == "gpu"
        return x if on_gpu and x.__dlpack_device__()[0] == DLPACK_CUDA else None

    def borrow(self, x: Array) -> Array | None:
        """XLA's stream waits for the lender's current one."""
        if jax.default_backend() != "gpu":
            return None
        with jax.ensure_compile_time_eval():
            return jnp.from_dlpack(x)

    def put(self, x: Array, xp: Any, device: Any) -> Array:
        if isinstance(x, np.ndarray) and not x.dtype.isnative:
            x = x.astype(x.dtype.newbyteorder("="))
        return jax.device_put(x, jax.devices(device)[0] if isinstance(device, str) else device)

    def buffer_devices(self, q: QuantizedArray, device: Any) -> Sequence[Any]:
        if isinstance(device, PartitionSpec):
            return self._buffer_specs(q, device, jax.sharding.get_abstract_mesh())
        if isinstance(device, NamedSharding):
            return [device.update(spec=spec) for spec in self._buffer_specs(q, device.spec, device.mesh)]
        if isinstance(device, jax.sharding.Sharding) and device.num_devices > 1:
            raise TypeError(f"a quantized array is sharded by a NamedSharding, not a {type(device).__name__}")
        return super().buffer_devices(q, device)

    def unsharded(self, x: Array, axis: int) -> Array:
        sharding = jax.typeof(x).sharding
        spec = [*sharding.spec, *[None] * x.ndim][: x.ndim]
        split, spec[axis] = spec[axis], None
        return jax.sharding.reshard(x, sharding.update(spec=PartitionSpec(*spec))) if split else x

    def logical_device(self, q: QuantizedArray) -> Any:
        device = super().logical_device(q)
        if not isinstance(device, NamedSharding):
            return device
        return device.update(spec=PartitionSpec(*_other_order(q, tuple(device.spec)[: q.ndim])))

    def _buffer_specs(self, q: QuantizedArray, spec: PartitionSpec, mesh: Any) -> list[PartitionSpec]:
        """Each shard of the last two axes must be whole tiles, and has any order of columns whole."""
        if len(spec) > q.ndim:
            raise ValueError(f"{spec} has more axes than shape {q.shape}")
        layout, stored = flatten(q)[1].layout, _other_order(q, tuple(spec))
        tile = (*[1] * (q.ndim - 2), layout.rows, layout.scheme.span)
        for size, edge, names in zip(_other_order(q, q.shape), tile, stored, strict=True):
            shards = prod(
                mesh.shape[name] for name in (names if isinstance(names, tuple) else [names]) if name
            )
            if shards > 1 and size % (shards * edge):
                raise ValueError(
                    f"cannot shard an axis of {size} of {q.format} with shape {q.shape} {shards} ways: "
                    f"each part must be a multiple of {edge}, and so the axis a multiple of {shards * edge}"
                )
        return [
            PartitionSpec(*(stored if i < len(layout.leaves) else stored[:-2])) for i in range(len(q.buffers))
        ]


def _other_order(q: QuantizedArray, entries: tuple[Any, ...]) -> tuple[Any, ...]:
    """From the axes that `q` shows to those that it stores, or back."""
    *batch, a, b = entries + (None,) * (q.ndim - len(entries))
    return (*batch, b, a) if flatten(q)[1].transposed else (*batch, a, b)
