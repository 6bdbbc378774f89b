"""A GPU made of host memory: the driver and cuBLAS in Python, and the kernels in Triton's interpreter.

As a pytest plugin, it gives NumPy two more modes in the conformance suite. `numpy:interpreted` runs the CUDA
programs through the same native launcher as CuPy and JAX. `numpy:compiled` only compiles them. Triton
chooses between interpreting and compiling on import, so a process can have only one of them.
"""

import ctypes
import os
from contextlib import ExitStack, contextmanager
from itertools import count
from types import SimpleNamespace
from unittest import mock

import ml_dtypes
import numpy as np

from arrayops._dispatch import forget_plans
from arrayops.extend import Matmul, check_indices, first_kernel
from arrayops_conformance.modes import HIDING, MODES
from arrayops_kernels.cuda import Card, kernels_for
from arrayops_kernels.cuda.program import Fixed, Integer, Launch, Pointer, leaves
from arrayops_numpy import ADAPTER

CARDS = {
    80: Card(80, 108, 163 << 10),
    89: Card(89, 128, 99 << 10),
    90: Card(90, 132, 227 << 10),
    120: Card(120, 170, 99 << 10),
}
SMALL = Card(90, 4, 227 << 10)  # Few multiprocessors, so that plans for large arrays start small.
_POISON = 0xFF  # NaN in any float, and -1 in any integer.
_GUARD = 64


def _dtype(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def _word(address, i=0):
    return ctypes.c_int64.from_address(address + 8 * i).value


# The instructions that the kernels write by hand, as the PTX manual defines them.


def _prmt(low, high, selector):
    both = low.view(np.uint32).astype(np.uint64) | high.view(np.uint32).astype(np.uint64) << 32
    picked = (both >> (8 * (selector >> 4 * i & 7)).astype(np.uint64) & 255 for i in range(4))
    picked = (np.where(selector >> 4 * i & 8, (byte >> 7) * 255, byte) for i, byte in enumerate(picked))
    return sum(byte << np.uint64(8 * i) for i, byte in enumerate(picked)).astype(np.uint32).view(np.int32)


def _fma(dtype):
    def fma(*words):
        a, b, c = (np.ascontiguousarray(word).view(dtype).astype(np.float64) for word in words)
        return (a * b + c).astype(dtype).view(np.int32)

    return fma


_INSTRUCTIONS = {
    "prmt.b32": _prmt,
    "lop3.b32 $0, $1, $2, $3, 0xEA": lambda x, mask, other: x & mask | other,
    "%lanemask_eq": lambda word: word,
    "and.b32": lambda x, mask: (x.view(np.int16) & mask).view(x.dtype),
    "fma.rn.f16x2": _fma(np.float16),
    "fma.rn.bf16x2": _fma(ml_dtypes.bfloat16),
    "cvt.rn.f16x2": lambda x: np.repeat(x.astype(np.float16), 2, -1).view(np.int32),
    "cvt.rn.bf16x2": lambda x: np.repeat(x.astype(ml_dtypes.bfloat16), 2, -1).view(np.int32),
    "cp.async.bulk.prefetch": lambda address, size: size * 0,
    "griddepcontrol": lambda: np.zeros(1, np.int32),
    "wgmma.wait_group": lambda: np.zeros(1, np.int32),
}


def _teach_interpreter(stack):
    """It lacks inline PTX, bfloat16 and a fused `fma`, and forgets that a comparison is boolean."""
    import triton.language as tl
    from triton.runtime import interpreter

    builder, np_dtype = interpreter.InterpreterBuilder, interpreter._get_np_dtype
    plain_binary = builder.binary_op

    def inline_asm(self, text, constraints, values, types, pure, pack):
        (instruction,) = (f for name, f in _INSTRUCTIONS.items() if name in text)
        kind = values[0].dtype.scalar if pack > 1 else tl.int32
        result = interpreter.TensorHandle(instruction(*(value.data for value in values)), kind)
        return SimpleNamespace(get_result=lambda _: result)

    def real(x):
        return x.data.view(ml_dtypes.bfloat16) if x.dtype.scalar.is_bf16() else x.data

    def cast(self, source, target, *_):
        dtype = ml_dtypes.bfloat16 if target.scalar.is_bf16() else np_dtype(target)
        return interpreter.TensorHandle(real(source).astype(dtype).view(np_dtype(target)), target.scalar)

    def dot(self, a, b, total, *_):
        wide = total.data.dtype
        return interpreter.TensorHandle(
            real(a).astype(wide) @ real(b).astype(wide) + total.data, total.dtype.scalar
        )

    def binary(self, a, b, op):
        result = op(a.data, b.data)
        return (
            interpreter.TensorHandle(result, tl.int1)
            if result.dtype == bool
            else plain_binary(self, a, b, op)
        )

    def fma(self, a, b, c):
        return interpreter.TensorHandle(
            (a.data.astype(float) * b.data + c.data).astype(c.data.dtype), c.dtype.scalar
        )

    patches = {"create_inline_asm": inline_asm, "cast_impl": cast, "create_fp_to_fp": cast, "create_dot": dot}
    stack.enter_context(mock.patch.multiple(builder, create_fma=fma, binary_op=binary, **patches))
    stack.enter_context(mock.patch.object(interpreter, "_implicit_cvt", lambda x: x))  # Constants stay so.
    # It patches the language again for each call of a function from a kernel, which takes most of its time.
    stack.callback(interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core})).restore)
    stack.enter_context(
        mock.patch.object(
            interpreter.InterpretedFunction, "__call__", lambda self, *a, **k: self.rewrite()(*a, **k)
        )
    )


def _interpret(launch, programs, words):
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    from arrayops_kernels.cuda.compiler import type_name

    def argument(tree):
        if isinstance(tree, tuple):
            return getattr(type(tree), "_make", tuple)(map(argument, tree))
        ((_, leaf),) = leaves(tree)
        if isinstance(leaf, Fixed):
            return leaf.value
        word, pointer = next(words), isinstance(leaf, Pointer)
        assert (
            word % (leaf.multiple if isinstance(leaf, Integer) else 16 if pointer and leaf.aligned else 1)
            == 0
        )
        kind = tl.str_to_ty("*" * pointer + type_name(leaf.dtype), None)
        data = np.array([word], np.int64).view(np.uint64 if pointer else leaf.dtype)[:1]
        return tl.tensor(TensorHandle(data, kind), kind)

    with np.errstate(all="ignore"):
        launch.function[(programs,)](*map(argument, launch.ordered))


class Machine:
    """Stands in for both libraries. An error in a callback comes out as a status, and is kept in `errors`."""

    def __init__(self):
        self.objects, self.errors, self.launched, self._numbers = {}, [], [], count(1)
        self._callbacks = {
            "cuLaunchKernelEx": self._callback(self._launch, 3),
            "cublasLtMatmul": self._callback(self._gemm, 16),
            "nothing": self._callback(lambda: None, 0),
        }

    def _callback(self, function, arguments):
        def guarded(*words):
            try:
                function(*words)
            except BaseException as error:
                self.errors.append(error)
                return 1
            return 0

        return ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * arguments)(guarded)

    def keep(self, thing):
        self.objects[number := next(self._numbers)] = thing
        return number

    def address(self, name):
        return ctypes.cast(self._callbacks.get(name, self._callbacks["nothing"]), ctypes.c_void_p).value

    def get(self, name, *arguments):
        return self.keep({"made": arguments})

    def __call__(self, name, *arguments):
        if name.endswith("SetAttribute"):
            self.objects[arguments[0]][arguments[1]] = arguments[2]._obj.value
        elif name.endswith("Heuristic"):
            arguments[-1]._obj.value = 1

    def _launch(self, config, function, parameters):
        launch = self.objects[function]
        self.launched.append(getattr(launch.arguments.get("MULTIPLY"), "__name__", launch.function.__name__))
        _interpret(launch, _word(config) & 0xFFFFFFFF, (_word(_word(parameters, i)) for i in count()))

    def _matrices(self, address, layout):
        """Column-major. Attributes 5 and 6 are the batch's size and stride."""
        layout = self.objects[layout]
        code, rows, columns, pitch = layout["made"]
        dtype = _dtype({0: "float32", 2: "float16", 14: "bfloat16"}[code])
        assert pitch >= rows
        assert address % 16 == pitch * dtype.itemsize % 16 == 0
        size = (layout[5] - 1) * layout[6] + (columns - 1) * pitch + rows
        memory = (ctypes.c_char * (size * dtype.itemsize)).from_address(address)
        return np.ndarray(
            (layout[5], rows, columns), dtype, memory, 0, dtype.itemsize * np.array([layout[6], 1, pitch])
        )

    def _gemm(self, handle, product, alpha, a, a_layout, b, b_layout, beta, c, c_layout, d, d_layout, *_):
        self.launched.append("cublas")
        assert [ctypes.c_float.from_address(x).value for x in (alpha, beta)] == [1, 0]
        a, b = (self._matrices(*pair).astype(np.float32) for pair in ((a, a_layout), (b, b_layout)))
        with np.errstate(all="ignore"):
            turned = self.objects[product]
            self._matrices(d, d_layout)[...] = (a.mT if turned[3] else a) @ (b.mT if turned[4] else b)


def _guarded(size):
    """Poisoned bytes, and a check that those around them are as they were."""
    memory = np.full(size + 3 * _GUARD, _POISON, np.uint8)
    start = _GUARD + -memory.ctypes.data % _GUARD
    return memory[start : start + size], lambda: (
        np.delete(memory, np.s_[start : start + size]) == _POISON
    ).all()


def _binder(machine, card):
    from arrayops_kernels.cuda.calling import caller
    from arrayops_kernels.cuda.linking import Linked

    def bind(problem, recipe, like):
        program = recipe(card)
        launch = caller(Linked(program, 0), program.views)

        def call(*inputs):
            if isinstance(problem, Matmul) and problem.index and problem.index.number:
                check_indices(inputs[-1], problem.weight[0].shape[0])
            sizes = [int(np.prod(v.shape)) * _dtype(v.dtype).itemsize for v in problem.outputs]
            blocks, checks = zip(*map(_guarded, (*sizes, program.scratch)), strict=True)
            words = [
                x if v.number else x.ctypes.data for x, v in zip(inputs, problem.inputs, strict=True) if v
            ]
            try:
                launch(0, *words, *(block.ctypes.data for block in blocks))
            finally:
                if machine.errors:
                    raise machine.errors.pop()
            assert all(check() for check in checks)
            pairs = zip(problem.outputs, blocks, strict=False)
            results = [np.ndarray(v.shape, _dtype(v.dtype), block, 0, v.strides) for v, block in pairs]
            return results[0] if len(results) == 1 else tuple(results)

        return call

    return bind


def _splice(target, source, starts):
    places = list(zip(starts, source.shape, target.shape, strict=True))
    if all(0 <= start <= size - n for start, n, size in places):
        target[tuple(slice(int(start), int(start) + n) for start, n, _ in places)] = source
    return target


def _readable(x, readable=ADAPTER.readable):
    """A GPU's arrays are aligned to their elements."""
    return readable(x) if x.flags.aligned else readable(x).copy()


@contextmanager
def _numpy_with(**hooks):
    forget_plans()
    hooks |= {
        "is_aligned": lambda x: x.ctypes.data % 16 == 0,
        "signature": lambda x: (type(x), x.shape, x.dtype, x.strides, np.asarray(x).ctypes.data % 16),
        "shortcut": lambda _: None,
        "readable": _readable,
    }
    with mock.patch.multiple(ADAPTER, **hooks):
        yield
    forget_plans()


@contextmanager
def interpreted(card=SMALL):
    """NumPy's arrays stand for a GPU's, whose values ops do not look at. It gives the launches' names."""
    assert os.environ["TRITON_INTERPRET"] == "1"
    from arrayops_kernels.cuda import blas, driver, kernels, linking

    machine = Machine()
    with ExitStack() as stack:
        _teach_interpreter(stack)
        for module, name in ((driver, "driver"), (linking, "driver"), (blas, "library")):
            stack.enter_context(mock.patch.object(module, name, return_value=machine))
        binary = lambda launch, _: SimpleNamespace(cubin=launch, name="", threads=32, shared=0, parameters=99)  # noqa: E731
        stack.enter_context(
            mock.patch.multiple(linking, compiled=binary, loaded=lambda launch, *_: machine.keep(launch))
        )
        stack.enter_context(mock.patch.object(kernels, "compiled", binary))
        hooks = {"kernels": lambda _: kernels_for(card), "known": lambda x, wait=False: x if wait else None}
        stack.enter_context(_numpy_with(bind=_binder(machine, card), splice=_splice, **hooks))
        yield machine.launched


def binaries_of(problem, card):
    """The compiled kernels of the problem's program, or None if it has no program."""
    from arrayops_kernels.cuda.compiler import compiled

    if kernel := first_kernel(kernels_for(card), problem):
        steps = kernel.build(problem)(card).steps
        binaries = [compiled(step, card.architecture) for step in steps if isinstance(step, Launch)]
        assert all(binary.shared <= card.shared for binary in binaries)
        return binaries
    return None


@contextmanager
def compiled(cards=(CARDS[90],), run=True):
    """Each problem's CUDA program is compiled, and the CPU's may `run`. It gives each program's binaries."""
    programs = []

    def first(kernels, problem):
        programs.extend(found for card in cards if (found := binaries_of(problem, card)) is not None)
        return first_kernel(kernels, problem) if run else SimpleNamespace(build=lambda _: None)

    hooks = {} if run else {"bind": lambda *_: lambda *_: None}
    with _numpy_with(**hooks), mock.patch("arrayops._problems.first_kernel", first):
        yield programs


MODES.update(interpreted=interpreted, compiled=compiled)
HIDING.add("interpreted")
