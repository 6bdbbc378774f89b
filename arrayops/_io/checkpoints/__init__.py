"""Quantized safetensors checkpoints.

Each method's file has a function `modules`, which checks the config and every module's shapes and dtypes. The
`Module`s that it gives read their codes only when they are asked for an array.
"""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from arrayops._arrays import FLOATS
from arrayops._io.checkpoints import awq, bitsandbytes, compressed_tensors, fp8, gptq, hqq, mlx
from arrayops._io.checkpoints.parts import Checkpoint
from arrayops._io.checkpoints.settings import Settings, read_config
from arrayops._io.errors import refusal
from arrayops._io.tensors import Module, Stored, Tensor

_METHODS: dict[str, Callable[[Checkpoint, Settings], Iterable[Module]]] = {
    "awq": awq.modules,
    "bitsandbytes": bitsandbytes.modules,
    "compressed-tensors": compressed_tensors.modules,
    "fp8": fp8.modules,
    "gptq": gptq.modules,
    "hqq": hqq.modules,
    "mlx": mlx.modules,
}
_SELF_DESCRIBING = ("bitsandbytes", "hqq")

# The last part of a tensor's name: codes that stand in for `weight`, and scales that go with a narrow one.
_CODES = {"qweight": "gptq or awq", "weight_packed": "compressed-tensors", "W_q": "hqq"}
_SCALES = {
    "weight.absmax": "bitsandbytes",
    "SCB": "bitsandbytes",
    "weight_scale": "compressed-tensors or modelopt",
    "weight_scale_inv": "fp8",
    "qscale_weight": "fp8",
    "scale_weight": "fp8",
    "scales": "mlx",
}


def weights(path: Path, tensors: Mapping[str, Tensor]) -> Mapping[str, Stored]:
    """The weights of the checkpoint whose file or index is `path`, given the tensors that it stores."""
    if any(tensor.form.kind == "blocks" for tensor in tensors.values()):
        return tensors  # `save` wrote it, and a config beside it describes some other file.
    method, settings, dtype = read_config(path)
    if method and method not in _METHODS:
        raise refusal(path, f"the quantization method {method!r} in {settings.where} is not supported")
    checkpoint = Checkpoint(path, tensors, dtype)
    owners: dict[str, Module] = {}
    for name in [method] if method else _SELF_DESCRIBING:
        for module in _METHODS[name](checkpoint, settings):
            for part in module.parts:
                if owners.setdefault(part.name, module) is not module:
                    raise refusal(path, f"tensor {part.name!r} has more than one set of scales")
    for name in tensors:
        if name not in owners:
            _refuse_codes(checkpoint, name, method)
    return {item.name: item for item in (owners.get(name, tensor) for name, tensor in tensors.items())}


def _refuse_codes(checkpoint: Checkpoint, name: str, method: str | None) -> None:
    """Codes that belong to no module must not pass for weights."""
    path, tensors, _ = checkpoint
    form, last = tensors[name].form, name.rpartition(".")[2]
    narrow = form.type not in FLOATS
    maker = _CODES.get(last) if narrow else None
    if last == "weight" and (narrow or f"{name}.absmax" in tensors):
        stem = name.removesuffix(last)
        maker = next((maker for part, maker in _SCALES.items() if stem + part in tensors), None)
    elif narrow and f"{name}_scale_inv" in tensors:
        maker = "fp8"
    if maker:
        cause = f"its config is for {method}" if method else "no config beside it says what they mean"
        raise refusal(path, f"tensor {name!r} holds the codes of {maker}, and {cause}")
    if method and narrow and len(form.shape) > 1 and (last == "weight" or form.type.startswith("float8")):
        raise refusal(
            path,
            f"tensor {name!r} holds {form.type} codes, without the scales that {method} gives them; "
            "if this is one shard, load the folder",
        )
