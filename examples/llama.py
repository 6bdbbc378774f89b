"""A Llama decoder with a KV cache, written once on arrayops and the Array API.

For a single token, most ops cost no more than the call itself, so a layer makes as few calls as it can.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import arrayops as ao
import backends

Array: TypeAlias = Any
Namespace: TypeAlias = Any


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


class Linear(NamedTuple):
    weight: Array  # (in, out), dense or quantized
    bias: Array | None
    factors: tuple[Array, Array] | None = None  # Of a low-rank adapter: (in, rank) and (rank, out).


class Layer(NamedTuple):
    """Projections whose results lie side by side are one `Linear`, unless their formats differ."""

    attention_norm: Array
    qkv: tuple[Linear, ...]
    output: Linear
    mlp_norm: Array
    gate_up: tuple[Linear, ...]
    down: Linear


class Weights(NamedTuple):
    embedding: Array  # (vocabulary, width)
    layers: tuple[Layer, ...]
    norm: Array
    head: Linear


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

    def at(self, positions: Array) -> Callable[[Array], Array]:
        """A function that rotates (tokens, heads, head_dim)."""
        xp = self.xp
        angles = xp.astype(positions, xp.float32)[:, None, None] * self.frequencies
        cos, sin = xp.cos(angles), xp.sin(angles)
        return lambda x: ao.matmul(ao.multiply(x, sin), self.quarter_turn, bias=ao.multiply(x, cos))


class Llama:
    def __init__(self, xp: Namespace, config: Config, weights: Weights, precision: str) -> None:
        self.xp, self.config, self.weights, self.precision = xp, config, weights, precision
        self._rotary = Rotary(xp, config)
        self._step, self._stride = backends.prepare(xp, self.forward, weights)

    def empty_cache(self, capacity: int) -> Cache:
        xp, config = self.xp, self.config
        shape = config.kv_heads, capacity + -capacity % backends.STRIDE, config.head_dim
        layers = (Past(*(xp.zeros(shape, dtype=xp.float32) for _ in "kv")) for _ in range(config.layers))
        return Cache(tuple(layers), 0)

    def __call__(self, tokens: Sequence[int], cache: Cache) -> tuple[Array, Cache]:
        """The logits of the token after `tokens`, and the cache to use in place of the one given."""
        stop = cache.length + len(tokens)
        span = min(stop + -stop % self._stride, cache.layers[0].keys.shape[1])
        logits, pasts = self._step(cache.layers, tokens, cache.length, span)
        return logits, Cache(pasts, stop)

    def forward(
        self,
        weights: Weights,
        pasts: Sequence[Past],
        tokens: Array,
        start: Array | int,
        span: int,
        wanted: int | slice = -1,
    ) -> tuple[Array, tuple[Past, ...]]:
        """The logits after the `wanted` tokens, and the new cache.

        Attention reads `span` places of the cache, so that its shapes change less often than `start`.
        """
        xp, config = self.xp, self.config
        positions = start + xp.arange(tokens.shape[0])
        rotate = self._rotary.at(positions)
        visible = xp.tile(positions, (config.heads // config.kv_heads,))[:, None] >= xp.arange(span)

        x = ao.take(weights.embedding, tokens, axis=0)
        updated = []
        for layer, past in zip(weights.layers, pasts, strict=True):
            qkv = self._side_by_side(layer.qkv, ao.rms_norm(x, layer.attention_norm, eps=config.eps))
            attended, past = self._attend(qkv, past, start, rotate, visible)
            updated.append(past)
            x = self._linear(layer.output, attended, residual=x)

            gate_up = self._side_by_side(layer.gate_up, ao.rms_norm(x, layer.mlp_norm, eps=config.eps))
            half = gate_up.shape[1] // 2
            x = self._linear(
                layer.down, ao.multiply(ao.silu(gate_up[:, :half]), gate_up[:, half:]), residual=x
            )

        logits = self._linear(weights.head, ao.rms_norm(x[wanted, :], weights.norm, eps=config.eps))
        return logits, tuple(updated)

    def _linear(self, linear: Linear, x: Array, residual: Array | None = None) -> Array:
        weight, bias, factors = linear
        if factors is not None:
            bias = ao.matmul(ao.matmul(x, factors[0]), factors[1], bias=bias)
        if residual is not None:
            bias = residual if bias is None else residual + bias
        return ao.matmul(x, weight, bias=bias, precision=self.precision)

    def _side_by_side(self, linears: Sequence[Linear], x: Array) -> Array:
        if len(linears) == 1:
            return self._linear(linears[0], x)
        return self.xp.concat([self._linear(linear, x) for linear in linears], axis=-1)

    def _attend(
        self, qkv: Array, past: Past, start: Array | int, rotate: Callable[[Array], Array], visible: Array
    ) -> tuple[Array, Past]:
        xp, count, span = self.xp, qkv.shape[0], visible.shape[1]
        heads, kv_heads, size = self.config.heads, self.config.kv_heads, self.config.head_dim

        qkv = xp.reshape(qkv, (count, -1, size))
        qk = xp.permute_dims(rotate(qkv[:, :-kv_heads, :]), (1, 0, 2))
        v = xp.permute_dims(qkv[:, -kv_heads:, :], (1, 0, 2))
        keys = ao.assign(past.keys, qk[heads:, ...], start=start, axis=1)
        values = ao.assign(past.values, v, start=start, axis=1)

        # The query heads that share a key head become the rows of one matrix, so no key is repeated.
        q = xp.reshape(qk[:heads, ...], (kv_heads, -1, size))
        scores = ao.matmul(q, keys[:, :span, :].mT, scale=size**-0.5)
        attended = ao.matmul(ao.softmax(scores, where=visible), values[:, :span, :])
        if count > 1:
            attended = xp.permute_dims(xp.reshape(attended, (heads, count, size)), (1, 0, 2))
        return xp.reshape(attended, (count, -1)), Past(keys, values)
