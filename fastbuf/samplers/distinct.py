"""`Distinct`: draw without replacement."""

from fastbuf._read.picks import Described
from fastbuf._storage.protocol import Pick


class Distinct(Described):
    """Draws uniformly, with no id twice in a minibatch, as `random.sample` does."""

    _pick = Pick(distinct=True)
