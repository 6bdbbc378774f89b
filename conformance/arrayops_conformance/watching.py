"""Seeing which of an adapter's kernels run, and putting one of them first."""

import copy
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial, wraps
from importlib.metadata import entry_points
from unittest import mock

import array_api_compat

import arrayops as ao
from arrayops_conformance.oracles import ORACLES

PORTABLE = "portable"
PLANNED = ("matmul", *ORACLES, "multiply", "lookup", "exp_sum", "dequantize", "take")
OPS = (*PLANNED, "quantize", "pack", "from_bytes")


def library(xp):
    return xp.__name__.removeprefix("array_api_compat.").partition(".")[0]


@cache
def adapter_for(xp):
    points = entry_points(group="arrayops.adapters", name=library(xp))
    return next((point.load() for point in points), None)


def forget_plans():
    ao.set_num_threads(ao.get_num_threads())


@cache
def _kernels_of(op, xp):
    """An op may also call others, whose kernels are not its own."""
    if op in PLANNED:
        return set(ao.kernels(getattr(ao, op), xp=xp))
    return set(ao.kernels(xp=xp)).difference(*(_kernels_of(other, xp) for other in PLANNED))


class Watcher:
    """One serves a whole session, since the launches that it has wrapped stay in arrayops' cache.

    Attributes:
        launched: The names of the kernels that ran.
        passed_over: Those that accepted a problem which another solved.
        calls: Each op, dtype and the kernel that it ran on.
    """

    def __init__(self):
        self.launched, self.passed_over, self.calls = [], set(), set()
        self._xp, self._inside = None, False

    def noting_calls(self):
        """A context for the whole session, in which each op fills in `calls`."""
        return mock.patch.multiple(ao, **{op: self._noting(op) for op in OPS})

    @contextmanager
    def watching(self, xp, first=None):
        """The kernel named `first` solves every problem that it accepts."""
        self.launched, self.passed_over, self.calls, self._xp = [], set(), set(), xp
        with ExitStack() as stack:
            stack.callback(setattr, self, "_xp", None)
            if adapter := adapter_for(xp):
                kernels = partial(self._kernels, copy.copy(adapter).choices, first)
                bind = partial(self._bind, adapter.bind)
                stack.enter_context(mock.patch.multiple(adapter, kernels=kernels, choices=kernels, bind=bind))
            if first:
                forget_plans()
                stack.callback(forget_plans)
            yield

    def _kernels(self, choices, first, like):
        kernels = sorted(choices(like), key=lambda kernel: kernel.name != first)

        def build(kernel, problem):
            able = {k.name for k in kernels if isinstance(problem, k.solves) and k.refusal(problem) is None}
            return kernel.build(problem), kernel.name, able - {kernel.name}

        return [replace(kernel, build=partial(build, kernel)) for kernel in kernels]

    def _bind(self, bind, problem, built, like):
        program, name, others = built
        launch = bind(problem, program, like)

        def watched(*inputs):
            self.launched.append(name)
            self.passed_over |= others
            return launch(*inputs)

        return watched

    def _noting(self, op):
        function = getattr(ao, op)

        @wraps(function)
        def call(*args, **options):
            xp = self._xp
            if self._inside or xp is None:
                return function(*args, **options)
            before, self._inside = len(self.launched), True
            try:
                result = function(*args, **options)
            finally:
                self._inside = False
            if cell := _cell(op, xp, args):
                ran = set(self.launched[before:]).intersection(_kernels_of(op, xp))
                self.calls |= {(*cell, name) for name in ran or [PORTABLE]}
            return result

        return call


def _cell(op, xp, args):
    """The table's row and column, unless the call is on empty arrays or another library's."""
    quantized = [x for x in args if isinstance(x, ao.QuantizedArray)]
    dense = [x for x in args if getattr(x, "ndim", 0) and not isinstance(x, ao.QuantizedArray | memoryview)]
    owners = [*dense, *(q.buffers[0] for q in quantized)]
    if not owners or any(0 in x.shape for x in (*dense, *quantized)):
        return None
    if any(library(array_api_compat.array_namespace(x)) != library(xp) for x in owners):
        return None
    dtype = (
        dense[0] if dense and op == "matmul" else args[0] if hasattr(args[0], "dtype") else owners[0]
    ).dtype
    name = getattr(dtype, "name", None) or getattr(dtype, "__name__", None) or str(dtype).rpartition(".")[2]
    return f"{op}, quantized" if quantized and op in ("matmul", "take", "dequantize") else op, name
