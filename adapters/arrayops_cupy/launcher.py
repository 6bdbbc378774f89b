"""From CuPy's arrays to a launch. A call has microseconds, so all else is settled beforehand."""

from collections.abc import Callable
from functools import partial
from typing import Any

import cupy
import numpy as np

from arrayops.extend import Array, Call, Matmul, Problem, View, check_indices, numpy_dtype
from arrayops_cupy import graphs
from arrayops_kernels.cuda import Program
from arrayops_kernels.cuda.calling import caller
from arrayops_kernels.cuda.driver import context_of
from arrayops_kernels.cuda.linking import Linked


def _allocator(view: View) -> Callable[[], Array]:
    dtype = numpy_dtype(view.dtype)
    if view.strides == View.contiguous(view.shape, view.dtype).strides:
        return partial(cupy.ndarray, view.shape, dtype)
    order = sorted(range(len(view.shape)), key=lambda axis: -view.strides[axis])
    shape, axes = tuple(view.shape[axis] for axis in order), np.argsort(order).tolist()
    return lambda: cupy.ndarray(shape, dtype).transpose(axes)


def launcher(problem: Problem, program: Program, device: int) -> Call:
    launch, size = caller(Linked(program, context_of(device)), program.views), program.scratch
    given = [(i, view.number) for i, view in enumerate(problem.inputs) if view]
    first, *others = map(_allocator, problem.outputs)
    height = (
        problem.weight[0].shape[0]
        if isinstance(problem, Matmul) and problem.index and problem.index.number
        else 0
    )
    current_device, current_stream = cupy.cuda.runtime.getDevice, cupy.cuda.get_current_stream

    def call(*inputs: Any) -> Any:
        if current_device() != device:
            with cupy.cuda.Device(device):
                return call(*inputs)
        if height and not -height <= inputs[-1] < height:
            check_indices(inputs[-1], height)
        words = [inputs[i] if number else inputs[i].data.ptr for i, number in given]
        stream, result = current_stream(device).ptr, first()
        words.append(result.data.ptr)
        if others:
            result = result, *(allocate() for allocate in others)
            words += [out.data.ptr for out in result[1:]]
        if size:
            scratch = graphs.scratch(size, stream)
            launch(stream, *words, scratch.ptr)
        else:
            launch(stream, *words, 0)
        return result

    return call
