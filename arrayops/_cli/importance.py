"""llama.cpp's importance matrix: for each weight, the sums of the squares of the activations that met it."""

import math
from pathlib import Path

import numpy as np

from arrayops._io import load
from arrayops._io.errors import refusal
from arrayops._io.tensors import Stored
from arrayops._ops.decoding import dequantize
from arrayops._ops.searching import checked_importance

_SUFFIX = ".in_sum2"


class Importances:
    """Only ratios within a matrix matter, so the file's counts of tokens are not needed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as stream:
            if stream.read(4) != b"GGUF":
                raise refusal(path, "it is not GGUF: `llama-imatrix --in-file` converts the older format")
        self._sums = load(path)
        if not any(name.endswith(_SUFFIX) for name in self._sums):
            raise refusal(path, f"it is not an importance matrix: no tensor's name ends in {_SUFFIX!r}")

    def of(self, tensor: Stored) -> np.ndarray | None:
        """`(matrices, K)`, with one row for all of the tensor's matrices or one for each."""
        name, shape = tensor.name + _SUFFIX, tensor.form.shape
        if name not in self._sums:
            return None
        sums: np.ndarray = np.atleast_2d(dequantize(self._sums[name]))
        if sums.shape not in ((1, shape[-1]), (math.prod(shape[:-2]), shape[-1])):
            raise refusal(self.path, f"{name!r} of shape {sums.shape} does not fit a tensor of shape {shape}")
        try:
            checked_importance(sums, (len(sums), 1, shape[-1]))
        except (TypeError, ValueError) as error:
            raise refusal(self.path, f"in {name!r}, {error}") from None
        return sums
