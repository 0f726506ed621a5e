"""A progress bar for loads that take long."""

import contextlib
from collections.abc import Callable, Iterator
from importlib.util import find_spec

from fastbuf._util.extras import require

DELAY = 2.0  # seconds before a bar that was not asked for appears


@contextlib.contextmanager
def bar(label: str, total: int | None, unit: str, progress: bool | None) -> Iterator[Callable[[int], object]]:
    """A function that moves the bar on. By default there is a bar only if tqdm is installed."""
    if progress is False or (progress is None and not find_spec("tqdm")):
        yield lambda count: None
        return
    tqdm = require("tqdm.auto", "progress=True", "progress", otherwise="Or leave progress out.").tqdm
    with tqdm(desc=label, total=total, unit=unit, unit_scale=True, delay=0 if progress else DELAY) as shown:
        yield shown.update
