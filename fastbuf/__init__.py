"""An exact, small and fast experience replay buffer for reinforcement learning."""

from importlib import import_module
from typing import TYPE_CHECKING

from fastbuf import _old_paths  # noqa: F401 (first, because it hooks the imports that follow)
from fastbuf._core.episodes import Episodes
from fastbuf.batch import Batch
from fastbuf.buffer import Buffer
from fastbuf.choices import Choices
from fastbuf.errors import BufferWarning, CheckpointError, EmptyBufferError
from fastbuf.fields import Field
from fastbuf.goals import Goals
from fastbuf.hindsight import Hindsight
from fastbuf.integrations.record import record
from fastbuf.mix import Mix
from fastbuf.priority import Prioritized
from fastbuf.ragged import Graphs, Ragged
from fastbuf.replay import ReplayBuffer
from fastbuf.report import DatasetWarning
from fastbuf.terms import Terms

__version__ = "0.3.0"

__all__ = [
    "Batch",
    "Buffer",
    "BufferWarning",
    "CheckpointError",
    "Choices",
    "DatasetWarning",
    "EmptyBufferError",
    "Episodes",
    "Field",
    "Goals",
    "Graphs",
    "Hindsight",
    "Mix",
    "Prioritized",
    "Ragged",
    "ReplayBuffer",
    "Terms",
    "load",
    "load_dataset",
    "record",
    "torch_dataset",
]

Episodes.__module__ = __name__  # so that pickles name no private module

# These need zipfile and its kin, or torch, which many processes never use.
_ON_FIRST_USE = {
    "load": "checkpoint",
    "load_dataset": "offline",
    "torch_dataset": "integrations.datasets",
}

if TYPE_CHECKING:
    from fastbuf.checkpoint import load
    from fastbuf.integrations.datasets import torch_dataset
    from fastbuf.offline import load_dataset
else:

    def __getattr__(name: str) -> object:
        if name in ("classic", "parallel", "samplers"):
            return import_module(f"fastbuf.{name}")
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module 'fastbuf' has no attribute {name!r}")
        return getattr(import_module(f"fastbuf.{_ON_FIRST_USE[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_ON_FIRST_USE})
