"""Buffers that are made from the sizes of a state and an action, and that return plain tuples."""

from typing import TYPE_CHECKING

from fastbuf._util import options
from fastbuf._util.untraced import eager
from fastbuf.arrays import Array
from fastbuf.buffer import Buffer
from fastbuf.classic.adapter import SCALAR, Adapter, sized
from fastbuf.errors import EmptyBufferError
from fastbuf.fields import Field

if TYPE_CHECKING:
    import torch
    from torch import Tensor


@eager
class _RecordMemory(Adapter[Buffer]):
    def __init__(
        self, fields: dict[str, Field], capacity: float, device: object, backend: str, seed: int | None
    ) -> None:
        super().__init__(Buffer(capacity, fields, backend=backend, device=device, seed=seed))

    @property
    def capacity(self) -> int:
        """The most rows that are held."""
        return self.buffer.capacity

    @property
    def idx(self) -> int:
        """The number of rows added, modulo the capacity."""
        return self._position()

    @property
    def full(self) -> bool:
        """Whether `capacity` rows are held."""
        return len(self) == self.capacity

    @property
    def device(self) -> "torch.device":
        """The torch device where batches arrive."""
        import torch

        return torch.device(self.buffer.device)


@eager
class ReplayMemory(_RecordMemory):
    """Transitions with a float `mask`, such as `gamma * (1 - done)`."""

    def __init__(
        self,
        state_dim: object,
        action_dim: object,
        capacity: float,
        device: object = None,
        *,
        backend: str = "numba",
        seed: int | None = None,
    ) -> None:
        state, action = sized("state_dim", state_dim), sized("action_dim", action_dim)
        fields = {"state": state, "action": action, "reward": SCALAR, "next_state": state, "mask": SCALAR}
        super().__init__(fields, capacity, device, backend, seed)

    def append(self, state: object, action: object, reward: object, next_state: object, mask: object) -> None:
        """Copy one transition in."""
        with self._lock:
            if state is next_state:
                self._check_shared(state, "mask", mask, ends_if=False)
            self._add((None, None, None, None, state, action, reward, next_state, mask))

    def sample(self, batch_size: int) -> "tuple[Tensor, Tensor, Tensor, Tensor, Tensor]":
        """`(states, actions, rewards, next_states, masks)` as float32 tensors, with scalars as `(B, 1)`."""
        batch = self.buffer.sample(batch_size)
        return batch.state, batch.action, batch.reward, batch.next_state, batch.mask


@eager
class DiffusionMemory(_RecordMemory):
    """States, each with the best action found for it so far."""

    def __init__(
        self,
        state_dim: object,
        action_dim: object,
        capacity: float,
        device: object = None,
        *,
        backend: str = "numba",
        seed: int | None = None,
    ) -> None:
        fields = {"state": sized("state_dim", state_dim), "action": sized("action_dim", action_dim)}
        super().__init__(fields, capacity, device, backend, seed)

    def append(self, state: object, action: object) -> None:
        """Copy one pair in."""
        with self._lock:
            self._add((None, None, None, None, state, action))

    def sample(self, batch_size: int) -> "tuple[Tensor, Tensor, Array]":
        """`(states, best_actions, idxs)`. The actions are a leaf that requires grad, and `idxs` is NumPy."""
        batch = self.buffer.sample(batch_size)
        return batch.state, batch.action.requires_grad_(), batch.ids.numpy(force=True)

    def replace(self, idxs: object, best_actions: object) -> None:
        """Store new actions for the `idxs` of a sample. Rows evicted since are skipped."""
        if best_actions is None:
            raise TypeError("best_actions is None. Pass an action for each of idxs.")
        self.buffer.update(idxs, action=best_actions)


@eager
class ReplayMem(Adapter[Buffer]):
    """Float64 steps whose `next_obs` is the next `obs` added, even after an `end`."""

    def __init__(
        self,
        obs_dim: object,
        act_dim: object,
        memory_size: float = 1_000_000,
        *,
        backend: str = "numba",
        seed: int | None = None,
    ) -> None:
        obs, act = sized("obs_dim", obs_dim, "float64"), sized("act_dim", act_dim, "float64")
        fields = {"obs": obs, "act": act, "rwd": Field((), "float64"), "end": Field((), "uint8")}
        super().__init__(Buffer(memory_size, fields, backend=backend, output="numpy", seed=seed))

    @property
    def memory_size(self) -> int:
        """The most steps that are held."""
        return self.buffer.capacity

    @property
    def size(self) -> int:
        """The number of steps held, with the newest, which cannot be drawn yet."""
        return len(self)

    def add_sample(self, obs: object, act: object, rwd: object, end: object) -> None:
        """Copy one step in."""
        with self._lock:
            self._add((None, None, None, None, obs, act, rwd, end))

    def get_batch(self, batch_size: int) -> tuple[Array, Array, Array, Array, Array]:
        """`(obs, act, rwd, end, next_obs)` as NumPy arrays. `rwd` and the uint8 `end` have shape `(B,)`.

        Raises:
            ValueError: Fewer than `batch_size` steps are held, or none has a successor.
        """
        batch_size = options.whole("batch_size", batch_size, 1)
        with self._lock:
            held, needed = self._held(), max(batch_size, 2)
            if len(held) < needed:
                raise EmptyBufferError(
                    f"A batch of {batch_size} needs {needed} steps, but {len(held)} are held. Add more first."
                )
            while True:  # with no more draws than steps, a quarter of the batches or more miss the newest
                batch = self.buffer.sample(batch_size)
                if (later := batch.ids + 1)[later.argmax()] < held.stop:
                    next_obs = self.buffer.get(later, fields=["obs"]).obs
                    return batch.obs, batch.act, batch.rwd, batch.end, next_obs
