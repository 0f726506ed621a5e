"""A replay buffer spread over Ray actors. docs/ray.md is its manual.

The learner's `buffer` reaches each `shard` through `links`, and a `writer` sends it `chunks`. Only `actors`
knows Ray, and imports it when the first buffer is made.
"""

from fastbuf.integrations.ray.buffer import ShardedReplayBuffer
from fastbuf.integrations.ray.errors import ShardLostError, ShardLostWarning
from fastbuf.integrations.ray.writer import ShardWriter

__all__ = ["ShardLostError", "ShardLostWarning", "ShardWriter", "ShardedReplayBuffer"]
