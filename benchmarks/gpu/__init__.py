"""The benchmark on a CUDA GPU: `python -m benchmarks.gpu`."""
