"""The Numba backend: data in host memory, moved by compiled kernels."""
