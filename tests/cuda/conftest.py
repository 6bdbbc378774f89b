"""What the cases in `kernel_cases.py` run on."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import array_api_compat.numpy
import pytest

from arrayops._dispatch import forget_plans


class Gpu(NamedTuple):
    """
    Attributes:
        ran: Asserts that the named kernels were launched, where that can be seen.
        sees: Whether ops look at indices, and so raise for bad ones.
    """

    xp: Any
    ran: Callable[..., None] = lambda *names: None
    sees: bool = False


@pytest.fixture
def gpu(request):
    """`ARRAYOPS_TEST_GPU` is "interpreted", or architectures to compile for. By default the GPU is real."""
    kind = os.environ.get("ARRAYOPS_TEST_GPU")
    if kind is None:
        cupy = request.getfixturevalue("cupy")
        pool = cupy.cuda.get_allocator()
        cupy.cuda.set_allocator(None)  # Within a pool, compute-sanitizer could not see an array's ends.
        forget_plans()
        yield Gpu(array_api_compat.array_namespace(cupy.ones(1)))
        cupy.cuda.set_allocator(pool)
        return
    import simulator

    if kind == "interpreted":
        with simulator.interpreted() as launched:

            def ran(*names):
                assert set(names) <= set(launched)

            yield Gpu(array_api_compat.numpy, ran)
    else:
        with simulator.compiled([simulator.CARDS[int(name)] for name in kind.split()]) as programs:
            yield Gpu(array_api_compat.numpy, sees=True)
            assert programs
