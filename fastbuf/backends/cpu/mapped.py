"""Memory that lies in scratch files."""

from typing import Any


class MappedMemory:
    def __init__(self, folder: Any, owner: Any) -> None:
        raise NotImplementedError

    def empty(self, nbytes: int) -> int:
        raise NotImplementedError
