"""Check a buffer's options against the algorithm that it serves.

SB3 tells a custom buffer neither its `n_steps` nor its `gamma`. So the algorithm is looked up in the call
stack, which is the only way to keep either from being dropped unnoticed.
"""

import inspect
from types import FrameType
from typing import Any

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from fastbuf._util import options

DEFAULT_GAMMA = 0.99  # that of every algorithm in SB3
_STOCK_PACKAGES = ("stable_baselines3", "sb3_contrib")

UNWEIGHTED = (
    "{} neither updates priorities nor uses their weights, so it cannot train on a prioritized buffer. Use "
    "fastbuf.integrations.sb3.PrioritizedDQN, or write a train() that calls sample_weighted and "
    "update_priorities."
)


def calling_algorithm(buffer: Any) -> Any:
    """The algorithm whose own code called this method of `buffer`, or None if another's did."""
    frame: FrameType | None = inspect.currentframe()
    while frame and (frame.f_globals is globals() or frame.f_locals.get("self") is buffer):
        frame = frame.f_back
    caller = frame.f_locals.get("self") if frame else None
    return caller if isinstance(caller, OffPolicyAlgorithm) else None


def check_n_steps(algorithm: Any, n_steps: int) -> None:
    if algorithm.n_steps not in (1, n_steps):
        raise ValueError(
            f"{type(algorithm).__name__} has n_steps={algorithm.n_steps}, but its buffer has "
            f"n_steps={n_steps}, and SB3 does not pass the option on to a custom buffer. Give it only as "
            f"replay_buffer_kwargs={{'n_steps': {algorithm.n_steps}}}."
        )


def shared_gamma(algorithm: Any, gamma: float | None) -> float:
    """The discount factor, which the algorithm, the buffer's options or both may give."""
    if gamma is None:
        return options.real("gamma", algorithm.gamma, 0.0, 1.0)
    if algorithm.gamma not in (DEFAULT_GAMMA, gamma):
        raise ValueError(
            f"{type(algorithm).__name__} has gamma={algorithm.gamma}, but replay_buffer_kwargs has "
            f"gamma={gamma}. Leave the latter out: the buffer takes the algorithm's."
        )
    return gamma


def check_uses_priorities(algorithm: Any) -> None:
    if type(algorithm).train.__module__.partition(".")[0] in _STOCK_PACKAGES:
        raise ValueError(UNWEIGHTED.format(type(algorithm).__name__))
