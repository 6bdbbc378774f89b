"""The kinds of code that several methods share. Each function takes `from_stream`'s options too."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayops._formats import FORMATS, Scheme
from arrayops._io.checkpoints.bits import Bytes, Words, slabs
from arrayops._io.checkpoints.groups import Group
from arrayops._io.checkpoints.parts import Parts
from arrayops._ops.parts import from_stream
from arrayops._quantized import QuantizedArray

E4M3 = "float8_e4m3fn"


def integers(
    stream: Bytes,
    k: int,
    bits: int,
    group: Group,
    scales: NDArray[Any],
    zeros: NDArray[Any] | None,
    **options: Any,
) -> QuantizedArray:
    """Unsigned codes less `zeros`, or with none, less half their range."""
    scheme = Scheme(bits, group, symmetric=zeros is None)
    return from_stream(stream, k, scales, scheme, zeros=zeros, **options)


def unsigned(codes: NDArray[Any]) -> Bytes:
    """int8 values plus 128."""
    return codes.view(np.uint8) ^ np.uint8(0x80)


def float8(parts: Parts, codes: Bytes, group: Group, scales: NDArray[Any], **options: Any) -> QuantizedArray:
    flat = codes.reshape(-1)
    for slab in slabs(len(flat)):
        # Kernels would decode the two NaNs as numbers. Each is the largest byte, unsigned or signed.
        if flat[slab].max() == 0xFF or flat[slab].view(np.int8).max() == 0x7F:
            raise parts.refusal("has an FP8 code that is NaN")
    scheme = replace(FORMATS["fp8"].scheme, group=group)
    return from_stream(codes, codes.shape[-1], scales, scheme, **options)


def nvfp4(parts: Parts, stream: Bytes, scales: Bytes, factor: float = 1.0, **options: Any) -> QuantizedArray:
    if scales.max() >= 0x7F:
        raise parts.refusal("has an FP8 scale that is NaN or negative")
    return from_stream(
        stream, 2 * stream.shape[-1], scales, FORMATS["nvfp4"].scheme, factor=factor, **options
    )


def mxfp4(parts: Parts, stream: Bytes, exponents: Bytes, **options: Any) -> QuantizedArray:
    _refuse_nan_exponents(parts, exponents)
    return from_stream(stream, 2 * stream.shape[-1], exponents, FORMATS["mxfp4"].scheme, **options)


def powers_of_two(parts: Parts, exponents: Bytes) -> NDArray[np.float32]:
    """The values of E8M0 scales."""
    _refuse_nan_exponents(parts, exponents)
    bits: Words = np.maximum(exponents.astype(np.uint32) << 23, 1 << 22)  # The least is a subnormal.
    return bits.view(np.float32)


def _refuse_nan_exponents(parts: Parts, exponents: Bytes) -> None:
    if exponents.max() == 0xFF:
        raise parts.refusal("has an E8M0 scale that is NaN")
