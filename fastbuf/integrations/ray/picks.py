"""The choices of samplers over all shards: the learner deals the draws out, and each shard picks its own."""

import math

import numpy as np

from fastbuf._storage import inputs
from fastbuf._storage.batches import Window
from fastbuf._storage.protocol import Pick
from fastbuf.arrays import Array, Shape
from fastbuf.integrations.ray.links import ShardLinks
from fastbuf.integrations.ray.recipe import Recipe


def pick(links: ShardLinks, recipe: Recipe, window: Window | None, shape: Shape, how: Pick) -> Array:
    """As `Reader.pick`. The shards must be holding their rows."""
    random = np.random.default_rng(how.seed)
    envs = None if how.env_ids is None else inputs.read_integers("env_ids", how.env_ids).reshape(-1)
    # A shard gets its envs' share of all new rows, so its own age so much more slowly.
    half_lives = [how.half_life * len(recipe.envs_of(s)) / recipe.num_envs for s in range(recipe.shards)]
    if how.half_life:
        logs = np.array(links.ask("log_mass", {s: (window, each) for s, each in enumerate(half_lives)}))
        if logs.max() == -math.inf:
            raise inputs.nothing_to_pick(range(sum(links.sizes())), window, shape, how, None)
        masses = np.exp(logs - logs.max())
        reach, homes = [0] * recipe.shards, random.choice(recipe.shards, shape, p=masses / masses.sum())
    elif envs is None:
        reach, homes = _deal(links, recipe, window, shape, how, random)
    else:
        inputs.check_envs(envs, recipe.num_envs, distinct=False)
        reach, homes = [0] * recipe.shards, recipe.shard_of(envs)
    # Distinct ids are picked for each minibatch. Of a shard's picks for one, the first are used.
    homes = homes.reshape(-1, shape[-1] if how.distinct else homes.size)
    calls, used = {}, {}
    for shard in np.unique(homes).tolist():
        counts = (homes == shard).sum(1, keepdims=True)
        used[shard] = np.arange(counts.max()) < counts
        own_envs = None if envs is None else envs[None][homes == shard][None]
        own = Pick(int(random.integers(2**63)), reach[shard] if how.newest else 0, own_envs, how.distinct)
        calls[shard] = (window, used[shard].shape, own._replace(half_life=half_lives[shard]))
    ids = np.empty(homes.shape, np.int64)
    for shard, picked in zip(calls, links.ask("pick", calls), strict=True):
        ids[homes == shard] = picked[used[shard]]
    return ids.reshape(shape)


def _deal(
    links: ShardLinks,
    recipe: Recipe,
    window: Window | None,
    shape: Shape,
    how: Pick,
    random: np.random.Generator,
) -> tuple[list[int], Array]:
    """How many of each shard's newest rows count, and the shard of each draw."""
    reach, only_some = [recipe.capacity] * recipe.shards, bool(window and window.rule)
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
