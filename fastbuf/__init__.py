"""An exact, small and fast experience replay buffer for reinforcement learning."""

from fastbuf.batch import Batch
from fastbuf.buffer import Buffer
from fastbuf.checkpoint import load
from fastbuf.errors import BufferWarning, CheckpointError, EmptyBufferError
from fastbuf.fields import Field
from fastbuf.integrations.record import record
from fastbuf.priority import Prioritized
from fastbuf.replay import ReplayBuffer

__version__ = "0.1.0"

__all__ = [
    "Batch",
    "Buffer",
    "BufferWarning",
    "CheckpointError",
    "EmptyBufferError",
    "Field",
    "Prioritized",
    "ReplayBuffer",
    "load",
    "record",
]
