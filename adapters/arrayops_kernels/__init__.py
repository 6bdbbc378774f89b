"""Kernels, which turn problems into programs. They know no framework and no file format."""
