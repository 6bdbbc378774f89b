import pytest

from arrayops_jax import lowering


@pytest.fixture(params=["kernels", "portable"])
def lowered(request, monkeypatch):
    """Both ways to lower: onto the CPU kernels, and as on a platform that has none."""
    import jax

    if request.param == "portable":
        monkeypatch.setattr(lowering, "custom_call", lambda *_: None)
    jax.clear_caches()
    yield request.param
    jax.clear_caches()
