"""The errors and warnings that fastbuf adds to Python's own."""


class EmptyBufferError(ValueError):
    """There is nothing to draw: no record is held, or every held record has mass 0."""


class BufferWarning(UserWarning):
    """The data is stored exactly as given, but is probably not what was meant."""


class CheckpointError(ValueError):
    """A file is not a checkpoint, is damaged, or needs a newer fastbuf."""
