"""Buffers that are made from an env's spaces, and that return named tuples."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from typing_extensions import Self

from fastbuf._util.untraced import eager
from fastbuf.arrays import as_array
from fastbuf.buffer import Buffer
from fastbuf.classic.adapter import SCALAR, Adapter
from fastbuf.fields import Field, read_spec
from fastbuf.priority import Prioritized

if TYPE_CHECKING:
    from torch import Tensor


class Batch(NamedTuple):
    """Tensors with a row for each draw. `done` holds **1 - done**, ready to multiply a target with."""

    state: "Tensor"
    action: "Tensor"
    reward: "Tensor"
    done: "Tensor"
    next_state: "Tensor"
    indices: "Tensor"
    weights: "Tensor"


@eager
class _BySpaces(Adapter[Buffer]):
    def __init__(self, state_space: object, action_space: object, size: float, **options: Any) -> None:
        state, action = _one_field(state_space, "state_space"), _one_field(action_space, "action_space")
        # Pixels become floats only in a batch, which keeps the buffer at a quarter of the size.
        self._pixels = state.dtype == np.uint8
        state = Field(state.shape, "uint8" if self._pixels else "float32")
        discrete = hasattr(action_space, "nvec") or (
            hasattr(action_space, "n") and not getattr(action_space, "shape", ())
        )
        action = Field(action.shape, "int64" if discrete else "float32")
        fields = {"state": state, "action": action, "reward": SCALAR, "done": SCALAR, "state_prime": state}
        super().__init__(Buffer(size, fields, **options))

    @property
    def size(self) -> int:
        """The number of rows held."""
        return len(self)

    @property
    def max_size(self) -> int:
        """The most rows that are held."""
        return self.buffer.capacity

    @property
    def pointer(self) -> int:
        """The number of rows added, modulo `max_size`."""
        return self._position()

    @property
    def num_steps(self) -> int:
        """The number of rows added."""
        return self._held().stop

    def sample(self, batch_size: int) -> Batch:
        """Draw with replacement. States are float32, scalars are `(B, 1)`, and `indices` is int64 `(B,)`."""
        batch = self.buffer.sample(batch_size)
        state, next_state = batch.state, batch.state_prime
        if self._pixels:
            state, next_state = state.float(), next_state.float()
        weights = batch.weight.unsqueeze(1) if self.buffer.priority else batch.weight
        return Batch(state, batch.action, batch.reward, 1 - batch.done, next_state, batch.ids, weights)


@eager
class ReplayBuffer(_BySpaces):
    """Transitions, drawn uniformly. `weights` are ones, of shape `(B,)`. Discrete actions are int64."""

    def __init__(
        self,
        state_space: object,
        action_space: object,
        size: float,
        seed: int | None = 0,
        *,
        backend: str = "numba",
        device: object = None,
    ) -> None:
        super().__init__(state_space, action_space, size, seed=seed, backend=backend, device=device)

    def add(self, state: object, action: object, reward: object, done: object, state_prime: object) -> Self:
        """Copy one transition in."""
        with self._lock:
            if state is state_prime:
                self._check_shared(state, "done", done)
            self._add((None, None, None, None, state, action, reward, done, state_prime))
        return self


@eager
class PrioritizedReplayBuffer(_BySpaces):
    """Transitions, drawn in proportion to `priority ** alpha`, with no eps.

    A new row gets the largest priority held, and at least 1 until the buffer is full. `weights` are
    `(B, 1)`, and divided by the batch's largest. Each `sample` adds `beta_increment` to `beta`, up to 1.
    """

    def __init__(
        self,
        state_space: object,
        action_space: object,
        size: float,
        alpha: float,
        beta: float,
        beta_increment: float,
        seed: int | None = 0,
        *,
        backend: str = "numba",
        device: object = None,
    ) -> None:
        self._options = Prioritized(alpha, beta, beta_increment, eps=0, initial="held")
        options = {"priority": self._options, "seed": seed, "backend": backend, "device": device}
        super().__init__(state_space, action_space, size, **options)
        self._may_be_below_one = False  # the largest priority of a buffer that is not full

    @property
    def alpha(self) -> float:
        """How strongly priorities count."""
        return self._options.alpha

    @property
    def beta_increment(self) -> float:
        """What each `sample` adds to `beta`."""
        return self._options.beta_increment

    @property
    def beta(self) -> float:
        """The exponent of the weights. It can be assigned."""
        return self.buffer.beta

    @beta.setter
    def beta(self, beta: float) -> None:
        self.buffer.beta = beta

    def add(self, state: object, action: object, reward: object, done: object, state_prime: object) -> Self:
        """Copy one transition in."""
        with self._lock:
            if state is state_prime:
                self._check_shared(state, "done", done)
            id_ = self._add((None, None, None, None, state, action, reward, done, state_prime))
            if self._may_be_below_one:
                if id_ < self.max_size and as_array("priority", self.buffer.priorities(id_)) < 1:
                    self.buffer.update_priorities(id_, 1.0)
                self._may_be_below_one = False
        return self

    def update_priorities(self, indices: object, priorities: object) -> None:
        """Set the priorities of a batch's `indices` to `abs(priorities)`. Rows evicted since are skipped."""
        with self._lock:
            self.buffer.update_priorities(indices, priorities)
            self._may_be_below_one = True


def _one_field(space: object, name: str) -> Field:
    field = read_spec(space, name)
    if not isinstance(field, Field) or field.varies:
        raise TypeError(
            f"{name} must describe one array of fixed shape. For others, use fastbuf.ReplayBuffer."
        )
    return Field(field.shape or (1,), field.dtype)
