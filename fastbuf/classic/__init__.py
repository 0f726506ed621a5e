"""The call signatures of common hand-written buffers, as thin adapters over fastbuf's own."""

from fastbuf.classic.by_dimensions import DiffusionMemory, ReplayMem, ReplayMemory
from fastbuf.classic.by_spaces import Batch, PrioritizedReplayBuffer, ReplayBuffer
from fastbuf.classic.transitions import JaxReplayMemory, SequentialMemory, TransitionMemory, Transitions

__all__ = [
    "Batch",
    "DiffusionMemory",
    "JaxReplayMemory",
    "PrioritizedReplayBuffer",
    "ReplayBuffer",
    "ReplayMem",
    "ReplayMemory",
    "SequentialMemory",
    "TransitionMemory",
    "Transitions",
]
