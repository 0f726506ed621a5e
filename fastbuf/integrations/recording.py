"""The types that `record` and its wrappers share."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeVar

ObsT = TypeVar("ObsT")
ActT = TypeVar("ActT")
ArrayT = TypeVar("ArrayT")


class Writer(Protocol):
    """The part of `ReplayBuffer` that `record` uses."""

    @property
    def num_envs(self) -> int | None: ...

    @property
    def fields(self) -> Mapping[str, Any]: ...

    @property
    def add(self) -> Callable[..., object]: ...

    def end_episode(self, env_ids: Any = None, /) -> object: ...
