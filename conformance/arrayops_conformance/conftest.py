import importlib

import array_api_compat
import numpy as np
import pytest


def pytest_generate_tests(metafunc):
    if "xp" in metafunc.fixturenames:
        modules = metafunc.config.getoption("xp", None) or ["numpy", "array_api_strict"]
        metafunc.parametrize("xp", modules, indirect=True, scope="session")


@pytest.fixture(scope="session")
def xp(request):
    """The standard namespace of the library under test."""
    return array_api_compat.array_namespace(importlib.import_module(request.param).asarray(0))


@pytest.fixture
def rng():
    return np.random.default_rng(0)
