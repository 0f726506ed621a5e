"""What `record` and its wrappers share."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeVar

ObsT = TypeVar("ObsT")
ActT = TypeVar("ActT")
ArrayT = TypeVar("ArrayT")

ADD_YOURSELF = (
    "Call buffer.add(obs, action, reward, next_obs, terminated, truncated) yourself after each step, with "
    "the final observation as next_obs where the env has reset itself. If step returns four values, "
    "truncated = info.get('TimeLimit.truncated', False) and terminated = done and not truncated."
)


class Writer(Protocol):
    """The part of `ReplayBuffer` that `record` uses."""

    @property
    def num_envs(self) -> int | None: ...

    @property
    def fields(self) -> Mapping[str, Any]: ...

    @property
    def add(self) -> Callable[..., object]: ...

    def end_episode(self, env_ids: Any = None, /) -> object: ...
