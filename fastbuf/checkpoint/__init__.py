"""Checkpoints and copies. docs/checkpoints.md describes the file.

A buffer (`snapshot`) and a file (`reader`) both give a manifest and tables in chunks. Either can be written
to a file (`writer`) or fill a new buffer (`restore`).
"""

from fastbuf.checkpoint.copies import duplicate, reduce
from fastbuf.checkpoint.files import load, save

__all__ = ["duplicate", "load", "reduce", "save"]
