"""Vectors, threads and a cache for Numba's kernels."""
