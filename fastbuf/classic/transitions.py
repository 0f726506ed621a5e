"""Buffers with `add_transition`, which return `Transitions`."""

import contextlib
import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

from fastbuf._storage import inputs
from fastbuf._util import options
from fastbuf._util.host_memory import check_fits
from fastbuf._util.untraced import eager
from fastbuf.arrays import Array
from fastbuf.buffer import Buffer
from fastbuf.classic.adapter import SCALAR, Adapter, B, sized
from fastbuf.replay import ReplayBuffer

_NAMES = ("states", "actions", "next_states", "rewards", "dones")
_ARGUMENTS = {"obs": "state", "next_obs": "next_state", "terminated": "done"}


@dataclass(eq=False)
class Transitions:
    """Five arrays, which unpack in this order, and are read and assigned by name or position."""

    states: Any
    actions: Any
    next_states: Any
    rewards: Any
    dones: Any

    def __iter__(self) -> Iterator[Any]:
        return iter((self.states, self.actions, self.next_states, self.rewards, self.dones))

    def __len__(self) -> int:
        return len(_NAMES)

    def __getitem__(self, key: int | str | slice) -> Any:
        if isinstance(key, slice):
            with contextlib.suppress(TypeError, ValueError):
                return tuple(self)[key]
        return getattr(self, _name(key))

    def __setitem__(self, key: int | str, value: object) -> None:
        setattr(self, _name(key), value)


def _name(key: Any) -> str:
    if isinstance(key, str):
        if key not in _NAMES:
            raise KeyError(f"{options.brief(key)} is none of {_NAMES}")
        return key
    try:
        return _NAMES[operator.index(key)]
    except IndexError:
        raise IndexError(f"Transitions has five arrays, so none is at {options.brief(key)}") from None
    except (TypeError, RuntimeError):
        raise TypeError(f"Transitions takes a name or a position, but got {options.brief(key)}") from None


@eager
class _Memory(Adapter[B]):
    @property
    def maxlen(self) -> int:
        """The most transitions that are held."""
        return self.buffer.capacity

    def clear(self) -> None:
        """Evict every transition."""
        self.buffer.clear()


@eager
class _Records(_Memory[Buffer]):
    _output = "torch"

    def __init__(
        self,
        state_dim: object,
        action_dim: object,
        maxlen: float = 1000,
        *,
        backend: str = "numba",
        device: object = None,
        seed: int | None = None,
    ) -> None:
        state, action = sized("state_dim", state_dim), sized("action_dim", action_dim)
        fields = {"state": state, "action": action, "next_state": state, "reward": SCALAR, "done": SCALAR}
        super().__init__(
            Buffer(maxlen, fields, backend=backend, output=self._output, device=device, seed=seed)
        )

    def add_transition(
        self, state: object, action: object, next_state: object, reward: object, done: object
    ) -> None:
        """Copy one transition in."""
        with self._lock:
            if state is next_state:
                self._check_shared(state, "done", done)
            self._add((None, None, None, None, state, action, next_state, reward, done))


@eager
class TransitionMemory(_Records):
    """Transitions, drawn uniformly."""

    def sample(self, batch_size: int) -> Transitions:
        """Float32 tensors, with `rewards` and `dones` as `(B, 1)`."""
        batch = self.buffer.sample(batch_size)
        return Transitions(batch.state, batch.action, batch.next_state, batch.reward, batch.done)


@eager
class JaxReplayMemory(_Records):
    """Transitions, drawn uniformly by a JAX key."""

    _output = "jax"

    def sample(self, batch_size: int, key: object) -> Transitions:
        """Float32 JAX arrays, as a pytree. The same key and contents give the same batch."""
        self._inner.refuse_tracing()
        batch_size = options.whole("batch_size", batch_size, 1)
        check_fits(f"A batch of {batch_size:,}", batch_size * self._inner.batch.draw_size, "Ask for fewer.")
        random = np.random.default_rng(_key_words(key))
        with self._lock:
            if not (held := self._held()):
                raise inputs.nothing_to_draw(held)
            batch = self.buffer.get(held.start + random.integers(len(held), size=batch_size))
        return Transitions(batch.state, batch.action, batch.next_state, batch.reward, batch.done)


def _key_words(key: object) -> Array:
    jax, words = _jax(), None
    if isinstance(key, jax.Array | np.ndarray) and key.ndim <= 1:
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            words = np.asarray(jax.random.key_data(key))
    if words is None or words.ndim != 1:
        raise TypeError(
            f"key must be one JAX key, such as jax.random.key(0), but got {options.brief(key)}. Sample "
            "outside of jitted functions."
        )
    return words


@functools.cache
def _jax() -> ModuleType:
    jax = import_module("jax")
    jax.tree_util.register_dataclass(Transitions, _NAMES, ())
    return jax


@eager
class SequentialMemory(_Memory[ReplayBuffer]):
    """Runs of transitions. An episode ends at `done`, or where `state` is not the last `next_state`."""

    def __init__(
        self,
        state_dim: object,
        action_dim: object,
        maxlen: float = 1000,
        *,
        backend: str = "numba",
        device: object = None,
        seed: int | None = None,
    ) -> None:
        spaces = sized("state_dim", state_dim), sized("action_dim", action_dim)
        super().__init__(ReplayBuffer(maxlen, *spaces, backend=backend, device=device, seed=seed))

    def add_transition(
        self, state: object, action: object, next_state: object, reward: object, done: object
    ) -> None:
        """Copy one transition in."""
        try:
            with self._lock:
                if state is next_state:
                    self._check_shared(state, "done", done)
                self._add((None, None, None, None, reward, done, None, state, next_state, action))
        except (TypeError, ValueError) as error:
            name, _, problem = str(error).partition(" ")  # a message starts with the buffer's own name
            raise type(error)(f"{_ARGUMENTS.get(name, name)} {problem}") from None

    def sample(self, batch_size: int, length: int) -> Transitions:
        """Float32 tensors of shape `(B, T, ...)`. Every window lies inside one episode."""
        batch = self.buffer.sample_sequences(batch_size, length)
        rewards, dones = batch.reward.unsqueeze(2), batch.terminated.unsqueeze(2).float()
        return Transitions(batch.obs, batch.action, batch.next_obs, rewards, dones)
