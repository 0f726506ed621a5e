"""A shard as a Ray actor. This is the only module that calls Ray."""

import functools
from collections.abc import Mapping
from typing import Any, Protocol

from fastbuf._util.extras import require
from fastbuf.integrations.ray import wire
from fastbuf.integrations.ray.errors import ShardLostError
from fastbuf.integrations.ray.shard import Shard

# Ray restarts a shard, and repeats the calls that it had not answered. A call that itself ends the process,
# for lack of memory say, must not be repeated forever.
_OPTIONS = {"num_cpus": 0, "scheduling_strategy": "SPREAD", "max_restarts": -1, "max_task_retries": 5}


class Remote(Protocol):
    """A shard somewhere else. It can be pickled, and runs each sender's calls in order."""

    def __init__(self, index: int, arguments: tuple[Any, ...], options: Mapping[str, Any]) -> None:
        """Start a `Shard(*arguments)`, without waiting for it."""

    def send(self, method: str, *arguments: Any) -> Any:
        """Call a method without waiting, and return a ticket. The arguments are copied at once."""

    def receive(self, ticket: Any, timeout: float) -> Any:
        """The result, with read-only arrays. Raises the call's error, `TimeoutError` or `ShardLostError`."""

    def stop(self) -> None: ...


def _running_ray() -> Any:
    """Checked before every call, because any call would otherwise start Ray with its defaults."""
    ray = require("ray", "ShardedReplayBuffer", "ray")
    if not ray.is_initialized():
        raise RuntimeError("Ray is not running, and fastbuf never starts it. Call ray.init(...) first.")
    return ray


class ShardHost:
    """Returns errors as values. They keep their type that way, and one from the start is not a lost actor."""

    def __init__(self, *arguments: Any) -> None:
        self._shard: Shard | Exception
        try:
            self._shard = Shard(*arguments)
        except Exception as error:
            self._shard = error

    def call(self, message: wire.Message) -> wire.Message | Exception:
        if isinstance(self._shard, Exception):
            return self._shard
        try:
            method, arguments = wire.decode(message)
            return wire.encode(getattr(self._shard, method)(*arguments))
        except Exception as error:
            return error


@functools.cache
def _actor_class() -> Any:
    return _running_ray().remote(ShardHost)


class Actor:
    """See `Remote`."""

    def __init__(self, index: int, arguments: tuple[Any, ...], options: Mapping[str, Any]) -> None:
        _running_ray()
        self._index = index
        self.handle = _actor_class().options(**{**_OPTIONS, **options}).remote(*arguments)

    def send(self, method: str, *arguments: Any) -> Any:
        _running_ray()
        return self.handle.call.remote(wire.encode((method, arguments)))

    def receive(self, ticket: Any, timeout: float) -> Any:
        ray = _running_ray()
        try:
            result = ray.get(ticket, timeout=timeout)
        except ray.exceptions.GetTimeoutError:
            raise TimeoutError(
                f"Shard {self._index} has not answered for {timeout:g} s. Check that the cluster has a "
                "machine with the resources in actor_options, or pass a longer timeout."
            ) from None
        except (ray.exceptions.RayActorError, ray.exceptions.ActorUnschedulableError) as error:
            raise ShardLostError(
                f"Shard {self._index} is gone: its buffer was closed, the learner has ended, or Ray could "
                "not restart it. Resume with ShardedReplayBuffer.load, and make new writers."
            ) from error
        if isinstance(result, Exception):
            result.add_note(f"Raised in shard {self._index}.")
            raise result
        return wire.decode(result)

    def stop(self) -> None:
        try:
            ray = _running_ray()
        except RuntimeError:  # the actor has ended with Ray
            return
        ray.kill(self.handle)
