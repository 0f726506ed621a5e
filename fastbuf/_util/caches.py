"""A cache that cannot grow without bound."""

from collections.abc import Hashable
from typing import TypeVar

V = TypeVar("V")

_KEPT = 64


class BoundedCache(dict[Hashable, V]):
    """What was prepared for the latest calls. Unlike an `lru_cache` of a method, it keeps no owner alive."""

    def keep(self, key: Hashable, value: V) -> V:
        if len(self) >= _KEPT:
            del self[next(iter(self))]
        self[key] = value
        return value
