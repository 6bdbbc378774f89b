"""A program as a list of C calls, and the native code that makes them, for CuPy and for XLA alike.

A call is a block of words that starts with its arguments, and may hold the structs that those point to. The
native code copies the block to its stack, and adds to some words an address that only it knows.
"""

import struct
from typing import NamedTuple

from arrayops_kernels.cpu.program import Tables, word
from arrayops_kernels.cpu.staging import (
    I32,
    Value,
    Variable,
    Word,
    call,
    loop,
    read,
    select,
    stack,
    store,
    when,
    write,
)
from arrayops_kernels.cuda import blas
from arrayops_kernels.cuda.compiler import compiled
from arrayops_kernels.cuda.driver import driver, loaded, setting_up
from arrayops_kernels.cuda.program import Fixed, Gemm, Integer, Launch, Number, Pointer, Program, leaves

_ARGUMENTS = 16  # Those of `cublasLtMatmul`. A function that takes fewer ignores the rest.
_MOST_WORDS = 4096  # Two for each argument of a kernel, which has a few for each of up to 64 axes.
_STREAM, _BLOCK = -1, -2  # What a patch may add, besides a buffer's address.
_MAY_OVERLAP = [6, 1, *[0] * 7]  # A `CUlaunchAttribute`: programmatic stream serialization.
(_FLOAT_ONE,) = struct.unpack("I", struct.pack("f", 1.0))


class _Relative(NamedTuple):
    source: int
    offset: int = 0


class _Call(NamedTuple):
    function: Word
    words: Word
    length: Word
    patches: Word  # Pairs of a position and a source.
    patched: Word


class _Header(NamedTuple):
    context: Word
    current: Word
    push: Word
    pop: Word
    calls: Word
    length: Word


class _Block:
    def __init__(self) -> None:
        self.words: list[int | _Relative] = [0] * _ARGUMENTS

    def add(self, *words: int | _Relative) -> _Relative:
        """Where they will be."""
        self.words += words
        return _Relative(_BLOCK, 8 * (len(self.words) - len(words)))

    def call(self, tables: Tables, function: int, *arguments: int | _Relative) -> _Call:
        words = [*arguments, *self.words[len(arguments) :]]
        assert len(words) <= _MOST_WORDS
        patches = [(i, w.source) for i, w in enumerate(words) if isinstance(w, _Relative)]
        fixed = [w.offset if isinstance(w, _Relative) else w for w in words]
        return _Call(function, tables.add(fixed), len(words), tables.add(patches), len(patches))


def _word(leaf: Pointer | Number | Integer) -> int | _Relative:
    if isinstance(leaf, Integer):
        return leaf.value
    return _Relative(leaf.buffer, leaf.offset if isinstance(leaf, Pointer) else 0)


class Linked:
    """A program that is ready to `run` in one context.

    Attributes:
        address: What `run` takes. It lasts as long as this object.
    """

    def __init__(self, program: Program, context: int) -> None:
        self._tables, self._card, self._context = Tables(), program.card, context
        self._described: list[blas.Described] = []
        with setting_up(context):
            calls = [self._kernel(s) if isinstance(s, Launch) else self._gemm(s) for s in program.steps]
        switching = map(driver().address, ("cuCtxGetCurrent", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2"))
        self.address = self._tables.add([context, *switching, self._tables.add(calls), len(calls)])

    def _kernel(self, launch: Launch) -> _Call:
        binary, block = compiled(launch, self._card.architecture), _Block()
        assert launch.programs < 1 << 31
        values = [_word(leaf) for _, leaf in leaves(launch.ordered) if not isinstance(leaf, Fixed)]
        values += [0] * (binary.parameters - len(values))
        parameters = block.add(*map(block.add, values))
        sizes = struct.unpack(
            "4q", struct.pack("8I", launch.programs, 1, 1, binary.threads, 1, 1, binary.shared, 0)
        )
        config = block.add(
            *sizes, _Relative(_STREAM), self._tables.add(_MAY_OVERLAP), int(self._card.overlaps)
        )
        function = loaded(binary.cubin, binary.name, binary.shared, self._context)
        return block.call(self._tables, driver().address("cuLaunchKernelEx"), config, function, parameters, 0)

    def _gemm(self, gemm: Gemm) -> _Call:
        described, one, zero = (
            blas.Described(gemm, self._context),
            self._tables.add([_FLOAT_ONE]),
            self._tables.add([0]),
        )
        self._described.append(described)
        a, b, out = (
            (_word(matrices.pointer), layout)
            for matrices, layout in zip((*described.factors, gemm.out), described.layouts, strict=True)
        )
        front = described.handle, described.product, one, *a, *b, zero, *out, *out, described.algorithm
        back = _word(gemm.workspace), described.workspace, _Relative(_STREAM)
        return _Block().call(self._tables, blas.library().address("cublasLtMatmul"), *front, *back)


def run(linked: Value, buffers: Value, stream: Value) -> Value:
    """The status of the first call that fails, or 0. `buffers` has the inputs, outputs and scratch."""
    header, block, current, status = (
        read(_Header, linked),
        stack(8 * _MOST_WORDS),
        write([0]),
        Variable(I32(0)),
    )
    call(header.current, current)
    elsewhere = word(current, 0) != header.context
    with when(elsewhere):
        status.value = call(header.push, header.context, result=I32)
    pushed = elsewhere & (status.value == 0)
    for i in loop(0, header.length):
        with when(status.value == 0):
            step = read(_Call, header.calls + 8 * len(_Call._fields) * i)
            for j in loop(0, step.length):
                store(word(step.words, j), block, 8 * j)
            for j in loop(0, step.patched):
                at, source = word(step.patches, 2 * j), word(step.patches, 2 * j + 1)
                added = select(source == _STREAM, stream, word(buffers, select(source < 0, 0, source)))
                store(word(block, at) + select(source == _BLOCK, block, added), block, 8 * at)
            status.value = call(step.function, *(word(block, j) for j in range(_ARGUMENTS)), result=I32)
    with when(pushed):
        call(header.pop, current)
    return status.value.astype(linked.type)
