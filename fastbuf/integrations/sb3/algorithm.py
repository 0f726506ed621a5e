"""Check a buffer's options against the algorithm that it serves.

SB3 tells a custom buffer neither its `n_steps` nor its `gamma`. So the algorithm is looked up in the call
stack, which is the only way to keep either from being dropped unnoticed. Nor does SB3 tell of the resets that
`learn` makes.
"""

import sys
from types import FrameType

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from fastbuf._util import options

DEFAULT_GAMMA = 0.99  # that of every algorithm in SB3
_STOCK_PACKAGES = ("stable_baselines3", "sb3_contrib")

UNWEIGHTED = (
    "{} neither updates priorities nor uses their weights, so it cannot train on a prioritized buffer. Use "
    "fastbuf.integrations.sb3.PrioritizedDQN, or write a train() that calls sample_weighted and "
    "update_priorities."
)


def calling_algorithm(buffer: object) -> OffPolicyAlgorithm | None:
    """The algorithm whose own code called this method of `buffer`, or None if other code did."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_locals.get("self") is buffer:
        frame = frame.f_back
    caller = frame.f_locals.get("self") if frame else None
    return caller if isinstance(caller, OffPolicyAlgorithm) else None


def algorithm_in(method: str, buffer_method: str) -> OffPolicyAlgorithm | None:
    """The algorithm whose `method` called `buffer_method`, or None.

    It goes by names, which is quicker than `calling_algorithm` in a loop that has no algorithm.
    """
    try:
        frame: FrameType | None = sys._getframe(2)
    except ValueError:  # the buffer's method is at the bottom of the stack
        return None
    while frame and (name := frame.f_code.co_name) == buffer_method:  # an override in a subclass
        frame = frame.f_back
    if frame is None or name != method:
        return None
    caller = frame.f_locals.get("self")
    return caller if isinstance(caller, OffPolicyAlgorithm) else None


def check_n_steps(algorithm: OffPolicyAlgorithm, n_steps: int) -> None:
    if algorithm.n_steps not in (1, n_steps):
        raise ValueError(
            f"{type(algorithm).__name__} has n_steps={algorithm.n_steps}, but its buffer has "
            f"n_steps={n_steps}, and SB3 does not pass the option on to a custom buffer. Give it only as "
            f"replay_buffer_kwargs={{'n_steps': {algorithm.n_steps}}}."
        )


def shared_gamma(algorithm: OffPolicyAlgorithm, gamma: float | None) -> float:
    """The discount factor, which the algorithm, the buffer's options or both may give."""
    if gamma is None:
        return options.real("gamma", algorithm.gamma, 0.0, 1.0)
    if algorithm.num_timesteps and algorithm.gamma == DEFAULT_GAMMA:
        algorithm.gamma = gamma  # a model that 0.2 saved may have trained with its buffer's alone
    if algorithm.gamma != gamma:
        raise ValueError(
            f"{type(algorithm).__name__} has gamma={algorithm.gamma}, but replay_buffer_kwargs has "
            f"gamma={gamma}. Give it only as {type(algorithm).__name__}(..., gamma={gamma}): the buffer "
            "takes the algorithm's."
        )
    return gamma


def check_gamma(algorithm: OffPolicyAlgorithm, gamma: float) -> None:
    if algorithm.gamma != gamma:
        raise ValueError(
            f"{type(algorithm).__name__} has gamma={algorithm.gamma}, but its buffer was given "
            f"gamma={gamma}. Choose one: model.replay_buffer.gamma = {algorithm.gamma}, or "
            f"model.gamma = {gamma}."
        )


def check_uses_priorities(algorithm: OffPolicyAlgorithm) -> None:
    if type(algorithm).train.__module__.partition(".")[0] in _STOCK_PACKAGES:
        raise ValueError(UNWEIGHTED.format(type(algorithm).__name__))
