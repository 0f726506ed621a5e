"""The path under which pickles of JAX batches from release 0.1.0 look for their function."""

from fastbuf._delivery.to_jax import _unpickle

__all__ = ["_unpickle"]
