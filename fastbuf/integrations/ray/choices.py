"""Uniform choices over all shards: the learner deals the draws out, and each shard picks its own."""

import math
from typing import Any

import numpy as np

from fastbuf._storage import inputs
from fastbuf._storage.protocol import Pick
from fastbuf.arrays import Array, Shape
from fastbuf.choices import Choices
from fastbuf.integrations.ray.source import ShardedCore


class ShardedChoices(Choices):
    """Its ids are NumPy arrays."""

    consecutive = False
    _core: ShardedCore

    def _pick(self, shape: Shape, seed: int, newest: int, env_ids: Any, distinct: bool) -> Any:
        core, random = self._core, np.random.default_rng(seed)
        envs = None if env_ids is None else inputs.read_integers("env_ids", env_ids).reshape(-1)
        with core.lock, core.links.holding():
            if envs is None:
                reach, homes = self._deal(shape, random, Pick(seed, newest, None, distinct))
            else:
                inputs.check_envs(envs, core.recipe.num_envs, distinct=False)
                reach, homes = [0] * core.recipe.shards, core.recipe.shard_of(envs)
            # Distinct ids are picked for each minibatch. Of a shard's picks for one, the first are used.
            homes = homes.reshape(-1, shape[-1] if distinct else homes.size)
            calls, used = {}, {}
            for shard in np.unique(homes).tolist():
                counts = (homes == shard).sum(1, keepdims=True)
                used[shard] = np.arange(counts.max()) < counts
                own = None if envs is None else envs[None][homes == shard][None]
                how = Pick(int(random.integers(2**63)), reach[shard] if newest else 0, own, distinct)
                calls[shard] = (self._window, used[shard].shape, how)
            ids = np.empty(homes.shape, np.int64)
            for shard, picked in zip(calls, core.links.ask("pick", calls), strict=True):
                ids[homes == shard] = picked[used[shard]]
        return ids.reshape(shape)

    def _deal(self, shape: Shape, random: np.random.Generator, how: Pick) -> tuple[list[int], Array]:
        """How many of each shard's newest rows count, and the shard of each draw."""
        links, recipe, window = self._core.links, self._core.recipe, self._window
        reach, only_some = [recipe.capacity] * recipe.shards, bool(window and window.whole)
        if how.newest or not only_some:
            links.ask_all("nothing")
            reach = links.sizes()
        if how.newest:
            reach = _newest(how.newest, reach, [len(recipe.envs_of(s)) for s in range(recipe.shards)])
        calls = {shard: (window, rows) for shard, rows in enumerate(reach)}
        ends = np.cumsum(links.ask("count", calls) if only_some else reach, dtype=np.int64)
        if (total := int(ends[-1])) < (shape[-1] if how.distinct else 1):
            raise inputs.nothing_to_pick(range(sum(links.sizes())), window, shape, how, None)
        if how.distinct:
            ranks = np.array(
                [random.choice(total, shape[-1], replace=False) for _ in range(math.prod(shape[:-1]))]
            )
        else:
            ranks = random.integers(total, size=shape)
        return reach, ends.searchsorted(ranks, "right")


def _newest(rows: int, sizes: list[int], envs: list[int]) -> list[int]:
    """Divide rows among shards in proportion to their envs. What one does not hold goes to the others."""
    shares, left = [0] * len(sizes), sum(envs)
    for shard in sorted(range(len(sizes)), key=lambda shard: sizes[shard] / envs[shard]):
        shares[shard] = min(sizes[shard], rows * envs[shard] // left)
        rows, left = rows - shares[shard], left - envs[shard]
    return shares
