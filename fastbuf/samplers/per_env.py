"""`PerEnv`: draw equally from every env."""

from fastbuf._read.picks import Described
from fastbuf._storage.protocol import Pick


class PerEnv(Described):
    """Splits a minibatch into equal consecutive blocks, and draws block e uniformly from env e alone."""

    _pick = Pick(per_env=True)
