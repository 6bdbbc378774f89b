"""`load`, and the mapping that it returns."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType, ModuleType
from typing import Any

from arrayops._io import checkpoints, gguf, safetensors
from arrayops._io.arrays import to_array
from arrayops._io.folder import find_model
from arrayops._io.mapped import MappedFile
from arrayops._io.sizes import size_text
from arrayops._io.tensors import Stored


class Model(Mapping[str, Any]):
    """The arrays of a model by name. Each lookup builds its array afresh, and nothing else reads one."""

    def __init__(
        self,
        path: Path,
        tensors: Mapping[str, Stored],
        metadata: Mapping[str, Any],
        xp: ModuleType | None,
        device: object,
    ) -> None:
        self._path = path
        self._tensors = tensors
        self._metadata = metadata
        self._xp = xp
        self._device = device

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The keys of a GGUF header, or the `__metadata__` of a safetensors one."""
        return self._metadata

    def __getitem__(self, name: str) -> Any:
        return to_array(self._tensors[name], self._xp, self._device)

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    # Mapping's own comparison would read every tensor.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        tensors = self._tensors.values()
        size = size_text(sum(tensor.nbytes for tensor in tensors))
        types = Counter("unknown" if t.form.kind == "unknown" else t.form.type for t in tensors)
        counts = "".join(f", {count} {name}" for name, count in types.most_common())
        return f"<Model {str(self._path)!r}: {len(self)} tensors in {size}{counts}>"


def load(path: str | os.PathLike[str], /, *, xp: ModuleType | None = None, device: object = None) -> Model:
    """Open a GGUF or safetensors model as a lazy, read-only mapping from names to arrays.

    `path` is a file, any shard of a GGUF, a safetensors index, or a folder that holds one model. Matrices
    have shape (out, in), and quantized ones stay quantized. Dense arrays are read-only NumPy views of the
    mapped file, unless `xp` or `device` moves them with `to_device`. `.metadata` has the header's keys.

    In a quantized checkpoint (GPTQ, AWQ, bitsandbytes, compressed-tensors, FP8, MLX or HQQ), each module's
    codes and scales become one `QuantizedArray` named `<module>.weight`.

    A damaged or unsupported file raises `FormatError`. A tensor of an unsupported type raises it only when
    that tensor is read.

        model = load("model.gguf")
        y = x @ model["blk.0.ffn_up.weight"].mT
    """
    path = Path(path)
    tensors, metadata = _read(find_model(path) if path.is_dir() else path)
    return Model(path, tensors, metadata, xp, device)


def _read(path: Path) -> tuple[Mapping[str, Stored], Mapping[str, Any]]:
    if path.name.lower().endswith(safetensors.INDEX_SUFFIX):
        tensors, metadata = safetensors.read_index(path)
    else:
        file = MappedFile(path)
        if file.container() == "GGUF":
            return gguf.read(file)
        tensors, metadata = safetensors.read(file)
    return checkpoints.weights(path, tensors), MappingProxyType(metadata)
