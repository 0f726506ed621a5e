"""The CuPy backend: data in GPU memory, moved by the CUDA kernels in the .cu files here."""
