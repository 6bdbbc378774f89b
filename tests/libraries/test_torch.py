"""Where tensors stray from the standard. `pytest conformance --xp torch` has the rest."""

import ml_dtypes
import numpy as np
import pytest

import arrayops as ao
from arrayops_conformance.arrays import host
from arrayops_conformance.bounds import assert_product, assert_same
from arrayops_conformance.weights import weight


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="PyTorch is not installed")


def test_files_load_as_tensors_that_may_be_written(torch, tmp_path, rng):
    (q, values), norm = weight(np, rng, (17, 32)), rng.standard_normal(3).astype(ml_dtypes.bfloat16)
    ao.save(tmp_path / "model.safetensors", {"q": q, "norm": norm})
    model, x = ao.load(tmp_path / "model.safetensors", xp=torch), torch.ones(2, 32)
    assert_product(x @ model["q"].mT, host(x), values.T)
    assert model["norm"].dtype == torch.bfloat16
    assert_same(model["norm"].zero_(), np.zeros(3))
    assert ao.to_device(model["norm"], xp=np).tobytes() == norm.tobytes()


def test_memory_is_shared_where_a_tensor_can_view_it(torch):
    values = np.arange(6, dtype=np.float32)
    assert np.shares_memory(ao.to_device(ao.to_device(values, xp=torch), xp=np), values)
    for odd in (values[::-1], values.astype(">f4")):
        assert_same(ao.to_device(odd, xp=torch), odd)


def test_negative_steps(torch, rng):
    q, values = weight(np, rng, (3, 20, 32))
    q = ao.to_device(q, xp=torch)
    assert_same(q[::-1, 18:2:-3], values[::-1, 18:2:-3], quantized=True)
    dense = ao.dequantize(q)
    values[..., ::-2] = values[..., :16].copy()
    assert_same(ao.assign(dense, dense[..., :16], index=np.s_[..., ::-2]), values)


def test_gradients_flow_through_a_product(torch, rng):
    (q, values), x = weight(np, rng, (17, 32)), torch.ones(32, requires_grad=True)
    ao.sum(x @ ao.to_device(q, xp=torch).mT).backward()
    assert_product(x.grad, np.ones(17), values)
    assert_same(ao.to_device(x, xp=np), np.ones(32))


def test_a_device_names_the_framework(torch, rng):
    q, values = weight(np, rng, (17, 32))
    for x in (q, ao.dequantize(q)):
        moved = ao.to_device(x, torch.device("cpu"))
        assert moved.dtype == torch.float32
        assert_same(moved, values, quantized=x is q)
