"""The path under which pickles of JAX batches from release 0.1.0 look for their function."""

from fastbuf.batch import Batch


def _unpickle() -> Batch:
    return Batch()
