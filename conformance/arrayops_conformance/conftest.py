import importlib
from collections import Counter
from contextlib import ExitStack
from importlib.util import find_spec

import array_api_compat
import numpy as np
import pytest

from arrayops_conformance.arrays import is_lazy, on_accelerator, with_transposes
from arrayops_conformance.modes import HIDING, MODES

KNOWN = ["numpy", "array_api_strict", *(["jax.numpy", "jax.numpy:jit:x64"] if find_spec("jax") else [])]
_STRIDE = 11  # It shares no factor with the number of dtypes, axes or formats.


def pytest_generate_tests(metafunc):
    if "xp" in metafunc.fixturenames:
        metafunc.parametrize(
            "xp", metafunc.config.getoption("xp", None) or KNOWN, indirect=True, scope="module"
        )


def pytest_collection_modifyitems(config, items):
    """JAX compiles for every case, so unless `--xp` asks for it, each of its modes takes a share of them."""
    seen, kept = Counter(), []
    for item in items:
        name = getattr(item, "callspec", None) and item.callspec.params.get("xp")
        if name in KNOWN[2:] and not config.getoption("xp", None):
            seen[name, item.originalname] += 1
            turn = seen[name, item.originalname] - 1
            if turn and (turn + KNOWN.index(name)) % _STRIDE:
                continue
        kept.append(item)
    items[:] = kept


@pytest.fixture(scope="module")
def xp(request):
    """The standard namespace of the library under test."""
    module, *modes = request.param.split(":")
    with ExitStack() as stack:
        for mode in modes:
            stack.enter_context(MODES[mode]())
        namespace = array_api_compat.array_namespace(importlib.import_module(module).asarray(0))
        stack.enter_context(with_transposes(namespace))
        yield namespace


@pytest.fixture
def traced(request, xp):
    """Whether ops run inside a compiled function, and so cannot raise on account of any value."""
    return is_lazy(xp) or "jit" in request.node.callspec.params["xp"].split(":")


@pytest.fixture
def hidden(request, xp):
    """Whether ops do not look at indices, as under a trace or on an accelerator."""
    return (
        is_lazy(xp)
        or on_accelerator(xp)
        or not HIDING.isdisjoint(request.node.callspec.params["xp"].split(":"))
    )


@pytest.fixture
def rng():
    return np.random.default_rng(0)
