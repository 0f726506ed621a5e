"""A progress bar for loads that take long."""

import contextlib
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec

from fastbuf._util.extras import require
from fastbuf.offline.steps import LoadOptions

DELAY = 2.0  # seconds before a bar that was not asked for appears


@contextlib.contextmanager
def bar(label: str, total: int | None, unit: str, request: LoadOptions) -> Iterator[Callable[[int], None]]:
    """A function that moves the bar on. Unasked, there is a bar only if tqdm is installed."""
    wanted = not request.listed and (request.progress or (request.progress is None and find_spec("tqdm")))
    due, done = time.monotonic() + (0 if request.progress else DELAY), 0
    shown = None

    with contextlib.ExitStack() as stack:

        def advance(count: int) -> None:
            nonlocal shown, done
            done += count
            if shown is not None:
                shown.update(count)
            # Not tqdm's own `delay=`: any bar, even a hidden one, fixes multiprocessing's start method.
            elif wanted and time.monotonic() >= due:
                tqdm = require("tqdm.auto", "progress=True", "progress", otherwise="Or leave progress out.")
                shown = stack.enter_context(tqdm.tqdm(desc=label, total=total, initial=done, unit=unit))

        advance(0)
        yield advance
