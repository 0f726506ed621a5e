"""The errors and warnings that fastbuf adds to Python's own."""

import inspect
import sys
import warnings
from pathlib import Path

_PACKAGE = str(Path(__file__).parent)


class EmptyBufferError(ValueError):
    """There is nothing to draw: no record is held, or every held record has mass 0."""


class BufferWarning(UserWarning):
    """The call went through, but what is stored is probably not what was meant."""


class CheckpointError(ValueError):
    """A file is not a checkpoint, is damaged, or needs a newer fastbuf."""


def warn(message: str) -> None:
    """Give a `BufferWarning` that points at the first caller outside fastbuf."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, BufferWarning, stacklevel=level)


def add_note(error: BaseException, note: str) -> None:
    """Python 3.10 has no notes, so there it becomes part of the message."""
    if sys.version_info >= (3, 11):
        error.add_note(note)
    elif isinstance(error, OSError) and error.strerror:
        error.strerror += f". {note}"
    else:
        error.args = (f"{error}\n{note}",)
