"""File types and table libraries. Each gives a tree of arrays, and knows nothing of steps."""

import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from tokenize import TokenError

# zipfile raises RuntimeError for encrypted members, and a subclass of it for unknown compression.
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError, TokenError)
LFS = b"version https://git-lfs"
IS_POINTER = "is a Git LFS pointer. Fetch the data with `git lfs pull`."


@contextmanager
def reading(what: str, errors: tuple[type[Exception], ...] = DAMAGE) -> Iterator[None]:
    """Give every way in which a file can be broken one error."""
    try:
        yield
    except errors as error:
        raise ValueError(damaged(what, error)) from None


def damaged(what: str, cause: object) -> str:
    if os.path.isfile(what):
        with open(what, "rb") as file:
            if file.read(len(LFS)) == LFS:
                return f"{what} {IS_POINTER}"
    return f"{what} is damaged or cut short ({cause}). Copy or write the file again."
