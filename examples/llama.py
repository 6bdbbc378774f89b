"""A Llama decoder with a KV cache, written once on arrayops and the Array API.

For a single token, most ops cost no more than the call itself, so a layer makes as few calls as it can.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import arrayops as ao

Array: TypeAlias = Any
Namespace: TypeAlias = Any
Projection: TypeAlias = Callable[[Array], Array]

STEP = 32  # Attention reads the cache in whole steps, so that its shapes seldom change.


def _whole_steps(length: int) -> int:
    return length + -length % STEP


@dataclass(frozen=True)
class Config:
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    eps: float
    frequencies: tuple[float, ...]  # Radians a position, for each pair of a head's channels.
    adjacent_pairs: bool  # Whether channel 2i pairs with 2i + 1, or else i with i + head_dim / 2.


@dataclass(frozen=True)
class Linear:
    weight: Array  # (in, out), dense or quantized
    bias: Array | None
    precision: str

    def __call__(self, x: Array, residual: Array | None = None) -> Array:
        bias = self.bias
        if residual is not None:
            bias = residual if bias is None else residual + bias
        return ao.matmul(x, self.weight, bias=bias, precision=self.precision)


@dataclass(frozen=True)
class Layer:
    attention_norm: Array
    qkv: Projection  # Queries, keys and values, side by side.
    output: Linear
    mlp_norm: Array
    gate_up: Projection
    down: Linear


class Past(NamedTuple):
    """One layer's keys and values, each (kv_heads, capacity, head_dim)."""

    keys: Array
    values: Array


class Cache(NamedTuple):
    layers: tuple[Past, ...]
    length: int


class Rotary:
    """Rotary embedding: `x * cos + turned(x) * sin`, where each pair of channels turns by a right angle."""

    def __init__(self, xp: Namespace, config: Config) -> None:
        size, half = config.head_dim, config.head_dim // 2
        frequencies = [0.0] * size
        quarter_turn = [[0.0] * size for _ in range(size)]
        for pair, frequency in enumerate(config.frequencies):
            i, j = (2 * pair, 2 * pair + 1) if config.adjacent_pairs else (pair, pair + half)
            frequencies[i] = frequencies[j] = frequency
            quarter_turn[i][j], quarter_turn[j][i] = 1.0, -1.0
        self.xp = xp
        self.frequencies = xp.asarray(frequencies, dtype=xp.float32)
        self.quarter_turn = ao.pack(xp.asarray(quarter_turn, dtype=xp.float32))

    def at(self, positions: Array) -> Projection:
        """A function that rotates (tokens, heads, head_dim)."""
        xp = self.xp
        angles = xp.astype(positions, xp.float32)[:, None, None] * self.frequencies
        cos, sin = xp.cos(angles), xp.sin(angles)
        return lambda x: ao.matmul(ao.multiply(x, sin), self.quarter_turn, bias=ao.multiply(x, cos))


@dataclass(frozen=True)
class Llama:
    xp: Namespace
    config: Config
    rotary: Rotary
    embedding: Array  # (vocabulary, width)
    layers: tuple[Layer, ...]
    norm: Array
    head: Linear

    def empty_cache(self, capacity: int) -> Cache:
        xp, shape = self.xp, (self.config.kv_heads, _whole_steps(capacity), self.config.head_dim)
        layers = (
            Past(xp.zeros(shape, dtype=xp.float32), xp.zeros(shape, dtype=xp.float32)) for _ in self.layers
        )
        return Cache(tuple(layers), 0)

    def __call__(self, tokens: Sequence[int], cache: Cache) -> tuple[Array, Cache]:
        """The logits of the token after `tokens`, and the cache to use in place of the one given."""
        xp, config = self.xp, self.config
        start, stop = cache.length, cache.length + len(tokens)
        positions = xp.arange(start, stop)
        rotate = self.rotary.at(positions)
        seen = xp.arange(_whole_steps(stop))
        visible = xp.tile(positions, (config.heads // config.kv_heads,))[:, None] >= seen

        x = ao.take(self.embedding, xp.asarray(tokens), axis=0)
        pasts = []
        for layer, past in zip(self.layers, cache.layers, strict=True):
            qkv = layer.qkv(ao.rms_norm(x, layer.attention_norm, eps=config.eps))
            attended, past = self._attend(qkv, past, start, rotate, visible)
            pasts.append(past)
            x = layer.output(attended, residual=x)

            gate_up = layer.gate_up(ao.rms_norm(x, layer.mlp_norm, eps=config.eps))
            half = gate_up.shape[1] // 2
            x = layer.down(ao.multiply(ao.silu(gate_up[:, :half]), gate_up[:, half:]), residual=x)

        return self.head(ao.rms_norm(x[-1, :], self.norm, eps=config.eps)), Cache(tuple(pasts), stop)

    def _attend(
        self, qkv: Array, past: Past, start: int, rotate: Projection, visible: Array
    ) -> tuple[Array, Past]:
        xp, count = self.xp, qkv.shape[0]
        heads, kv_heads, size = self.config.heads, self.config.kv_heads, self.config.head_dim
        stop = visible.shape[1]

        qkv = xp.reshape(qkv, (count, -1, size))
        qk = xp.permute_dims(rotate(qkv[:, :-kv_heads, :]), (1, 0, 2))
        v = xp.permute_dims(qkv[:, -kv_heads:, :], (1, 0, 2))
        keys = ao.assign(past.keys, qk[heads:, ...], start=start, axis=1)
        values = ao.assign(past.values, v, start=start, axis=1)

        # The query heads that share a key head become the rows of one matrix, so no key is repeated.
        q = xp.reshape(qk[:heads, ...], (kv_heads, -1, size))
        scores = ao.matmul(q, keys[:, :stop, :].mT, scale=size**-0.5)
        attended = ao.matmul(ao.softmax(scores, where=visible), values[:, :stop, :])
        if count > 1:
            attended = xp.permute_dims(xp.reshape(attended, (heads, count, size)), (1, 0, 2))
        return xp.reshape(attended, (count, -1)), Past(keys, values)
