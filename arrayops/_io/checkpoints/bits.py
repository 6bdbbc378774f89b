"""Moving packed codes about, in NumPy.

A stream is a run of items read as one little-endian bit string, so its first code is in the lowest bits.
NumPy's arithmetic on contiguous integers is several times faster than its strided copies of bytes. So these
functions shift and mask whole rows, a slab at a time, and transpose only 32-bit words.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Words = NDArray[np.uint32]

_SLAB = 1 << 18  # Bytes that fit an L2 cache with their temporaries.
_LINE = 16  # Words in a cache line.


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def slabs(count: int, item_bytes: int = 1, multiple: int = 1) -> Iterator[slice]:
    step = max(1, _SLAB // (item_bytes * multiple)) * multiple
    return (slice(start, start + step) for start in range(0, count, step))


def transposed(words: Words, out: Words | None = None) -> Words:
    out = np.empty(words.shape[::-1], np.uint32) if out is None else out
    for start in range(0, len(words), _LINE):
        out[:, start : start + _LINE] = words[start : start + _LINE].T
    return out


def exchange(words: Words) -> None:
    """Cut each word into `len(words)` fields, and swap field `i` of `words[j]` with field `j` of `words[i]`.

    That transposes squares of fields, in place, by rounds that each swap blocks twice as large as the last.
    `words` must be contiguous.
    """
    count = len(words)
    for distance in (1 << power for power in range(count.bit_length() - 1)):
        shift = 32 // count * distance
        first, second = words.reshape(count // distance // 2, 2, -1).swapaxes(0, 1)
        change = first >> shift
        change ^= second
        change &= 0xFFFFFFFF // ((1 << shift) + 1)  # Every other run of `shift` bits.
        second ^= change
        change <<= shift
        first ^= change


def reordered(rows: Words, bits: int, order: NDArray[np.intp], out: Words | None = None) -> Words:
    """Streams whose code `j` is code `order[j]` of each row. `out` may be `rows`.

    After an exchange, a word holds the same bits of several rows, so gathering words moves codes.
    """
    n, length = rows.shape
    width = math.gcd(bits, 32)
    count, each = 32 // width, bits // width  # Fields in a word, and in a code.
    sources = np.arange(length * count)
    sources[: len(order) * each] = (order[:, None] * each + np.arange(each)).reshape(-1)
    word, field = np.divmod(sources.reshape(length, count).T[:, None, :], count)
    depth = max(1, min(_SLAB // (4 * length * count), ceil_div(n, count)))
    index = np.ascontiguousarray((field * depth + np.arange(depth)[:, None]) * length + word)

    out = np.empty(rows.shape, np.uint32) if out is None else out
    before, after = np.zeros((2, count, depth, length), np.uint32)
    for start in range(0, n, count * depth):
        slab = rows[start : start + count * depth]
        before.reshape(-1, length)[: len(slab)] = slab
        exchange(before)
        before.take(index, out=after, mode="wrap")  # The default mode would copy `out`.
        exchange(after)
        out[start : start + len(slab)] = after.reshape(-1, length)[: len(slab)]
    return out


def column_codes(words: Words, bits: int) -> Bytes:
    """The codes of the stream down each column, a byte each. Zeros may follow them."""
    period = math.lcm(bits, 32)
    words = np.pad(words, ((0, -len(words) % (period // 32)), (0, 0)))
    words = words.reshape(-1, period // 32, words.shape[1])
    codes = np.empty((len(words), period // bits, words.shape[2]), np.uint8)
    for j in range(period // bits):
        word, shift = divmod(j * bits, 32)
        code = words[:, word] >> shift
        if shift + bits > 32:
            code |= words[:, word + 1] << 32 - shift
        codes[:, j] = code & (1 << bits) - 1
    return codes.reshape(-1, words.shape[2])


def packed(codes: Bytes, bits: int) -> Bytes:
    """The stream of a run of codes of 1 to 4 bits, or 8, that have a byte each. Zeros may follow it."""
    if bits == 8:
        return codes
    if bits == 1:
        return np.packbits(codes, bitorder="little")
    if short := -len(codes) % 8:
        codes = np.pad(codes, (0, short))
    pairs = _joined(codes.view(np.uint16), 8, bits).astype(np.uint8)
    if bits in (2, 4):
        return packed(pairs, 2 * bits)
    halves = _joined(pairs.view(np.uint16), 8, 2 * bits)
    triples = _joined(halves.view(np.uint32), 16, 4 * bits)
    out = np.empty(len(triples), [("low", np.uint16), ("high", np.uint8)])
    out["low"], out["high"] = triples, triples >> 16
    return out.view(np.uint8)


def _joined(pairs: NDArray[Any], half: int, bits: int) -> NDArray[Any]:
    """Close the gap between the fields of `bits` bits that begin each half of an item."""
    low = (1 << bits) - 1
    joined: NDArray[Any] = (pairs & low) | ((pairs >> half - bits) & (low << bits))
    return joined


def stream_as_rows(stream: Bytes, bits: int, shape: tuple[int, ...]) -> Bytes:
    """One stream of a whole array, cut so that each row begins at a byte."""
    rows, width = math.prod(shape[:-1]), shape[-1] * bits
    if width % 8 == 0:
        return stream[: rows * width // 8].reshape(*shape[:-1], -1)
    flat = np.unpackbits(stream, count=rows * width, bitorder="little")
    return np.packbits(flat.reshape(*shape[:-1], width), axis=-1, bitorder="little")
