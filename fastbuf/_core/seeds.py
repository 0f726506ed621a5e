"""A buffer's generator is a key and a count of draws. This decides the key, in whichever process draws."""

import hashlib
import os
import weakref
from itertools import count

import numpy as np

from fastbuf._core import workers

_all: "weakref.WeakSet[Seeding]" = weakref.WeakSet()
# Those that this process has made its own or has saved, so that copies made here go on exactly.
_own_keys: set[int] = set()
_unseeded = count()


def key_of(*entropy: int) -> int:
    """A signed 64-bit key. Without entropy, the system's."""
    sequence = np.random.SeedSequence(entropy[0] if len(entropy) == 1 else entropy or None)
    return int(sequence.generate_state(1, np.uint64).view(np.int64)[0])


def key_for(seed: int | None) -> int:
    return key_of() if seed is None else key_of(seed)


class Seeding:
    """What one buffer needs to know of its seed.

    Attributes:
        given: Whether the caller chose one.
        due: Whether `new_key` must be asked before the next draw.
        forked: Whether the key came from another process, which may have given it to others too.
    """

    def __init__(self) -> None:
        self.given, self.due, self.forked = False, True, False
        self._generator: tuple[int, np.random.Generator] | None = None
        _all.add(self)

    def may_change(self) -> bool:
        """Whether `new_key` is worth waiting for a GPU's key."""
        return workers.info() is not None or (self.forked and not self.given)

    def new_key(self, key: int) -> int | None:
        """The key that this process must draw with instead, if any."""
        if (worker := workers.info()) and key not in _own_keys:
            # Without a seed of its own, a buffer follows torch's alone, which ranks may share.
            own = key % 2**64 if self.given else next(_unseeded)
            key = key_of(worker.seed, self.given, own, workers.rank())
            _own_keys.add(key)
            return key
        return key_of() if self.forked and not self.given else None

    def chosen(self, key: int) -> None:
        """Note a key that is final for this process."""
        self.due = self.forked = False
        if workers.info():
            _own_keys.add(key)

    def saved(self, key: int) -> None:
        """Note a key that goes into a checkpoint or a copy."""
        if not self.given:
            _own_keys.add(key)

    def restored(self, given: bool, key: int) -> None:
        """Note the key of a checkpoint or a copy. Without a seed, only the process that saved it keeps it."""
        self.given, self.due, self.forked = given, True, key not in _own_keys

    def generator(self, key: int, draws: int) -> np.random.Generator:
        """One that depends on these two alone. A new one would cost more than a batch, so it is reset."""
        if self._generator is None or self._generator[0] != key:
            self._generator = key, np.random.default_rng(key % 2**64)
        state = int.from_bytes(hashlib.blake2s(b"%d %d" % (key, draws), digest_size=16).digest(), "big")
        self._generator[1].bit_generator.state = {
            "bit_generator": "PCG64",
            "state": {"state": state, "inc": 2 * (key % 2**64) + 1},
            "has_uint32": 0,
            "uinteger": 0,
        }
        return self._generator[1]


def _after_fork() -> None:
    global _unseeded
    _own_keys.clear()
    _unseeded = count()
    for seeding in _all:
        seeding.due = seeding.forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
