"""What Numba needs to be taught before it can compile the kernels."""
