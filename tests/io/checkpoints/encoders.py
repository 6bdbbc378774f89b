"""Random modules in each method's form, with their values in float64. Nothing here comes from the readers."""

import json
from typing import NamedTuple

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

import arrayops as ao

BF16, E4M3 = np.dtype(ml_dtypes.bfloat16), np.dtype(ml_dtypes.float8_e4m3fn)
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


class Sample(NamedTuple):
    """One module's tensors, by the last part of their names."""

    format: str
    settings: dict
    parts: dict
    want: np.ndarray

    def set(self, **settings):
        return self._replace(settings=self.settings | settings)

    def put(self, parts):
        """A part that is None is removed."""
        return self._replace(parts={name: x for name, x in (self.parts | parts).items() if x is not None})

    def tensors(self, module="m"):
        return {f"{module}.{name}": x for name, x in self.parts.items()}

    def config(self):
        return {"quantization_config" if "quant_method" in self.settings else "quantization": self.settings}

    def write(self, folder):
        return write(folder, self.tensors(), self.config())


def write(folder, tensors, config):
    save_file({name: np.array(x, order="C") for name, x in tensors.items()}, folder / "model.safetensors")
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def integers(count, *shape):
    return np.random.default_rng([count, *shape]).integers(count, size=shape)


def reals(dtype, *shape, low=0.01, high=1.0):
    return np.random.default_rng([*shape, int(high)]).uniform(low, high, shape).astype(dtype)


def wide(x):
    return x.astype(np.float64)


def text(string):
    return np.frombuffer(string.encode(), np.uint8)


def streams(codes, bits, dtype="<i4"):
    """Each row as one long integer, with its first code lowest."""
    size = np.dtype(dtype).itemsize
    length = -(-codes.shape[-1] * bits // (8 * size)) * size
    rows = codes.reshape(-1, codes.shape[-1]).tolist()
    data = b"".join(sum(c << bits * j for j, c in enumerate(row)).to_bytes(length, "little") for row in rows)
    return np.frombuffer(data, dtype).reshape(*codes.shape[:-1], -1)


def shuffled(k, group):
    return np.random.default_rng(k).permutation(k) // group


def tiled(values, tile, shape):
    return wide(values)[..., np.arange(shape[-2])[:, None] // tile[0], np.arange(shape[-1]) // tile[1]]


def grid(tile, shape):
    return (*shape[:-2], -(-shape[-2] // tile[0]), -(-shape[-1] // tile[1]))


def float8s(*shape):
    codes = integers(256, *shape).astype(np.uint8)
    return np.where(codes & 0x7F == 0x7F, np.uint8(0), codes).view(E4M3)


def gptq(bits=4, group=32, shape=(32, 96), *, sym=False, v2=False, index=None):
    n, k = shape
    ordered = np.arange(k) // (k if group == -1 else group)
    g_idx, count = ordered if index is None else index, ordered[-1] + 1
    codes, scales = integers(2**bits, k, n), reals("f2", count, n)
    zeros = np.full((count, n), 2 ** (bits - 1)) if sym else integers(2**bits, count, n)
    if not sym:
        zeros[0, :3] = 0
    qzeros = streams(zeros, bits, "<u4")
    if not v2 and bits == 3:
        qzeros = streams((zeros - 1) % 8, bits, "<u4")
    elif not v2:
        qzeros = qzeros - np.uint32({2: 0x55555555, 4: 0x11111111, 8: 0x01010101}[bits])
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": sym}
    settings |= {"desc_act": index is not None, "checkpoint_format": "gptq_v2" if v2 else "gptq"}
    parts = {"qweight": streams(codes.T, bits).T, "qzeros": qzeros.view("<i4"), "scales": scales}
    want = wide(scales)[g_idx] * (codes - zeros[g_idx])
    return Sample("gptq", settings, parts | {"g_idx": g_idx.astype("<i4")}, want.T)


def awq(group=32, shape=(24, 96), *, zero_point=True):
    n, k = shape
    g_idx = np.arange(k) // (k if group == -1 else group)
    codes, scales = integers(16, k, n), reals("f2", g_idx[-1] + 1, n)
    zeros = integers(16, *scales.shape) if zero_point else np.full(scales.shape, 8)
    outputs = [8 * word + j for word in range(n // 8) for j in (0, 2, 4, 6, 1, 3, 5, 7)]
    settings = {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": group}
    parts = {
        "qweight": streams(codes[:, outputs], 4),
        "qzeros": streams(zeros[:, outputs], 4),
        "scales": scales,
    }
    want = wide(scales)[g_idx] * (codes - zeros[g_idx])
    return Sample("awq", settings | {"zero_point": zero_point}, parts, want.T)


def bnb4(format="nf4", shape=(6, 128), block=64, *, nested=None, storage="uint8", **changes):
    size = int(np.prod(shape))
    codes, table = integers(16, size + size % 2), reals("f4", 16, low=-1)
    scales = reals("f4", count := -(-size // block))
    state = {"quant_type": format, "blocksize": block, "dtype": "bfloat16", "shape": shape}
    data = (16 * codes[::2] + codes[1::2]).astype(np.uint8).view(storage)[:, None]
    parts = {"weight": data, "weight.quant_map": table, "weight.absmax": scales}
    if nested:
        inner, outer, levels = integers(256, count), reals("f4", -(-count // nested)), reals("f4", 256)
        scales = wide(levels)[inner] * outer[np.arange(count) // nested] + 0.25
        state |= {"nested_blocksize": nested, "nested_offset": 0.25}
        parts |= {"weight.absmax": inner.astype(np.uint8), "weight.nested_absmax": outer}
        parts |= {"weight.nested_quant_map": levels}
    parts[f"weight.quant_state.bitsandbytes__{format}"] = text(json.dumps(state | changes))
    settings = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_storage": storage}
    want = wide(table)[codes[:size]] * scales[np.arange(size) // block]
    return Sample(format, settings, parts, want.reshape(shape))


def bnb8(shape=(5, 70)):
    codes, maxima = (integers(256, *shape) - 128).astype(np.int8), reals("f4", shape[0])
    parts = {"weight": codes, "SCB": maxima, "weight_format": np.uint8(0)}
    settings = {"quant_method": "bitsandbytes", "load_in_8bit": True}
    return Sample("int8", settings, parts, wide(codes) * maxima[:, None] / 127)


def compressed(format, **weights):
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}


def _strategy(tile, shape):
    if tile == shape[-2:]:
        return {"strategy": "tensor"}
    if tile == (1, shape[-1]):
        return {"strategy": "channel"}
    return (
        {"strategy": "group", "group_size": tile[1]}
        if tile[0] == 1
        else {"strategy": "block", "block_structure": tile}
    )


def ct_integers(bits=4, tile=(1, 32), shape=(13, 96), *, symmetric=True, index=None, packed=True):
    half = 2 ** (bits - 1)
    codes, scales = integers(2 * half, *shape), reals(BF16, *grid(tile, shape))
    zeros = np.full(scales.shape, half) if symmetric else integers(2 * half, *scales.shape)
    weights = {"type": "int", "num_bits": bits, "symmetric": symmetric, **_strategy(tile, shape)}
    parts = {"weight_scale": scales}
    if packed:
        parts |= {"weight_packed": streams(codes, bits), "weight_shape": np.array(shape)}
    else:
        parts["weight"] = (codes - half).astype(np.int8)
    if not symmetric:
        in_words = packed and tile[0] == 1
        parts["weight_zero_point"] = streams(zeros.T, bits).T if in_words else (zeros - half).astype(np.int8)
    if index is None:
        want = tiled(scales, tile, shape) * (codes - tiled(zeros, tile, shape))
    else:
        want = wide(scales)[:, index] * (codes - zeros[:, index])
        parts["weight_g_idx"], weights["actorder"] = index.astype("<i4"), "group"
    settings = compressed("pack-quantized" if packed else "int-quantized", **weights)
    return Sample(f"int{bits if packed else 8}", settings, parts, want)


def ct_fp8(tile=(4, 32), shape=(10, 70), format="float-quantized"):
    codes, scales = float8s(*shape), reals(BF16, *grid(tile, shape))
    settings = compressed(format, type="float", num_bits=8, **_strategy(tile, shape))
    parts = {"weight": codes, "weight_scale": scales.reshape(1) if scales.size == 1 else scales}
    return Sample("fp8", settings, parts, wide(codes) * tiled(scales, tile, shape))


def _small_floats(format, shape):
    """The bytes of the codes and of the scales, and the values."""
    tile = (1, 16 if format == "nvfp4" else 32)
    scales = (integers(20, *grid(tile, shape)) + (50 if format == "nvfp4" else 115)).astype(np.uint8)
    factors = tiled(scales.view(E4M3) if format == "nvfp4" else 2 ** (wide(scales) - 127), tile, shape)
    if format == "mxfp8":
        return float8s(*shape).view(np.uint8), scales, wide(float8s(*shape)) * factors
    return streams(integers(16, *shape), 4, "u1"), scales, E2M1[integers(16, *shape)] * factors


def ct_small_floats(format="nvfp4", shape=(5, 96)):
    codes, scales, want = _small_floats(format, shape)
    weights = {"type": "float", "num_bits": int(format[-1]), "strategy": "group", "group_size": 32}
    parts = {"weight_packed": codes, "weight_scale": scales}
    if format == "mxfp8":
        parts = {"weight": codes.view(E4M3), "weight_scale": scales}
    if format == "nvfp4":
        weights |= {"strategy": "tensor_group", "group_size": 16}
        parts |= {"weight_scale": scales.view(E4M3), "weight_global_scale": np.float32([300])}
        want = want / 300
    name = f"{format}-quantized" if format == "mxfp8" else f"{format}-pack-quantized"
    return Sample(format, compressed(name, **weights), parts, want)


def fp8(tile=(4, 32), shape=(10, 70), *, part="weight_scale_inv", stored=None, exponents=False):
    """`stored` is the shape of scales that are not declared as blocks."""
    codes, scales = float8s(*shape), reals("f4", *grid(tile, shape))
    if exponents:
        scales = scales.astype(ml_dtypes.float8_e8m0fnu)
    settings = {"quant_method": "fp8", "weight_block_size": tile if stored is None else None}
    parts = {"weight": codes, part: scales if stored is None else scales.reshape(stored)}
    return Sample("fp8", settings, parts, wide(codes) * tiled(scales, tile, shape))


def mlx(bits=4, group=32, shape=(5, 96), dtype="f2"):
    codes, tile = integers(2**bits, *shape), (1, group)
    scales, biases = (
        reals(dtype, *grid(tile, shape), low=-1),
        reals(dtype, *grid(tile, shape), low=-8, high=8),
    )
    parts = {"weight": streams(codes, bits, "<u4"), "scales": scales, "biases": biases}
    want = tiled(scales, tile, shape) * codes + tiled(biases, tile, shape)
    return Sample("mlx", {"bits": bits, "group_size": group}, parts, want)


def mlx_small_floats(mode="mxfp4", shape=(5, 96)):
    codes, scales, want = _small_floats(mode, shape)
    settings = {"mode": mode, "bits": int(mode[-1]), "group_size": 16 if mode == "nvfp4" else 32}
    return Sample(mode, settings, {"weight": codes.view("<u4"), "scales": scales}, want)


def hqq(bits=4, group=32, shape=(8, 96), *, as_float=False):
    count, width = shape[0] * shape[1] // group, 8 if bits > 4 else bits
    fields = 10 if bits == 3 else 8 // width
    codes = integers(2**bits, count, group)
    scales, zeros = reals("f2", count, 1), reals("f2", count, 1, high=2**bits)
    items = 0
    for run in np.split(np.pad(codes, ((0, -count % fields), (0, 0))), fields):
        items = items * 2**width + run
    items = items.astype("<i4" if bits == 3 else "u1")
    numbers = {"nbits": bits, "group_size": group, "axis": 1}
    parts = {"W_q": items.view("f2") if as_float else items, "scale": scales, "zero": zeros}
    parts |= {name: np.int32(value) for name, value in numbers.items()}
    parts |= {"shape": np.array(shape), "view_as_float": np.uint8(as_float)}
    parts |= {
        "packing": text("3bit_32" if bits == 3 else f"{width}bit_u8"),
        "compute_dtype": text("torch.float16"),
    }
    return Sample("hqq", {"quant_method": "hqq"}, parts, ((codes - wide(zeros)) * scales).reshape(shape))


def assert_values(q, want):
    assert isinstance(q, ao.QuantizedArray)
    assert q.shape == want.shape
    np.testing.assert_allclose(
        ao.dequantize(q, dtype=np.float32), want, rtol=0, atol=1e-6 * np.abs(want).max()
    )
