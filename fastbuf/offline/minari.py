"""Read a `minari.MinariDataset` through its API, which decodes images and honours filters."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from fastbuf.fields import Spec, read_spec
from fastbuf.nesting import map_leaves
from fastbuf.offline.steps import Chunk, Request, Steps
from fastbuf.offline.table import read_table


def is_dataset(source: Any) -> bool:
    return hasattr(source, "iterate_episodes") and hasattr(source, "total_steps")


def read_minari(dataset: Any, request: Request) -> Steps:
    """One episode is in memory at a time."""
    name = f"the Minari dataset {dataset.id}"
    if request.alignment or request.max_episode_steps:
        raise ValueError("A Minari dataset knows its episodes. Leave out alignment= and max_episode_steps=.")
    request = replace(
        request,
        obs=request.obs or _declared(dataset.observation_space, "obs", request),
        action=request.action or _declared(dataset.action_space, "action", request),
    )
    episodes = (read_table(_table(episode), name, request) for episode in dataset.iterate_episodes())
    first = next(episodes, None)
    if first is None:
        raise ValueError(f"There are no episodes in {name}. Check the filter that made it.")

    def chunks() -> Iterator[Chunk]:
        yield from first.chunks
        for episode in episodes:
            yield from episode.chunks

    return Steps(first.specs, replace(first.report, rows=int(dataset.total_steps)), chunks())


def _declared(space: Any, role: str, request: Request) -> "Spec | None":
    if role in request.keys:
        return None
    try:
        return read_spec(space, role)
    except ValueError as error:
        group = "observations" if role == "obs" else "actions"
        raise ValueError(
            f"{error} Or load only some parts, as in keys={{{role!r}: {{'image': '{group}/image'}}}}."
        ) from None


def _table(episode: Any) -> dict[str, Any]:
    steps = len(episode.rewards)

    def of_steps(info: Any) -> Any:  # the first of T + 1 came from the reset
        return info[1:] if getattr(info, "shape", ())[:1] == (steps + 1,) else info

    table = {
        "observations": map_leaves(lambda obs: obs[:-1], episode.observations),
        "next_observations": map_leaves(lambda obs: obs[1:], episode.observations),
        "actions": episode.actions,
        "rewards": episode.rewards,
        "terminations": episode.terminations,
        "truncations": episode.truncations,
    }
    return table | ({"infos": map_leaves(of_steps, episode.infos)} if episode.infos else {})
