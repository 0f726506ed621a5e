"""What the learner, the shards and the writers agree on: the options, and which shard has which envs."""

import secrets
from dataclasses import dataclass
from typing import Any, ClassVar

from typing_extensions import Self

from fastbuf._storage.schema import MAX_ENVS, RESERVED_EXTRAS, Steps
from fastbuf._util import options
from fastbuf.frames import Framing
from fastbuf.priority import Prioritized
from fastbuf.replay import ReplayBuffer

MAX_SHARDS = 4096


@dataclass(frozen=True)
class Recipe:
    """Plain data, so that unpickling it loads neither torch nor Gymnasium."""

    SAVED: ClassVar = ("capacity", "num_envs", "shards", "seed")  # the rest is saved as an empty buffer

    capacity: int
    num_envs: int
    shards: int
    seed: int
    fields: dict[str, Any]
    frame_options: dict[str, Any]
    framings: list[Framing]
    priority: Prioritized | None

    @classmethod
    def of(
        cls,
        schema: Steps,
        priority: Prioritized | None,
        capacity: float,
        num_envs: int,
        shards: int,
        seed: int | None,
    ) -> Self:
        """With the numbers checked."""
        shards = options.whole("shards", shards, 1, MAX_SHARDS)
        num_envs = options.whole("num_envs, which needs an env for each shard,", num_envs, shards, MAX_ENVS)
        most = options.MAX_CAPACITY * num_envs // -(-num_envs // shards)  # what fills the largest shard
        capacity = options.whole("capacity", capacity, num_envs, most)
        if (seed := options.seed(seed)) is None:
            seed = secrets.randbits(128)
        return cls(
            capacity, num_envs, shards, seed, schema.fields, schema.frame_options, schema.framings, priority
        )

    def buffer(self, capacity: int, **more: Any) -> ReplayBuffer:
        """An empty buffer with these fields and NumPy output."""
        return ReplayBuffer(
            capacity,
            self.fields["obs"],
            self.fields["action"],
            extras={name: spec for name, spec in self.fields.items() if name not in RESERVED_EXTRAS},
            reward_space=self.fields["reward"],
            priority=self.priority,
            output="numpy",
            **self.frame_options | more,
        )

    def envs_of(self, shard: int) -> range:
        """Neighbouring envs share a shard, so that most writers have one shard to talk to."""
        first, stop = (-(-number * self.num_envs // self.shards) for number in (shard, shard + 1))
        return range(first, stop)

    def shard_of(self, envs: Any) -> Any:
        return envs * self.shards // self.num_envs

    def capacity_of(self, shard: int) -> int:
        """In proportion to its envs, so that all shards reach equally far back."""
        envs = self.envs_of(shard)
        return self.capacity * envs.stop // self.num_envs - self.capacity * envs.start // self.num_envs
