"""Threads that share the copying of a large batch, or of a large add.

They are plain Python threads that sleep between batches and end when idle, so they neither break `fork` nor
spin against torch's thread pool. The caller never waits for one to start.
"""

import os
import queue
import threading
from collections.abc import Callable

from fastbuf._util import options

# A few threads saturate the memory bus.
_MAX_THREADS = 4
_IDLE_SECONDS = 2.0
_SETTLING_CALLS, _TRIAL_CALLS, _PERIOD_CALLS = 3, 10, 200

_tasks: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
_threads: list[threading.Thread] = []


def helper_count() -> int:
    """How many threads may help the caller. FASTBUF_THREADS sets the total."""
    if setting := os.environ.get("FASTBUF_THREADS"):
        return options.whole("FASTBUF_THREADS", int(setting) if setting.isdecimal() else setting, 1, 256) - 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MAX_THREADS) - 1


class Trials:
    """Finds out by the clock whether to share work where that may gain or lose.

    It tends to lose on a busy machine, or between distant cores.
    """

    def __init__(self) -> None:
        self._calls, self._seconds, self._pays = 0, [0.0, 0.0], True

    def shares(self) -> bool:
        """A period starts with a few calls of the way that lost, and as many of the other."""
        return self._pays != (self._calls < _TRIAL_CALLS)

    def note(self, seconds: float) -> None:
        """How long the call took that `shares` was asked about, for equal work."""
        trial, call = divmod(self._calls, _TRIAL_CALLS)
        if trial < 2 and call >= _SETTLING_CALLS:
            self._seconds[trial] += seconds
        self._calls += 1
        if self._calls == 2 * _TRIAL_CALLS:
            self._pays ^= self._seconds[0] < self._seconds[1]
        elif self._calls == _PERIOD_CALLS:
            self._calls, self._seconds = 0, [0.0, 0.0]


def offer(task: Callable[[], object], count: int) -> None:
    """Have up to `count` threads call `task` soon. The task must be harmless when it runs late."""
    while len(_threads) < count:
        thread = threading.Thread(target=_serve, args=(_tasks,), name="fastbuf-copy", daemon=True)
        _threads.append(thread)
        try:
            thread.start()
        except RuntimeError:  # no more threads, or the interpreter is exiting: the caller copies alone
            _threads.remove(thread)
            break
    for _ in range(min(count, len(_threads) - _tasks.qsize())):
        _tasks.put(task)


def _serve(tasks: queue.SimpleQueue[Callable[[], object]]) -> None:
    try:
        while True:
            tasks.get(timeout=_IDLE_SECONDS)()
    except queue.Empty:
        _threads.remove(threading.current_thread())


def _forget() -> None:
    global _tasks
    _tasks = queue.SimpleQueue()
    _threads.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
