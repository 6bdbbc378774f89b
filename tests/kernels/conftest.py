import sys

import pytest

from arrayops._dispatch import forget_plans
from arrayops_kernels.cpu import matmul
from arrayops_numpy import ADAPTER


@pytest.fixture(autouse=True)
def guard_pages(monkeypatch):
    if sys.platform != "win32":
        from tests.kernels import guarded

        monkeypatch.setattr(ADAPTER, "bind", guarded.bind)
    forget_plans()
    yield
    forget_plans()


@pytest.fixture
def launched(monkeypatch):
    """The kinds of problem that kernels have run. The portable definitions would pass any other check."""
    kinds, bind = [], ADAPTER.bind

    def recording(problem, *rest):
        launch = bind(problem, *rest)

        def run(*inputs):
            kinds.append(type(problem).__name__)
            return launch(*inputs)

        return run

    monkeypatch.setattr(ADAPTER, "bind", recording)
    forget_plans()
    yield kinds
    forget_plans()


@pytest.fixture
def tilings(monkeypatch):
    """Each product's tiling, so that a change of tuning cannot quietly leave a path untested."""
    chosen, choose = [], matmul._tiling

    def recording(*args):
        chosen.append(choose(*args))
        return chosen[-1]

    monkeypatch.setattr(matmul, "_tiling", recording)
    return chosen
