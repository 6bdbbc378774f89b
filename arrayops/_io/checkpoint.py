"""Whether safetensors hold weights, or the codes and scales of a quantization method."""

from collections.abc import Mapping
from pathlib import Path

from arrayops._arrays import FLOATS
from arrayops._io.errors import refusal
from arrayops._io.json_object import read_object
from arrayops._io.mapped import Tensor

_CONFIG_KEYS = ("quantization_config", "quantization", "compression_config")
# The last part of a tensor's name: codes that stand in for `weight`, and scales that go with a narrow one.
_CODES = {"qweight": "gptq or awq", "weight_packed": "compressed-tensors", "W_q": "hqq"}
_SCALES = {
    "weight.absmax": "bitsandbytes",
    "SCB": "bitsandbytes",
    "weight_scale": "compressed-tensors or modelopt",
    "weight_scale_inv": "fp8",
    "scales": "mlx",
}


def weights(path: Path, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The weights of the checkpoint whose file or index is `path`, given the tensors that it stores."""
    if any(tensor.form.kind == "blocks" for tensor in tensors.values()):
        return tensors  # `save` wrote it, and a config beside it describes some other file.
    config = path.with_name("config.json")
    if config.is_file() and (method := _declared_method(config)):
        raise refusal(path, f"the quantization method {method!r} in its config.json is not supported")
    _refuse_undeclared(path, tensors)
    return tensors


def _declared_method(path: Path) -> str | None:
    config = read_object(path)
    # A multimodal model may quantize only its language model.
    sections = [section for section in (config, config.get("text_config")) if isinstance(section, dict)]
    for section in sections:
        for key in _CONFIG_KEYS:
            match section.get(key):
                case {"quant_method": str(method)} if method:
                    return method
                case {"load_in_4bit": True} | {"load_in_8bit": True}:
                    return "bitsandbytes"
                case {"bits": _, "group_size": _} if key == "quantization" or "quantization" in section:
                    return "mlx"
                case dict(options) if options:
                    return "unnamed"
    return None


def _refuse_undeclared(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """A file may be parted from its config, and older quantizers keep their settings elsewhere."""
    for name, tensor in tensors.items():
        last = name.rpartition(".")[2]
        method = _CODES.get(last)
        if last == "weight" and tensor.form.type not in FLOATS:
            module = name.removesuffix("weight")
            method = next((method for part, method in _SCALES.items() if module + part in tensors), None)
        if method:
            raise refusal(path, f"tensor {name!r} holds the codes of {method}, which is not supported")
