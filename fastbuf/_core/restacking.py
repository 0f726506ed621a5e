"""Copy every row of a buffer into one that stores observations otherwise, with the same ids and episodes."""

import numpy as np

from fastbuf._core.columns import chunks
from fastbuf._core.core import Core
from fastbuf._core.subsets import resume
from fastbuf._storage.blocks import as_runs
from fastbuf._storage.derived import ENV_ID, TIMESTEP
from fastbuf._storage.layout import FIRST_FIELD, IDS
from fastbuf._storage.protocol import EACH_ENV
from fastbuf._storage.schema import Steps
from fastbuf._storage.structs import Head

_CARRIED = ("key", "draws", "sampled", "stale_updates", "episodes", "breaks", "beta", "max_priority")


def copy_rows(old: Core[Steps], new: Core[Steps]) -> None:
    """`old` is on the host, and `new` is empty and as large. Nobody else has either yet."""
    s, held = old.store.state(), old.held()
    new.set_state(count=s.oldest, oldest=s.oldest, origin=s.origin, flags_go_on=True)
    plan = old.plan([*old.schema.fields, "has_next"], adds=("env_id", "timestep"), target="host")
    seen = np.zeros(old.layout.envs, bool)
    for _, batch in chunks(old, plan, held):
        envs, timesteps = batch[plan.batch.extra + ENV_ID], batch[plan.batch.extra + TIMESTEP]
        for run, env in as_runs(envs, timesteps == 0):
            firsts = np.arange(run.start, run.stop if env == EACH_ENV else run.start + 1)
            new.store.end_episodes(envs[firsts[timesteps[firsts] == 0]])
            for row in firsts[(timesteps[firsts] > 0) & ~seen[envs[firsts]]].tolist():
                resume(new, int(envs[row]), int(timesteps[row]), batch, row)
            seen[envs[firsts]] = True
            priorities = old.store.priorities(batch[IDS][run]) if s.prioritized else None
            columns = [batch[column][run] for column in range(FIRST_FIELD, len(old.layout.inputs))]
            values = (None, envs[run] if env == EACH_ENV else None, None, priorities, *columns)
            new.store.add(values, run.stop - run.start, env)
    heads = np.empty(old.layout.envs, Head)
    old.store.read(s.heads.address, heads)
    new.store.end_episodes(np.flatnonzero(~heads["open"]))
    new.set_state(flags_go_on=False, **{name: getattr(s, name) for name in _CARRIED})
    new.max_assigned = old.max_assigned
    new.seeding.restored(old.seeding.given, s.key)
    # The counters take in evicted rows, whose observations are not known.
    new.adviser.review_stacks(new, len(held), new.counters().unshifted)
