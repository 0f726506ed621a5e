"""A replay buffer spread over Ray actors.

Importing it does not import Ray: making the first buffer does.
"""

from fastbuf.integrations.ray.buffer import ShardedReplayBuffer
from fastbuf.integrations.ray.errors import ShardLostError, ShardLostWarning
from fastbuf.integrations.ray.writer import ShardWriter

__all__ = ["ShardLostError", "ShardLostWarning", "ShardWriter", "ShardedReplayBuffer"]
