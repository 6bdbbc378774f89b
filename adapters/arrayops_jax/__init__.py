"""The JAX adapter. Importing it makes `QuantizedArray` a pytree."""

from importlib import import_module

import jax

from arrayops.extend import QuantizedArray, Static, after_import, flatten, unflatten
from arrayops_jax.adapter import JaxAdapter

ADAPTER = JaxAdapter()

_KEYS = tuple(map(jax.tree_util.GetAttrKey, ("codes", "scales", "permutation")))


def _flatten_with_keys(q: QuantizedArray) -> tuple[list[tuple[object, object]], Static]:
    buffers, static = flatten(q)
    return list(zip(_KEYS, buffers, strict=False)), static


jax.tree_util.register_pytree_with_keys(QuantizedArray, _flatten_with_keys, unflatten, flatten)
after_import("flax.nnx", lambda: import_module("flax.nnx").register_data_type(QuantizedArray))

__all__ = ["ADAPTER"]
