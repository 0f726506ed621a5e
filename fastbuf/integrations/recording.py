"""What `record` and its wrappers share."""

from collections.abc import Callable, Mapping
from typing import Protocol, TypeVar

from fastbuf.fields import Spec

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
    def fields(self) -> Mapping[str, Spec]: ...

    @property
    def add(self) -> Callable[..., object]: ...

    @property
    def end_episode(self) -> Callable[..., object]: ...
