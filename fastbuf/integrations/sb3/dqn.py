"""SB3's DQN with prioritized experience replay."""

from io import BufferedIOBase
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3 import DQN
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.dqn.policies import DQNPolicy

from fastbuf._util import options
from fastbuf.integrations.sb3 import algorithm
from fastbuf.integrations.sb3.buffer import ReplayBuffer
from fastbuf.priority import Prioritized

# What a model that stock DQN saved names as its buffer.
_STOCK_BUFFERS = (buffers.ReplayBuffer, buffers.DictReplayBuffer, buffers.NStepReplayBuffer)


class PrioritizedDQN(DQN):  # type: ignore[misc]
    """DQN that draws steps by the size of their TD errors, and weighs their losses to undo that bias.

    It takes all of DQN's arguments, `n_steps` included, and `replay_buffer_kwargs` go to fastbuf's
    `ReplayBuffer`. At alpha 0 it makes the update that DQN makes on the same batch.

    Args:
        priority: The options of prioritized replay. By default `Prioritized()`: alpha 0.6 and beta 0.4.
        final_beta: Beta moves linearly from `priority.beta` to this as `learn` proceeds. With None it is
            the buffer's own, which stays or grows by `priority.beta_increment`.
    """

    replay_buffer: Any
    replay_buffer_class: type | None
    replay_buffer_kwargs: dict[str, Any]
    n_steps: int
    gamma: float

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: GymEnv | str,
        *args: object,
        priority: Prioritized | None = None,
        final_beta: float | None = 1.0,
        _init_setup_model: bool = True,
        **kwargs: object,
    ) -> None:
        super().__init__(policy, env, *args, _init_setup_model=False, **kwargs)
        self.priority, self.final_beta = priority, final_beta
        self._check_buffer_class()
        if _init_setup_model:
            self._setup_model()

    def _check_buffer_class(self) -> None:
        cls = self.replay_buffer_class or ReplayBuffer
        if not (isinstance(cls, type) and issubclass(cls, ReplayBuffer)):
            raise ValueError(
                f"PrioritizedDQN needs fastbuf's ReplayBuffer or a subclass, but replay_buffer_class is "
                f"{cls!r}. Leave it out."
            )

    def _setup_model(self) -> None:
        """`load` calls this too, after it has set the attributes."""
        if self.replay_buffer_class in (None, *_STOCK_BUFFERS):
            self.replay_buffer_class = ReplayBuffer
        self._check_buffer_class()
        others = dict(self.replay_buffer_kwargs)
        self._take_own_options(others)
        n_steps = self.n_steps
        # While SB3 sets up, it would warn that it does not pass `n_steps` on.
        self.n_steps = 1
        self.replay_buffer_kwargs = others | {"n_steps": n_steps, "priority": self.priority}
        try:
            super()._setup_model()
        finally:
            self.n_steps, self.replay_buffer_kwargs = n_steps, others

    def _take_own_options(self, kwargs: dict[str, Any]) -> None:
        """Move the options that the model has too out of the buffer's, so that each is kept in one place."""
        n_steps = kwargs.pop("n_steps", self.n_steps)
        if self.n_steps not in (1, n_steps):
            raise ValueError(
                f"n_steps is {self.n_steps}, but {n_steps} in replay_buffer_kwargs. Leave one of them out."
            )
        self.n_steps, self.gamma = n_steps, algorithm.shared_gamma(self, kwargs.pop("gamma", None))

        priority = kwargs.pop("priority", self.priority)
        if self.priority not in (None, priority):
            raise ValueError("priority differs from that in replay_buffer_kwargs. Leave one of them out.")
        if not isinstance(priority, Prioritized | None):
            raise TypeError(f"priority must be fastbuf.Prioritized(...), but got {priority!r}")
        self.priority = priority or Prioritized()
        if self.final_beta is not None:
            self.final_beta = options.real("final_beta", self.final_beta, 0.0, 1.0)
            if self.priority.beta_increment:
                raise ValueError(
                    "final_beta and priority.beta_increment are two schedules for beta. Pass "
                    "final_beta=None, or leave beta_increment out."
                )

    def _check_buffer(self) -> None:
        """A buffer that was loaded or assigned may have other priority options than the model."""
        priority = self.replay_buffer.priority if isinstance(self.replay_buffer, ReplayBuffer) else None
        if priority is None:
            raise ValueError(
                "This replay buffer has no priorities. Use one that a PrioritizedDQN saved, or copy its "
                "steps in with model.replay_buffer.extend."
            )
        if priority != self.priority:
            raise ValueError(
                f"The model has {self.priority}, but this replay buffer has {priority}. Make the model with "
                "the buffer's priority=."
            )

    def load_replay_buffer(self, path: str | Path | BufferedIOBase, truncate_last_traj: bool = True) -> None:
        """Load a buffer with its priorities. It is then drawn with this model's `n_steps` and `gamma`."""
        previous = self.replay_buffer
        try:
            super().load_replay_buffer(path, truncate_last_traj)
            self._check_buffer()
        except BaseException:
            self.replay_buffer = previous
            raise

    def _setup_learn(self, *args: object, **kwargs: object) -> object:
        self._check_buffer()
        return super()._setup_learn(*args, **kwargs)

    def _beta(self) -> float:
        storage = self.replay_buffer.storage
        if self.final_beta is not None:
            remaining = min(max(self._current_progress_remaining, 0.0), 1.0)  # the last rollout overshoots
            storage.beta = self.final_beta + remaining * (storage.priority.beta - self.final_beta)
        return float(storage.beta)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Make updates on prioritized batches, and give the drawn steps their TD errors as priorities."""
        self.policy.set_training_mode(True)
        optimizer, buffer = self.policy.optimizer, self.replay_buffer
        self._update_learning_rate(optimizer)
        buffer.n_steps, buffer.gamma = self.n_steps, self.gamma
        self.logger.record("train/beta", self._beta())

        losses = []
        for _ in range(gradient_steps):
            batch, weights, ids = buffer.sample_weighted(batch_size, self._vec_normalize_env)
            with torch.no_grad():
                best = self.q_net_target(batch.next_observations).amax(1, keepdim=True)
                target = batch.rewards + (1 - batch.dones) * batch.discounts * best
            value = self.q_net(batch.observations).gather(1, batch.actions.long())
            buffer.update_priorities(ids, target - value.detach())  # refuses NaN before it reaches a weight
            loss = (weights * torch.nn.functional.smooth_l1_loss(value, target, reduction="none")).mean()
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
            optimizer.step()
            losses.append(loss.item())

        self._n_updates += gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/loss", np.mean(losses))
