"""The CuPy adapter: CUDA kernels on CuPy's arrays."""

from arrayops_cupy.adapter import CupyAdapter

ADAPTER = CupyAdapter()

__all__ = ["ADAPTER"]
