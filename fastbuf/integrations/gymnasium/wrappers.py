"""The Gymnasium wrappers behind `fastbuf.record`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, SupportsFloat

import numpy as np
from gymnasium import Env, Wrapper
from gymnasium.error import ResetNeeded
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers import Autoreset

from fastbuf.envs import comes_from, read_env
from fastbuf.fields import Spec
from fastbuf.integrations.gymnasium import resets, values
from fastbuf.integrations.gymnasium.finals import FinalObservations, is_trusted
from fastbuf.integrations.gymnasium.masks import changed_rows, differ
from fastbuf.integrations.gymnasium.matching import Extras, check_buffer, end_episodes, lose_step
from fastbuf.integrations.gymnasium.pausing import Pausable
from fastbuf.integrations.gymnasium.resets import OLD_KEY
from fastbuf.integrations.gymnasium.simulators import Recorder
from fastbuf.integrations.gymnasium.values import Mask, ResetResult, SomeEnv, StepResult, copy_of
from fastbuf.integrations.recording import ADD_YOURSELF, ActT, ArrayT, ObsT, Writer
from fastbuf.nesting import leaves_of


def wrap(env: object, buffer: Writer, autoreset_mode: AutoresetMode | str | None) -> SomeEnv:
    """Return the recording wrapper that fits `env`."""
    if isinstance(env, VectorEnv):
        cls = RecordVectorEnv if _is_gymnasiums(env) else RecordOtherVectorEnv
        return cls(env, buffer, autoreset_mode)
    if isinstance(env, Env):
        if (count := _batch_size(env, buffer)) is not None:
            return RecordBatchedEnv(env, buffer, count, autoreset_mode)
        return RecordEnv(env, buffer, autoreset_mode)
    raise TypeError(
        f"env: got {type(env).__name__}, expected a gymnasium.Env or gymnasium.vector.VectorEnv. "
        f"{ADD_YOURSELF}"
    )


def _is_gymnasiums(env: VectorEnv) -> bool:
    """Whether the env within keeps to Gymnasium's rules and runs on the host, as ALE's does too."""
    base = env.unwrapped
    known = isinstance(base, SyncVectorEnv | AsyncVectorEnv) or resets.is_atari(base)
    return known or type(base).__module__.startswith("gymnasium.envs.classic_control.")


def _batch_size(env: Env, buffer: Writer) -> int | None:
    """The number of envs in a simulator that is a `gymnasium.Env`, or None for a single env."""
    if comes_from(env.unwrapped, "envpool"):  # which has num_envs only after 1.2.0
        return read_env(env).num_envs
    counts = [
        layer.num_envs for layer in values.layers_of(env) if getattr(layer, "num_envs", None) is not None
    ]
    if not counts:
        return None
    observations, _, count = read_env(env)
    if getattr(buffer, "num_envs", None) is not None:
        return int(counts[0])
    # A buffer without an env axis may have been made for the batched spaces, and stores a batch as one step.
    if count is None or (count == 1 and not resets.resets_like_isaac(env.unwrapped)):
        return None
    return None if count > 1 and observations is env.observation_space else count


class RecordEnv(Pausable, Wrapper[ObsT, ActT, ObsT, ActT]):
    """Adds every real step of one env to `buffer`. Made by `fastbuf.record`."""

    def __init__(
        self, env: Env[ObsT, ActT], buffer: Writer, autoreset_mode: AutoresetMode | str | None
    ) -> None:
        super().__init__(env)
        check_buffer(buffer, env, None, env.observation_space, env.action_space)
        self.buffer = buffer
        self._extras = Extras(buffer)
        self._autoreset = next(
            (layer for layer in values.layers_of(env) if isinstance(layer, Autoreset)), None
        )
        default = AutoresetMode.DISABLED if self._autoreset is None else AutoresetMode.NEXT_STEP
        self._mode = default if autoreset_mode is None else resets.parse_mode(autoreset_mode)
        self._obs: object = None  # our own copy; None while it is unknown
        self._ended = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[ObsT, dict[str, Any]]:
        self._obs = None
        self.buffer.end_episode()
        obs, info = values.checked_reset(self.env.reset(seed=seed, options=options))
        self._obs, self._ended = copy_of(obs), False
        return obs, info

    def step(self, action: ActT, **extras: object) -> tuple[ObsT, SupportsFloat, bool, bool, dict[str, Any]]:
        """Step the env and store the step, with `extras` (and `priority`) as `buffer.add` takes them."""
        obs, dummy = self._obs, self._ended
        if obs is None:
            raise ResetNeeded(resets.RESET_NEEDED)
        # Autoreset does not see an ending that comes from a wrapper around it, such as a TimeLimit.
        autoresets = (
            self._mode is AutoresetMode.NEXT_STEP if self._autoreset is None else self._autoreset.autoreset
        )
        if dummy and not autoresets:
            raise ResetNeeded(resets.ENDED.format("an env", "reset()"))
        extras = {} if self._pauses else self._extras.snapshot(extras)
        taken = copy_of(action)

        self._obs = None
        result = self.env.step(action)
        returned, reward, terminated, truncated, info = values.checked_step(result)
        next_obs = current = copy_of(returned)
        try:
            ended = bool(terminated or truncated)
        except (ValueError, RuntimeError) as error:
            raise ValueError(
                "the env returns several flags, as a batch of envs does, but the buffer is for one env. Give "
                "the env a num_envs, and build the buffer with from_env(env, capacity, num_envs=...)"
            ) from error
        if ended:
            key = OLD_KEY if OLD_KEY in info and "final_obs" not in info else "final_obs"
            if self._mode is AutoresetMode.SAME_STEP:
                if key not in info:
                    raise ValueError(resets.MISSING_FINAL)
                next_obs, ended = info[key], False
            # Wrappers for older agents repeat the returned observation under the older key.
            elif key in info and (key != OLD_KEY or differ(info[key], returned)):
                raise ValueError(resets.UNEXPECTED_FINAL.format(self._mode, key))
        self._obs, self._ended = current, ended

        if not (dummy or self._pauses):
            try:
                self.buffer.add(obs, taken, reward, next_obs, terminated, truncated, **extras)
            except BaseException as error:
                lose_step(self.buffer, error)
                raise
        return result


class RecordVectorEnv(Pausable, VectorWrapper, Generic[ObsT, ActT, ArrayT]):
    """Adds every real step of a vector env to `buffer`. Made by `fastbuf.record`."""

    _may_hide = False  # whether a wrapper may hide a flag on which the env resets. Older pickles lack it.
    _varying: Spec | None = None  # the observation's spec, if a leaf varies in length

    def __init__(
        self, env: VectorEnv[ObsT, ActT, ArrayT], buffer: Writer, autoreset_mode: AutoresetMode | str | None
    ) -> None:
        super().__init__(env)
        check_buffer(buffer, env, env.num_envs, env.single_observation_space, env.single_action_space)
        self.buffer = buffer
        self._extras = Extras(buffer)
        if any(leaf.varies for leaf in leaves_of(buffer.fields["obs"])):
            self._varying = buffer.fields["obs"]
        self._mode = resets.find_mode(env, autoreset_mode)
        base = env.unwrapped
        self._atari = resets.AtariResets(base) if resets.is_atari(base) else None
        self._final = FinalObservations(env) if self._mode is AutoresetMode.SAME_STEP else None
        self._obeys_mask = self._atari is not None or isinstance(base, SyncVectorEnv | AsyncVectorEnv)
        resets_itself = (
            isinstance(base, SyncVectorEnv | AsyncVectorEnv) and self._mode is not AutoresetMode.DISABLED
        )
        *wrappers, _ = values.layers_of(env)
        self._may_hide = resets_itself and not all(map(is_trusted, wrappers))
        # Without shared memory, AsyncVectorEnv's workers still take their dummy step after a reset().
        self._reset_keeps_dummy = (
            self._mode is AutoresetMode.NEXT_STEP
            and isinstance(base, AsyncVectorEnv)
            and not base.shared_memory
        )
        self._obs: object = None  # our own copy; None while it is unknown
        self._ended: Mask | None = None  # the envs that have ended and not yet been reset, if any

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[ObsT, dict[str, Any]]:
        mask = self._reset_mask(options)  # read first: the env pops it
        before, self._obs = self._obs, None
        end_episodes(self.buffer, mask)
        obs, info = values.checked_reset(self.env.reset(seed=seed, options=options))

        if mask is not None and not self._obeys_mask:
            changed = changed_rows(before, obs, self.num_envs, None) & ~mask
            if changed.any():
                raise ValueError(resets.IGNORED_MASK.format(self.env, f"env {changed.argmax()}"))
        if self._atari is not None:
            self._atari.since_last(info)
        if self._ended is not None and not self._reset_keeps_dummy:
            self._ended = None if mask is None else values.unless_empty(self._ended & ~mask)
        self._obs = copy_of(obs)
        return obs, info

    def step(self, actions: ActT, **extras: object) -> tuple[ObsT, ArrayT, ArrayT, ArrayT, dict[str, Any]]:
        """Step the envs and store the steps, with `extras` (and `priority`) as `buffer.add` takes them."""
        obs, dummy = self._obs, self._ended
        if obs is None:
            raise ResetNeeded(resets.RESET_NEEDED)
        if dummy is not None and self._mode is AutoresetMode.DISABLED:
            fix = "reset(options={'reset_mask': terminated | truncated})"
            raise ResetNeeded(resets.ENDED.format(f"env {np.argmax(dummy)}", fix))
        extras = {} if self._pauses else self._extras.snapshot(extras)
        taken = copy_of(actions)

        self._obs = None
        stepper = self._final or self.env
        result, unflagged = (
            self._watched(stepper.step, actions) if self._may_hide else (stepper.step(actions), None)
        )
        returned, reward, terminated, truncated, info = values.checked_step(result)
        next_obs = current = copy_of(returned)
        if self._varying is not None:
            next_obs = current = values.with_lists(self._varying, current)
        ended = values.endings(terminated, truncated)
        if self._atari is not None and (dummy is not None or ended is not None):
            # ALE's life_loss_info sets terminated without a reset, so its flags do not tell.
            was_reset = values.unless_empty(self._atari.since_last(info))
            dummy, ended = (was_reset, ended) if self._final is None else (None, was_reset)
        if unflagged is not None:
            ended = unflagged if ended is None else ended | unflagged
        if ended is not None:
            finals = values.info_column(info, "final_obs")
            if self._final is not None:
                next_obs, ended = self._final.merge(current, finals, ended), None
            elif finals is not None:
                raise ValueError(resets.UNEXPECTED_FINAL.format(self._mode, "final_obs"))
            elif (finals := values.info_column(info, OLD_KEY)) is not None:
                _check_sub_envs(finals, current, ended)
        self._obs, self._ended = current, ended
        if self._pauses:
            return result

        if dummy is not None:
            extras["where"] = ~dummy
        try:
            self.buffer.add(obs, taken, reward, next_obs, terminated, truncated, **extras)
        except BaseException as error:
            lose_step(self.buffer, error)
            raise
        if unflagged is not None:
            end_episodes(self.buffer, unflagged)
        return result

    def _watched(self, step: Callable[[ActT], StepResult], actions: ActT) -> tuple[StepResult, Mask | None]:
        """The result of a step, and the envs that Gymnasium resets although a wrapper hides their flags."""
        base, inner_step, hidden = self.env.unwrapped, self.env.unwrapped.step, None

        def note_flags(actions: ActT) -> StepResult:
            nonlocal hidden
            result = inner_step(actions)
            hidden = values.endings(result[2], result[3])
            return result

        with values.replaced(base, "step", note_flags):
            result = values.checked_step(step(actions))
        if hidden is not None and (shown := values.endings(result[2], result[3])) is not None:
            return result, values.unless_empty(hidden & ~shown)
        return result, hidden

    def _reset_mask(self, options: dict[str, object] | None) -> Mask | None:
        """Return which envs a reset with these options applies to, or None for all of them."""
        if not options or "reset_mask" not in options:
            return None
        mask = values.to_numpy(resets.read_reset_mask(options["reset_mask"], self.num_envs)).copy()
        if mask.all():
            return None
        if self._obs is None:
            raise ResetNeeded(resets.RESET_NEEDED)
        return mask


def _check_sub_envs(finals: object, returned: object, ended: Mask) -> None:
    """Refuse sub-envs that reset themselves behind the vector env's back, as those of older libraries do."""
    for index in ended.nonzero()[0].tolist():
        final = values.row_of(finals, index)
        if final is not None and differ(final, values.row_of(returned, index)):
            raise ValueError(
                f"env {index} has reset itself and left its final observation in info[{OLD_KEY!r}]. Remove "
                "its autoreset wrapper, and let the vector env reset it"
            )


class RecordOtherVectorEnv(Pausable, VectorWrapper, Generic[ObsT, ActT, ArrayT]):
    """Adds every real step of another library's vector env to `buffer`. Made by `fastbuf.record`."""

    def __init__(
        self, env: VectorEnv[ObsT, ActT, ArrayT], buffer: Writer, autoreset_mode: AutoresetMode | str | None
    ) -> None:
        super().__init__(env)
        check_buffer(buffer, env, env.num_envs, env.single_observation_space, env.single_action_space)
        self.buffer = buffer
        self._recorder = Recorder(env, buffer, env.num_envs, autoreset_mode)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> ResetResult:
        return self._recorder.reset(self.buffer, seed=seed, options=options)

    def step(self, actions: ActT, **extras: object) -> StepResult:
        """Step the envs and store the steps, with `extras` (and `priority`) as `buffer.add` takes them."""
        return self._recorder.step(None if self._pauses else self.buffer, actions, extras)


class RecordBatchedEnv(Pausable, Wrapper[ObsT, ActT, ObsT, ActT]):
    """Adds every real step of a `gymnasium.Env` with `num_envs` to `buffer`. Made by `fastbuf.record`."""

    def __init__(
        self, env: Env[ObsT, ActT], buffer: Writer, count: int, autoreset_mode: AutoresetMode | str | None
    ) -> None:
        super().__init__(env)
        # One env fits a buffer with or without an env axis.
        rows = None if count == 1 and getattr(buffer, "num_envs", 1) is None else count
        specs = read_env(env)
        check_buffer(buffer, env, rows, specs.obs, specs.action)
        self.buffer, self.num_envs = buffer, count
        self._recorder = Recorder(env, buffer, count, autoreset_mode)

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None, env_ids: object = None
    ) -> ResetResult:
        """Reset the envs. `env_ids` is passed on, to a simulator that takes it."""
        return self._recorder.reset(self.buffer, seed=seed, options=options, env_ids=env_ids)

    def step(self, action: ActT, **extras: object) -> StepResult:
        """Step the envs and store the steps, with `extras` (and `priority`) as `buffer.add` takes them."""
        return self._recorder.step(None if self._pauses else self.buffer, action, extras)
