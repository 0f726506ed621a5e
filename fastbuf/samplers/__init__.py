"""Ways to choose the ids of a batch, for `sampler=`. Any function `(buffer, shape, random)` is one too."""

from fastbuf.samplers.decay import Decay
from fastbuf.samplers.distinct import Distinct
from fastbuf.samplers.fresh import Fresh
from fastbuf.samplers.per_env import PerEnv
from fastbuf.samplers.recent import Recent

__all__ = ["Decay", "Distinct", "Fresh", "PerEnv", "Recent"]
