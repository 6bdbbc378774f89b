"""The dense ops and MatMulNBits in ONNX Runtime."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

from benchmarks import checks, machine
from benchmarks.operations import LAYER_EPS, RMS_EPS, SLOPE, Case
from benchmarks.options import Shape
from benchmarks.timing import Contestant

_NAME = "ONNX Runtime"
_GROUP = 32
_node = helper.make_node


def contestant(case: Case, threads: int) -> Contestant | None:
    """None if it has no kernel for the case."""
    feed = dict(zip("abc", case.operands, strict=False))
    inputs = [_declare(name, operand.dtype, operand.shape) for name, operand in feed.items()]
    names = ["y", "z"][: len(case.expected.values)]
    outputs = [_declare(name, case.operands[0].dtype, None) for name in names]
    axes = numpy_helper.from_array(np.array([case.axis], np.int64), "axes")
    try:
        session = _session(_nodes(case.op, case.axis), inputs, outputs, [axes], threads)
    except NoKernel:
        return None
    return Contestant(_NAME, lambda: session.run(names, feed), case.expected)


class MatMulNBits:
    """Float32 products with a random weight (N, K) in groups of 32, in enough copies to defeat the cache.

    One graph multiplies by every copy, so Python is paid once for them all. Only the last product is
    fetched, which lets the others reuse one buffer.
    """

    def __init__(self, bits: int, shape: Shape, threads: int) -> None:
        (n, k), random = shape, np.random.default_rng(0)
        packed = random.integers(0, 256, (n, k // _GROUP, _GROUP * bits // 8), np.uint8)
        scales = random.uniform(1e-3, 2e-3, (n, k // _GROUP)).astype(np.float32)
        codes = packed if bits == 8 else np.stack([packed & 15, packed >> 4], -1).reshape(n, -1, _GROUP)
        self._exact = ((codes - 2.0 ** (bits - 1)) * scales[..., None]).reshape(n, k).T
        self._name = f"{_NAME} {bits}-bit"
        self._copies = machine.copies(packed.nbytes + scales.nbytes)

        nodes, constants = [], []
        options: dict[str, Any] = {"K": k, "N": n, "bits": bits, "block_size": _GROUP, "accuracy_level": 1}
        for i in reversed(range(self._copies)):
            # The copies differ, so that the runtime cannot share them.
            constants.append(numpy_helper.from_array(np.roll(packed, i), f"w{i}"))
            constants.append(numpy_helper.from_array(np.roll(scales, i), f"s{i}"))
            operands = ["x", f"w{i}", f"s{i}"]
            nodes.append(_node("MatMulNBits", operands, [f"y{i}"], domain="com.microsoft", **options))
        x, y = _declare("x", scales.dtype, ("rows", k)), _declare("y0", scales.dtype, None)
        self._session = _session(nodes, [x], [y], constants, threads)

    def contestant(self, x: np.ndarray) -> Contestant:
        session, feed, expected = self._session, {"x": x}, checks.product(x, self._exact, "float32")
        return Contestant(self._name, lambda: session.run(["y0"], feed), expected, calls=self._copies)


def _nodes(op: str, axis: int) -> list[Any]:
    def one(kind: str, inputs: Sequence[str] = "a", **attributes: Any) -> list[Any]:
        return [_node(kind, list(inputs), ["y"], **attributes)]

    return {
        "sigmoid": one("Sigmoid"),
        "tanh": one("Tanh"),
        "erf": one("Erf"),
        "silu": [_node("Sigmoid", ["a"], ["t"]), *one("Mul", "at")],  # The optimizer fuses the two.
        "gelu": one("Gelu"),
        "relu": one("Relu"),
        "leaky_relu": one("LeakyRelu", alpha=SLOPE),
        "multiply": one("Mul", "ab"),
        "lookup": [_node("Cast", ["b"], ["t"], to=TensorProto.INT32), *one("Gather", "at")],
        "sum": one("ReduceSum", ["a", "axes"], keepdims=0),
        "mean": one("ReduceMean", ["a", "axes"], keepdims=0),
        "max": one("ReduceMax", ["a", "axes"], keepdims=0),
        "min": one("ReduceMin", ["a", "axes"], keepdims=0),
        "logsumexp": one("ReduceLogSumExp", ["a", "axes"], keepdims=0),
        "softmax": one("Softmax", axis=axis),
        "log_softmax": one("LogSoftmax", axis=axis),
        "exp_sum": [
            _node("Sub", ["a", "b"], ["t"]),
            *one("Exp", "t"),
            _node("ReduceSum", ["y", "axes"], ["z"], keepdims=0),
        ],
        "rms_norm": one("RMSNormalization", "ab", epsilon=RMS_EPS),
        "layer_norm": one("LayerNormalization", "abc", epsilon=LAYER_EPS),
    }[op]


def _declare(name: str, dtype: np.dtype, shape: Sequence[int | str] | None) -> Any:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)


def _session(
    nodes: list[Any], inputs: list[Any], outputs: list[Any], constants: list[Any], threads: int
) -> Any:
    graph = helper.make_graph(nodes, "benchmark", inputs, outputs, constants)
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=11)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3  # Errors only.
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
