"""Several devices, and several processes."""

import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

WORKER = """
import sys, jax, numpy as np, arrayops as ao
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
from arrayops_conformance.weights import weight

address, rank = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(
    address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
)
rng = np.random.default_rng(0)
(up, a), (down, b) = weight(np, rng, (64, 40)), weight(np, rng, (17, 64))
x = rng.standard_normal((4, 40), np.float32)
for kind in (AxisType.Auto, AxisType.Explicit):
    mesh = jax.make_mesh((2,), ("model",), (kind,))
    pairs = (x, P()), (up, P("model")), (down, P(None, "model"))
    operands = [ao.to_device(array, NamedSharding(mesh, spec)) for array, spec in pairs]
    y = jax.jit(lambda x, up, down: ao.tanh(x @ up.mT) @ down.mT)(*operands)
    error = np.abs(y.addressable_data(0) - np.tanh(x @ a.mT) @ b.mT).max()
    print("result", operands[1].buffers[0].addressable_data(0).shape[0], error < 1e-6)
"""


def test_four_devices(python):
    tests = Path(__file__).with_name("sharded.py")
    assert " passed" in python("-m", "pytest", "-q", "-p", "no:cacheprovider", tests, JAX_NUM_CPU_DEVICES=4)


def test_two_processes_on_loopback(python):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    unset = dict.fromkeys(("JAX_NUM_CPU_DEVICES", "http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"))
    with ThreadPoolExecutor(2) as pool:
        for printed in pool.map(lambda rank: python("-c", WORKER, address, rank, **unset), range(2)):
            assert printed.count("result 2 True") == 2
