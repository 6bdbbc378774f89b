"""From a tensor's bytes to an array."""

from types import ModuleType
from typing import Any

import numpy as np

from arrayops._formats import FORMATS
from arrayops._io.errors import refusal
from arrayops._io.mapped import Tensor
from arrayops._ops.decoding import dequantize
from arrayops._ops.moving import to_device
from arrayops._ops.quantization import from_bytes


def to_array(tensor: Tensor, xp: ModuleType | None, device: object) -> Any:
    array = _on_host(tensor)
    return array if xp is None and device is None else to_device(array, device, xp=xp)


def _on_host(tensor: Tensor) -> Any:
    data = np.frombuffer(memoryview(tensor.file.data)[tensor.start : tensor.stop], np.uint8)
    if tensor.kind == "dense":
        return data.view(_dtype(tensor.type)).reshape(tensor.shape)
    if tensor.kind == "unknown" or tensor.type not in FORMATS:
        raise refusal(tensor.file.path, f"tensor {tensor.name!r} has the unsupported type {tensor.type!r}")
    if len(tensor.shape) == 1:  # A quantized array is at least a matrix.
        return dequantize(from_bytes(data, tensor.type, (1, *tensor.shape)))[0, :]
    return from_bytes(data, tensor.type, tensor.shape)


def _dtype(name: str) -> np.dtype[Any]:
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes

        scalar: type[np.generic] = getattr(ml_dtypes, name)
        return np.dtype(scalar)
    return np.dtype(name)
