"""How gathered rows become a batch of torch, JAX, CuPy or NumPy arrays."""
