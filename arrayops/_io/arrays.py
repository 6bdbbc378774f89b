"""From a tensor's bytes to an array."""

from types import ModuleType
from typing import Any

import numpy as np

from arrayops._arrays import numpy_dtype
from arrayops._formats import FORMATS
from arrayops._io import safetensors_quantized
from arrayops._io.errors import refusal
from arrayops._io.tensors import Module, Stored, Tensor
from arrayops._ops.decoding import dequantize
from arrayops._ops.moving import to_device
from arrayops._ops.packing import restore


def to_array(tensor: Stored, xp: ModuleType | None, device: object) -> Any:
    array = tensor.read() if isinstance(tensor, Module) else _on_host(tensor)
    return array if xp is None and device is None else to_device(array, device, xp=xp)


def dense_view(tensor: Tensor) -> np.ndarray:
    return np.frombuffer(tensor.view(), numpy_dtype(tensor.form.type)).reshape(tensor.form.shape)


def _on_host(tensor: Tensor) -> Any:
    data, (kind, type_name, shape, dtype, transposed, _) = np.frombuffer(tensor.view(), np.uint8), tensor.form
    if kind == "dense":
        return dense_view(tensor)
    if tensor.form.records:
        return safetensors_quantized.from_rows(tensor.file.path, tensor.name, data, tensor.form)
    if kind == "unknown" or type_name not in FORMATS or not (blocks := FORMATS[type_name].blocks):
        raise refusal(tensor.file.path, f"tensor {tensor.name!r} has the unsupported type {type_name!r}")
    stored = shape if len(shape) > 1 else (1, *shape)  # A quantized array is at least a matrix.
    q = restore(
        data.reshape(blocks.shape(stored)), type_name, stored[-2:], dtype, transposed and stored == shape
    )
    return q if stored == shape else dequantize(q)[0, :]
