"""How the loss of a shard is reported."""


class ShardLostWarning(RuntimeWarning):
    """A shard's process ended, and a new one has taken its place with the rows of the last save."""


class ShardLostError(RuntimeError):
    """A shard is gone, and Ray does not restart it."""
