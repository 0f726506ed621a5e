"""Checkpoints and copies. docs/format.md describes the file.

A buffer (`snapshot`) and a file (`loading`) both give a manifest and tables in chunks. Either can be written
to a file (`writer`) or fill a new buffer (`restore`).
"""

from fastbuf.checkpoint.files import load

__all__ = ["load"]
