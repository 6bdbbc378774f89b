"""Ways to run JAX, which follow its name as in `--xp jax.numpy:jit:x64`."""

from contextlib import contextmanager
from functools import wraps
from inspect import isfunction
from unittest import mock

import arrayops as ao


@contextmanager
def jit():
    """Each public function runs under `jax.jit`, with all its JAX arrays traced."""
    import jax

    def jitted(function):
        @wraps(function)
        def call(*args, **options):
            leaves, structure = jax.tree.flatten((args, options))
            arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}

            def staged(arrays):
                args, options = structure.unflatten([arrays.get(i, leaf) for i, leaf in enumerate(leaves)])
                return function(*args, **options)

            return jax.jit(staged)(arrays) if arrays else function(*args, **options)

        return call

    plain = {name: getattr(ao, name) for name in ao.__all__ if isfunction(getattr(ao, name))}
    del plain["plan"]  # It returns no array.
    with mock.patch.multiple(ao, **{name: jitted(function) for name, function in plain.items()}):
        yield


def x64():
    import jax

    return jax.enable_x64()


MODES = {"jit": jit, "x64": x64}
HIDING = {"jit"}  # The modes in which ops cannot see the values of their arrays.
