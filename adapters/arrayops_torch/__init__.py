"""The PyTorch adapter. It has no kernels, and only bridges where tensors stray from the standard."""

from arrayops_torch.adapter import TorchAdapter

ADAPTER = TorchAdapter()

__all__ = ["ADAPTER"]
