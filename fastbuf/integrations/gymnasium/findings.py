"""Act on what a mask shows: at once if it is on the host, and without waiting if it is on a GPU."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from fastbuf.errors import BufferWarning, add_note, warn
from fastbuf.integrations.gymnasium.masks import AnyMask, is_cuda_tensor

if TYPE_CHECKING:
    from torch import Tensor
    from torch.cuda import Event

_Finding: TypeAlias = tuple[type[Exception], str]  # a category and a message


class Findings:
    """Errors and warnings that hold if any env is marked. On a GPU they show a few steps late.

    Attributes:
        halted: None, or a scalar on the GPU that says whether an error is on its way. It masks the steps
            that would not have been taken had the error been raised at once.
    """

    def __init__(self) -> None:
        self.halted: Tensor | None = None
        self._warned: set[str] = set()
        self._due: set[str] = set()
        self._open: dict[_Finding, Tensor] = {}  # a scalar on the GPU for each
        self._in_flight: tuple[list[_Finding], Tensor, Event] | None = None  # a copy to the host

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_in_flight": None}  # events cannot be pickled, and the next copy tells the same

    def refuse(self, mask: AnyMask, message: str, category: type[Exception] = ValueError) -> None:
        if is_cuda_tensor(mask):
            found = self._note((category, message), mask)
            self.halted = found if self.halted is None else self.halted | found
        elif np.any(mask):
            raise category(message)

    def warn(self, mask: AnyMask, message: str) -> None:
        """Have `report` give this warning, unless it has done so."""
        if message in self._warned:
            return
        if is_cuda_tensor(mask):
            self._note((BufferWarning, message), mask)
        elif mask.any():
            self._due.add(message)

    def _note(self, finding: _Finding, mask: Tensor) -> Tensor:
        found = mask.any()
        self._open[finding] = self._open[finding] | found if finding in self._open else found
        return found

    def poll(self) -> None:
        """Raise an error that has arrived from the GPU, and start copying the latest flags to the host."""
        if self._in_flight is not None:
            findings, flags, arrived = self._in_flight
            if not arrived.query():
                return
            self._in_flight = None
            for (category, message), found in zip(findings, flags.tolist(), strict=True):
                if found and category is BufferWarning:
                    self._due.add(message)
                    del self._open[category, message]
                elif found:
                    self.halted, self._open = None, {}
                    error = category(message)
                    add_note(error, "The GPU found this a few steps ago. No step has been stored since.")
                    raise error
        if self._open:
            torch = sys.modules["torch"]
            on_gpu = torch.stack(list(self._open.values()))
            flags = on_gpu.to("cpu", non_blocking=True)
            arrived = torch.cuda.current_stream(on_gpu.device).record_event()
            self._in_flight = list(self._open), flags, arrived

    def report(self) -> None:
        """Give the warnings that are due. They may raise, so this comes after a step is stored."""
        while self._due:
            self._warned.add(message := self._due.pop())
            warn(message)
