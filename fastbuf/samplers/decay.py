"""`Decay`: draw newer rows more often."""

from fastbuf._read.picks import Described, read_half_life
from fastbuf._storage.protocol import Pick


class Decay(Described):
    """Draws a row with probability proportional to `0.5 ** (age / half_life)`, and needs no priorities.

    A row's age is the number of rows that were added after it. Sequences go by the age of their start.
    """

    _options = ("half_life",)

    def __init__(self, half_life: float, *, ignore_priorities: bool = False) -> None:
        super().__init__(ignore_priorities=ignore_priorities)
        self.half_life = half_life

    @property
    def half_life(self) -> float:
        """In rows over all envs. It can be assigned at any time."""
        return self._half_life

    @half_life.setter
    def half_life(self, half_life: float) -> None:
        self._half_life = read_half_life(half_life)

    @property
    def _pick(self) -> Pick:
        return Pick(half_life=self._half_life)
