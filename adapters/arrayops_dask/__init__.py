"""The Dask adapter: ops run lazily, on each chunk."""

from arrayops_dask.adapter import DaskAdapter

ADAPTER = DaskAdapter()

__all__ = ["ADAPTER"]
