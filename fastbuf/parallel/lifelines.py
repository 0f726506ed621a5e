"""Pipes that carry no data. The system closes a process's ends when it dies, and so tells the others."""

import os
import pickle
import weakref
from contextlib import suppress
from multiprocessing import reduction
from multiprocessing.connection import Connection, Pipe
from time import monotonic

_holders: "weakref.WeakSet[Holder]" = weakref.WeakSet()


def lifeline(private: bool) -> "tuple[Watcher, Holder]":
    """The two ends of a new line. A `private` holder is not passed on by `fork`."""
    reading, writing = Pipe(duplex=False)
    return Watcher(reading), Holder(writing, private)


class _End:
    def __init__(self, pipe: Connection | None) -> None:
        self._pipe = pipe

    def close(self) -> None:
        if self._pipe is not None:
            self._pipe.close()
            self._pipe = None

    def __reduce__(self) -> tuple[object, ...]:
        # Any other pickler would copy the number of the descriptor, which means nothing elsewhere.
        return _receive, (type(self), bytes(reduction.ForkingPickler.dumps(self._pipe)))


def _receive(cls: type[_End], data: bytes) -> _End:
    return cls(pickle.loads(data))


class Watcher(_End):
    """The end that learns when the last copy of the other one is gone."""

    doubtful = False  # whether a process called `let_go`, and so may still begin to use its writer

    def broken(self) -> bool:
        if (pipe := self._pipe) is None:
            return True
        try:
            while pipe.poll():
                pipe.recv_bytes()
                self.doubtful = True
        except (EOFError, OSError):
            return True
        return False


class Holder(_End):
    """The end whose copies keep the line whole."""

    def __init__(self, pipe: Connection | None, private: bool = False) -> None:
        super().__init__(pipe)
        self.private, self.inherited = private, False
        self.sent_at: float | None = None  # when a copy last left this process
        _holders.add(self)

    def let_go(self) -> None:
        """Close this copy, and say that it is probably, but not surely, a leftover."""
        if self._pipe is not None:
            with suppress(OSError):
                self._pipe.send_bytes(b"")
            self.close()

    def __reduce__(self) -> tuple[object, ...]:
        self.sent_at = monotonic()
        return super().__reduce__()


def let_go_of_inherited() -> None:
    """`fork` copies every holder, also those meant for other children, which must not seem to live on."""
    for holder in list(_holders):
        if holder.inherited:
            holder.let_go()


def _in_parent() -> None:
    for holder in list(_holders):
        holder.sent_at = monotonic()


def _in_child() -> None:
    for holder in list(_holders):
        holder.inherited = True
        if holder.private:
            holder.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_parent=_in_parent, after_in_child=_in_child)
