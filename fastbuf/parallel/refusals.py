"""The one step that a writer accepts and its buffer cannot: its priority is too large for a newer alpha."""

from fastbuf.priority import Prioritized


def left_out(options: Prioritized, priorities: list[float]) -> ValueError:
    """The report of the steps with these priorities."""
    most = options.limit / 2  # which stays below it when it is rounded
    return ValueError(
        f"Left out {len(priorities):,} of the steps that writers sent, and ended their episodes: with "
        f"alpha={options.alpha:g}, the priority {max(priorities):.3g} would overflow the total mass. The "
        f"other steps have arrived. Lower alpha, or send priority=np.minimum(abs(p), {most:.0e})."
    )
