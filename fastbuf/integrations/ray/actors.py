"""A shard as a Ray actor. This is the only module that calls Ray."""

import functools
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from fastbuf._util.extras import require
from fastbuf.errors import add_note
from fastbuf.integrations.ray import wire
from fastbuf.integrations.ray.errors import ShardLostError
from fastbuf.integrations.ray.shard import Shard

# Ray restarts a shard, and repeats the calls that it had not answered. A call that itself ends the process,
# for lack of memory say, must not be repeated forever.
_OPTIONS = {"num_cpus": 0, "scheduling_strategy": "SPREAD", "max_restarts": -1, "max_task_retries": 5}
_RETRY_SECONDS = 0.1


class Remote(Protocol):
    """A shard somewhere else. It can be pickled. A call may run twice, or after a later one."""

    def __init__(self, index: int, arguments: tuple[Any, ...], options: Mapping[str, Any]) -> None:
        """Start a `Shard(*arguments)`, without waiting for it."""

    def send(self, method: str, *arguments: Any) -> Any:
        """Call a method without waiting, and return a ticket. Until the answer, the arguments must stay."""

    def receive(self, ticket: Any, timeout: float) -> Any:
        """The result, with read-only arrays. Raises the call's error, `TimeoutError` or `ShardLostError`.

        After a `TimeoutError`, the ticket is still good.
        """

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


@dataclass
class _Ticket:
    message: wire.Message
    answer: Any  # Ray's reference, from the latest attempt


class Actor:
    """See `Remote`."""

    def __init__(self, index: int, arguments: tuple[Any, ...], options: Mapping[str, Any]) -> None:
        _running_ray()
        self._index = index
        self.handle = _actor_class().options(**{**_OPTIONS, **options}).remote(*arguments)

    def send(self, method: str, *arguments: Any) -> Any:
        _running_ray()
        message = wire.encode((method, arguments))
        return _Ticket(message, self.handle.call.remote(message))

    def receive(self, ticket: Any, timeout: float) -> Any:
        ray = _running_ray()
        try:
            result = self._insist(ray, ticket, time.monotonic() + timeout)
        except (ray.exceptions.GetTimeoutError, ray.exceptions.ActorUnavailableError) as error:
            raise TimeoutError(
                f"Shard {self._index} has not answered for {timeout:g} s. Check that the cluster has a "
                "machine with the resources in actor_options, or pass a longer timeout."
            ) from error
        except (ray.exceptions.RayActorError, ray.exceptions.ActorUnschedulableError) as error:
            raise ShardLostError(
                f"Shard {self._index} is gone: its buffer was closed, the learner has ended, or Ray could "
                "not restart it. Resume with ShardedReplayBuffer.load, and make new writers."
            ) from error
        if isinstance(result, Exception):
            add_note(result, f"Raised in shard {self._index}.")
            raise result
        return wire.decode(result)

    def _insist(self, ray: Any, ticket: _Ticket, deadline: float) -> Any:
        """Ray gives up on a call after its retries, even if the shard is only restarting or out of reach."""
        while True:
            try:
                return ray.get(ticket.answer, timeout=max(deadline - time.monotonic(), 0))
            except ray.exceptions.ActorUnavailableError:
                ticket.answer = self.handle.call.remote(ticket.message)
                if time.monotonic() + _RETRY_SECONDS > deadline:
                    raise
                time.sleep(_RETRY_SECONDS)

    def stop(self) -> None:
        try:
            ray = _running_ray()
        except RuntimeError:  # the actor has ended with Ray
            return
        ray.kill(self.handle)
