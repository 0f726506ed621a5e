"""`Recent`: draw from the newest rows."""

from fastbuf._read.picks import Described
from fastbuf._storage.protocol import Pick
from fastbuf._util import options


class Recent(Described):
    """Draws uniformly among the `newest` rows, as in emphasizing recent experience (Wang and Ross, 2019).

    Sequences start at those of these rows that count.
    """

    _options = ("newest",)

    def __init__(self, newest: int, *, ignore_priorities: bool = False) -> None:
        super().__init__(ignore_priorities=ignore_priorities)
        self.newest = newest

    @property
    def newest(self) -> int:
        """How many rows to draw among, or all if fewer are held. It can be assigned at any time."""
        return self._newest

    @newest.setter
    def newest(self, newest: int) -> None:
        self._newest = options.whole("newest", newest, 1, 2**63)

    @property
    def _pick(self) -> Pick:
        return Pick(newest=self._newest)
