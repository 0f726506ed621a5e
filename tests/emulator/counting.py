"""Count what is expensive on a real device."""

import contextlib
import dataclasses
import gc


@contextlib.contextmanager
def no_collection():
    """Freeing memory waits for the device, so the garbage of other tests must not be collected now."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@dataclasses.dataclass
class Counts:
    launches: int = 0  # kernels, those behind array operations included
    syncs: int = 0  # calls that would wait for the device, whether or not it had work left
    to_device: int = 0
    from_device: int = 0
    on_device: int = 0  # memsets, and copies within or between devices
    allocations: int = 0  # of device or pinned memory, not served by the pool

    @contextlib.contextmanager
    def during(self):
        """Yield a `Counts` that, after the block, holds what the block added."""
        added = Counts()
        with no_collection():
            before = vars(self).copy()
            try:
                yield added
            finally:
                vars(added).update({name: getattr(self, name) - count for name, count in before.items()})


counts = Counts()
