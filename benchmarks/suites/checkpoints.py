"""How fast a module of each kind of quantized checkpoint is read, in bytes of the file."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import arrayops as ao
from benchmarks.checks import Expected, relative
from benchmarks.options import Options
from benchmarks.report import Report, Table, dimensions, say
from benchmarks.timing import Contestant, Result, race

_SHAPE = (14336, 4096)
_RATE = 5e8
_GROUP = 128
_MULTIPLE = 256  # Of both sizes, so that every method's groups and words are whole.
_CHECKED = 8  # Rows.
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])

_rng = np.random.default_rng(0)


class _Module(NamedTuple):
    """Random parts, and the values of the first rows."""

    settings: dict[str, Any]
    parts: dict[str, Any]
    head: np.ndarray


def run(options: Options, report: Report) -> None:
    say("## Checkpoints")
    table = Table(report, ["method", "shape", "MB/s"])
    for shape in [shape for shape in options.shapes if len(shape) == 2] or [_SHAPE]:
        n, k = (size + -size % _MULTIPLE for size in shape)
        for name, make in CASES.items():
            module = make(n, k)
            with TemporaryDirectory() as folder:
                read = partial(ao.load(write(Path(folder), module)).get, "m.weight")
                expected = Expected((module.head,), "float32", relative(1e-6))
                (ours,) = race([Contestant("arrayops", read, expected, True, read=_head)], options.passes)
            nbytes = sum(part.nbytes for part in module.parts.values())
            labels = [name, dimensions((n, k)), f"{nbytes / ours.seconds / 1e6:,.0f}"]
            table.add(labels, ours, Result(f"{_RATE / 1e6:g} MB/s", nbytes / _RATE), 1)
    table.close()


def write(folder: Path, module: _Module) -> Path:
    key = "quantization_config" if "quant_method" in module.settings else "quantization"
    (folder / "config.json").write_text(json.dumps({key: module.settings}))
    ao.save(folder / "model.safetensors", {f"m.{name}": part for name, part in module.parts.items()})
    return folder


def _head(q: ao.QuantizedArray) -> Any:
    return ao.dequantize(q[:_CHECKED, :], dtype=np.float32)


def _random(dtype: Any, rows: int, columns: int) -> np.ndarray:
    return np.frombuffer(_rng.bytes(rows * columns * np.dtype(dtype).itemsize), dtype).reshape(rows, columns)


def _scales(dtype: Any, *shape: int) -> np.ndarray:
    return _rng.uniform(0.5, 1, shape).astype(dtype)


def _float8(rows: int, columns: int) -> Any:
    return (_random("u1", rows, columns) & 0xF7).view(ml_dtypes.float8_e4m3fn)


def _codes(rows: np.ndarray, bits: int) -> Any:
    flat = np.unpackbits(np.ascontiguousarray(rows).view(np.uint8), axis=1, bitorder="little")
    return flat.reshape(len(rows), -1, bits) @ (1 << np.arange(bits))


def _spread(scales: np.ndarray, group: int) -> np.ndarray:
    return scales[:_CHECKED].astype(np.float64).repeat(group, axis=1)


def _text(text: str) -> np.ndarray:
    return np.frombuffer(text.encode(), np.uint8)


def _gptq(bits: int, act_order: bool, n: int, k: int) -> _Module:
    codes, zeros = _random("i4", k * bits // 32, n), _random("i4", k // _GROUP, n * bits // 32)
    scales = _scales("f2", k // _GROUP, n)
    index = (_rng.permutation(k) if act_order else np.arange(k)).astype(np.int32) // _GROUP
    steps = _codes(codes.T[:_CHECKED], bits) - _codes(zeros, bits)[index, :_CHECKED].T
    settings = {"quant_method": "gptq", "bits": bits, "group_size": _GROUP, "checkpoint_format": "gptq_v2"}
    parts = {"qweight": codes, "qzeros": zeros, "scales": scales, "g_idx": index}
    return _Module(settings, parts, steps * scales[index, :_CHECKED].T.astype(np.float64))


def _awq(n: int, k: int) -> _Module:
    codes, zeros = _random("i4", k, n // 8), _random("i4", k // _GROUP, n // 8)
    scales = _scales("f2", k // _GROUP, n)
    first, points = (_codes(words[:, :1], 4).T[[0, 4, 1, 5, 2, 6, 3, 7]] for words in (codes, zeros))
    head = (first - _spread(points, _GROUP)) * _spread(scales.T, _GROUP)
    settings = {"quant_method": "awq", "bits": 4, "group_size": _GROUP}
    return _Module(settings, {"qweight": codes, "qzeros": zeros, "scales": scales}, head)


def _nf4(n: int, k: int) -> _Module:
    codes, inner, table = _random("u1", n, k // 2), _random("u1", n, k // 64), _scales("f4", 16)
    levels, outer = _scales("f4", 256), _scales("f4", inner.size // 256)
    state = {
        "quant_type": "nf4",
        "blocksize": 64,
        "shape": [n, k],
        "nested_blocksize": 256,
        "nested_offset": 0,
    }
    parts = {
        "weight": codes.reshape(-1, 1),
        "weight.absmax": inner.reshape(-1),
        "weight.quant_map": table,
        "weight.nested_absmax": outer,
        "weight.nested_quant_map": levels,
        "weight.quant_state.bitsandbytes__nf4": _text(json.dumps(state)),
    }
    scales = levels[inner] * outer.repeat(256).reshape(inner.shape)
    head = table[_codes(codes[:_CHECKED], 4)[:, np.arange(k) ^ 1]] * _spread(scales, 64)
    return _Module({"quant_method": "bitsandbytes"}, parts, head)


def _int8(n: int, k: int) -> _Module:
    codes, maxima = _random("i1", n, k), _scales("f4", n)
    head = codes[:_CHECKED] * _spread(maxima[:, None], k) / 127
    return _Module({"quant_method": "bitsandbytes"}, {"weight": codes, "SCB": maxima}, head)


def _compressed(format: str, **weights: Any) -> dict[str, Any]:
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": {"0": {"weights": weights}},
    }


def _packed(act_order: bool, n: int, k: int) -> _Module:
    codes, scales = _random("i4", n, k // 8), _scales(ml_dtypes.bfloat16, n, k // _GROUP)
    index = (_rng.permutation(k) if act_order else np.arange(k)).astype(np.int32) // _GROUP
    parts = {"weight_packed": codes, "weight_scale": scales, "weight_shape": np.array([n, k])}
    settings = _compressed("pack-quantized", num_bits=4, strategy="group", group_size=_GROUP)
    head = (_codes(codes[:_CHECKED], 4) - 8) * _spread(scales, 1)[:, index]
    return _Module(settings, parts | ({"weight_g_idx": index} if act_order else {}), head)


def _nvfp4(n: int, k: int) -> _Module:
    codes, scales = _random("u1", n, k // 2), abs(_float8(n, k // 16))
    parts = {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": np.full(1, 3, np.float32)}
    settings = _compressed("nvfp4-pack-quantized", num_bits=4, type="float", group_size=16)
    return _Module(settings, parts, _E2M1[_codes(codes[:_CHECKED], 4)] * _spread(scales, 16) / 3)


def _fp8(n: int, k: int) -> _Module:
    codes, scales = _float8(n, k), _scales("f4", n // _GROUP, k // _GROUP)
    settings = {"quant_method": "fp8", "weight_block_size": [_GROUP, _GROUP]}
    head = _spread(codes, 1) * _spread(scales[:1], _GROUP)
    return _Module(settings, {"weight": codes, "weight_scale_inv": scales}, head)


def _mlx(bits: int, n: int, k: int) -> _Module:
    codes, scales, biases = (
        _random("u4", n, k * bits // 32),
        _scales("f2", n, k // 64),
        _scales("f2", n, k // 64),
    )
    head = _codes(codes[:_CHECKED], bits) * _spread(scales, 64) + _spread(biases, 64)
    return _Module(
        {"bits": bits, "group_size": 64}, {"weight": codes, "scales": scales, "biases": biases}, head
    )


def _mxfp4(n: int, k: int) -> _Module:
    codes, exponents = _random("u4", n, k // 8), _random("u1", n, k // 32) % 8 + 120
    head = _E2M1[_codes(codes[:_CHECKED], 4)] * 2 ** (_spread(exponents, 32) - 127)
    return _Module(
        {"bits": 4, "group_size": 32, "mode": "mxfp4"}, {"weight": codes, "scales": exponents}, head
    )


def _hqq(bits: int, n: int, k: int) -> _Module:
    count, fields = n * k // 64, 10 if bits == 3 else 8 // bits
    items = _random("i4" if bits == 3 else "u1", -(-count // fields), 64)
    scales, zeros = _scales("f2", count, 1), _scales("f2", count, 1)
    parts = {"W_q": items, "scale": scales, "zero": zeros, "shape": np.array([n, k])}
    parts |= {"axis": np.array(1), "group_size": np.array(64)}
    parts["packing"] = _text("3bit_32" if bits == 3 else f"{bits}bit_u8")
    codes = items.reshape(-1)[: _CHECKED * k].reshape(-1, k) >> bits * (fields - 1) & (1 << bits) - 1
    head = (codes - _spread(zeros.reshape(n, -1), 64)) * _spread(scales.reshape(n, -1), 64)
    return _Module({"quant_method": "hqq"}, parts, head)


CASES: dict[str, Callable[[int, int], _Module]] = {
    **{f"GPTQ, {bits} bits": partial(_gptq, bits, False) for bits in (2, 3, 4, 8)},
    **{f"GPTQ, {bits} bits, act-order": partial(_gptq, bits, True) for bits in (2, 3, 4, 8)},
    "AWQ": _awq,
    "bitsandbytes NF4, double quantization": _nf4,
    "bitsandbytes int8": _int8,
    "compressed-tensors int4": partial(_packed, False),
    "compressed-tensors int4, act-order": partial(_packed, True),
    "compressed-tensors NVFP4": _nvfp4,
    "block FP8": _fp8,
    **{f"MLX, {bits} bits": partial(_mlx, bits) for bits in (3, 4, 6)},
    "MLX mxfp4": _mxfp4,
    **{f"HQQ, {bits} bits": partial(_hqq, bits) for bits in (2, 3, 4)},
}
