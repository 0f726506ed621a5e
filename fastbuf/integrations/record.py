"""`fastbuf.record`, kept apart from its wrappers so that importing fastbuf does not load Gymnasium."""

from __future__ import annotations

from typing import TYPE_CHECKING, overload

from fastbuf._util.extras import require
from fastbuf.integrations.recording import ADD_YOURSELF, ActT, ArrayT, ObsT, Writer

if TYPE_CHECKING:
    from gymnasium import Env
    from gymnasium.vector import AutoresetMode, VectorEnv

    from fastbuf.integrations.gymnasium.wrappers import RecordEnv, RecordVectorEnv


@overload
def record(
    env: VectorEnv[ObsT, ActT, ArrayT], buffer: Writer, *, autoreset_mode: AutoresetMode | str | None = None
) -> RecordVectorEnv[ObsT, ActT, ArrayT]: ...


@overload
def record(
    env: Env[ObsT, ActT], buffer: Writer, *, autoreset_mode: AutoresetMode | str | None = None
) -> RecordEnv[ObsT, ActT]: ...


def record(env: object, buffer: Writer, *, autoreset_mode: AutoresetMode | str | None = None) -> object:
    """Wrap a Gymnasium env, vector env or batched simulator so that every real step is added to `buffer`.

    Each step is stored with its true final observation in all three autoreset modes, and each `reset` ends
    the open episodes that it interrupts. Apply this wrapper last: it stores what it sees, and only the
    outermost wrapper can take extras, as in `env.step(action, log_prob=...)`. To evaluate on the same env,
    use `with env.paused():`, which ends the open episodes and stores nothing inside the block.

    A simulator that resets inside `step` and gives no final observation loses its truncated steps, with one
    `BufferWarning`, and its terminated steps get `has_next=False`. With CUDA tensors and `backend="cupy"`,
    recording does not wait for the GPU.

    Args:
        env: A `gymnasium.Env`, which may have `num_envs`, or a `gymnasium.vector.VectorEnv`. Reset it after
            wrapping.
        buffer: A `ReplayBuffer` that matches the env, such as `ReplayBuffer.from_env(env, capacity)`, or
            an actor's writer for one.
        autoreset_mode: An `AutoresetMode` or its name, for an env that declares the wrong one, or for a
            vector env or simulator that declares none and is not of a known class.

    Raises:
        ValueError: The buffer does not match the env, or the env cannot be recorded exactly.
        ImportError: Gymnasium is missing, or older than 1.1.
    """
    gymnasium = require("gymnasium", "fastbuf.record", "gymnasium", otherwise=ADD_YOURSELF)
    if not hasattr(gymnasium.vector, "AutoresetMode"):
        raise ImportError(
            f"fastbuf.record needs Gymnasium 1.1 or later, whose envs say how they reset, but this is "
            f"{gymnasium.__version__}. Upgrade it, or do without record. {ADD_YOURSELF}"
        )
    from fastbuf.integrations.gymnasium.wrappers import wrap

    return wrap(env, buffer, autoreset_mode)
