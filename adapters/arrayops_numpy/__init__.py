"""The NumPy adapter: CPU kernels on NumPy's arrays."""

from arrayops_numpy.adapter import NumpyAdapter

ADAPTER = NumpyAdapter()

__all__ = ["ADAPTER"]
