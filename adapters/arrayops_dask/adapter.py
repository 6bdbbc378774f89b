"""What the core needs to know about Dask's arrays. Only `to_host` computes one."""

from collections.abc import Hashable, Sequence
from functools import cached_property
from importlib import import_module
from math import isnan
from typing import Any

import numpy as np

from arrayops.extend import Adapter, Array


class DaskAdapter(Adapter[None]):
    """It is loaded with `dask`, whose users may never import `dask.array`, so that waits for an array."""

    fuses = True

    @cached_property
    def chunks(self) -> Any:  # type: ignore[override]
        return import_module("arrayops_dask.chunks")

    def repairs(self) -> dict[str, Any]:
        from arrayops_dask.repairs import REPAIRS

        return REPAIRS

    def index(self, x: Array, key: Any) -> Array:
        return self.chunks.index(x, key)

    def write(self, target: Array, key: Any, values: Any) -> Array:
        return self.chunks.write(target, key, values)

    def splice(self, target: Array, source: Array, starts: Sequence[Any]) -> Array:
        return self.chunks.splice(target, source, starts)

    def signature(self, x: Array) -> Hashable:
        if any(map(isnan, x.shape)):
            raise ValueError(f"the shape {x.shape} is not known: call `compute_chunk_sizes()` first")
        return x.__class__, x.shape, x.dtype

    def devices(self) -> Sequence[str]:
        return ["wherever its chunks are"]

    def constant(self, values: Any, xp: Any, like: Array) -> Array:
        return self.chunks.from_host(np.asarray(values), -1)

    def takes_host_weights(self, x: Array) -> bool:
        return True

    def to_host(self, x: Array) -> np.ndarray:
        return np.asarray(x.compute())

    def put(self, x: Array, xp: Any, device: Any) -> Array:
        if device not in (None, "cpu"):
            raise ValueError(f"a Dask array's device is 'cpu', not {device!r}")
        return self.chunks.from_host(x, "auto" if x.size else -1) if isinstance(x, np.ndarray) else x
