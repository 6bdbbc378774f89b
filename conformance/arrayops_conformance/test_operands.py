"""What every op says to an operand that is no array, or is in another place."""

import array_api_strict
import numpy as np
import pytest

import arrayops as ao
from arrayops_conformance.arrays import is_lazy
from arrayops_conformance.oracles import ORACLES
from arrayops_conformance.weights import weight

PAIRED = {
    "matmul": lambda x, other: ao.matmul(x, other),
    "matmul-reversed": lambda x, other: ao.matmul(other, x),
    "concat": lambda x, other: ao.concat([x, other]),
    "take": lambda x, other: ao.take(x, other, axis=0),
    "multiply": lambda x, other: ao.multiply(x, other),
    "exp_sum": lambda x, other: ao.exp_sum(x, other),
}
SINGLE = {
    "quantize": lambda x, other: ao.quantize(other, "q4_0"),
    "dequantize": lambda x, other: ao.dequantize(other),
    "pack": lambda x, other: ao.pack(other),
    **{op: lambda x, other, op=op: getattr(ao, op)(other) for op in ORACLES},
    "take-from": lambda x, other: ao.take(other, np.array([0]), axis=0),
    "assign": lambda x, other: ao.assign(x, other),
    "assign-to": lambda x, other: ao.assign(other, x),
    "assign-run": lambda x, other: ao.assign(x, other, start=0),
}


@pytest.mark.parametrize(
    ("other", "advice"),
    [(np.ma.ones((32, 32)), "filled"), ([[1.0] * 32] * 32, "asarray"), (None, "asarray")],
    ids=["masked", "list", "None"],
)
@pytest.mark.parametrize("op", PAIRED | SINGLE)
def test_what_is_no_array_is_refused_with_advice(xp, rng, op, other, advice):
    q, _ = weight(xp, rng, (32, 32))
    for x in (q, ao.dequantize(q)):
        with pytest.raises(TypeError, match=advice):
            (PAIRED | SINGLE)[op](x, other)


@pytest.mark.parametrize("op", PAIRED)
def test_two_frameworks_are_both_named(xp, rng, op):
    foreign = np if xp is array_api_strict else array_api_strict
    q, _ = weight(xp, rng, (32, 32))
    for x in (q, ao.dequantize(q)):
        with pytest.raises(TypeError, match="to_device") as caught:
            PAIRED[op](x, foreign.ones((32, 32)))
        assert foreign.__name__ in str(caught.value)
        assert xp.__name__.rpartition("compat.")[2].partition(".")[0] in str(caught.value)


@pytest.fixture
def second_device(xp):
    if is_lazy(xp):
        pytest.skip("Dask does not place arrays on devices")
    first = xp.ones(1).device
    others = [
        device for device in xp.__array_namespace_info__().devices() if device is not None and device != first
    ]
    if not others:
        pytest.skip(f"{xp.__name__} has one device")
    return others[0]


@pytest.mark.parametrize("op", [*PAIRED, "assign"])
def test_two_devices_are_both_named(xp, rng, second_device, op):
    q = ao.to_device(weight(xp, rng, (32, 32))[0], xp.ones(1).device)  # JAX moves what was never placed.
    there = xp.ones((32, 32), dtype=xp.float32, device=second_device)
    for x, other in ((q, ao.quantize(there, "q4_0")), (ao.dequantize(q), there)):
        with pytest.raises(ValueError, match="to_device") as caught:
            (PAIRED | SINGLE)[op](x, other)
        assert str(second_device) in str(caught.value)
        assert str(q.device) in str(caught.value)


def test_results_stay_on_the_device(xp, second_device):
    x = xp.ones((17, 32), dtype=xp.float32, device=second_device)
    q, rows = ao.quantize(x, "q4_0"), xp.asarray([1, 0], device=second_device)
    results = [q[1:], q[0], q[[1]], ao.take(q, rows, axis=0), ao.matmul(x, q.mT), ao.concat([q, q])]
    results += [ao.assign(q, q[:1]), ao.assign(x, np.ones(32, np.float32))]
    assert {result.device for result in results} == {second_device}
