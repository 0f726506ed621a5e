"""Record batched simulators and other libraries' vector envs, whose arrays may lie on a GPU."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode

from fastbuf.arrays import squeezed
from fastbuf.integrations.gymnasium import masks, quirks, resets, values
from fastbuf.integrations.gymnasium.findings import Findings
from fastbuf.integrations.gymnasium.masks import AnyMask, Gpu, is_cuda_tensor, unless_known_empty
from fastbuf.integrations.gymnasium.matching import Extras, end_episodes, lose_step
from fastbuf.integrations.gymnasium.values import Info, ResetResult, SomeEnv, StepResult, copy_of
from fastbuf.integrations.gymnasium.watch import Watch, watch_for
from fastbuf.integrations.recording import ADD_YOURSELF, Writer
from fastbuf.nesting import leaves_of

NEXT_STEP, SAME_STEP, DISABLED = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED

_NO_FINAL = (
    "The env resets inside step and gives no final observation, or one that its reset overwrites, or in "
    "Isaac Lab one whose history is a step old. So record drops each truncated step and ends its episode, "
    "and stores a terminated step with has_next=False. To keep all, return a copy in info['final_obs'] "
    "(from Isaac Lab 3.0: cfg.compute_final_obs = True, with no history or delay in the observations)."
)
_WAS_ASSUMED = resets.NO_MODE.format(
    "This env was pickled by fastbuf 0.2, which only assumed its autoreset mode", "env.env, env.buffer"
)
_PARTIAL_RESET = "reset(options={'reset_mask': terminated | truncated}), or with ManiSkill's 'env_idx',"


class _Outcome(NamedTuple):
    """How one step of all envs goes into the buffer."""

    next_obs: object
    placeholders: AnyMask | None = None  # the envs whose final observation is unknown
    stored: AnyMask | None = None  # None for all
    closed: AnyMask | None = None  # the envs whose episode ends without a stored flag


class Recorder:
    """The work of `reset` and `step`, for a `Wrapper` or a `VectorWrapper`.

    It is written in masks rather than in branches on flags, so that no step waits for a GPU.
    """

    _assumed = False  # True only in a pickle of 0.2.0, which lacks the next two
    _stale_finals = False
    _base_mode: AutoresetMode | None = None

    def __init__(self, env: SomeEnv, buffer: Writer, count: int, mode: AutoresetMode | str | None) -> None:
        if any(leaf.varies for leaf in leaves_of(buffer.fields["obs"])):
            raise ValueError(
                "record knows how values of varying length are batched only for Gymnasium's own vector envs. "
                f"{ADD_YOURSELF}"
            )
        self._mode = resets.find_mode(env, mode)
        self._env, self._count, self._extras = env, count, Extras(buffer)
        self._watch = watch_for(env, values.is_passive, count) if self._mode is SAME_STEP else None
        *_, base = values.layers_of(env)
        quirks.check_pool(base)
        self._like_isaac, self._base_mode = resets.resets_like_isaac(base), resets.declared_mode(base)
        self._stale_finals = self._like_isaac and quirks.has_history(base)
        self._findings = Findings()
        self._gpu: Gpu = None  # where the masks lie, if not on the host
        self._obs: object = None  # our own copy; None while it is unknown
        self._ended: AnyMask | None = None  # the envs that have ended, and that the caller has not reset
        self._final_mask: object = None  # the latest that the env gave

    def reset(self, buffer: Writer, **arguments: Any) -> ResetResult:
        """Reset the env with those arguments that are not None, and end the episodes that this interrupts."""
        if self._assumed:
            raise ValueError(_WAS_ASSUMED)
        given = {name: value for name, value in arguments.items() if value is not None}
        options = given.get("options", {})
        chosen = self._chosen(options, given.get("env_ids"))  # read first: the env may pop it
        by_mask = chosen is not None and "reset_mask" in options
        # Isaac Lab ignores all options, and resets every env.
        may_be_ignored = by_mask or (self._like_isaac and "env_idx" in options)
        if chosen is None:
            given.pop("env_ids", None)
        elif "env_ids" in given:
            quirks.check_takes_env_ids(self._env)
        before, self._obs = self._obs, None
        end_episodes(buffer, chosen)
        result = (
            quirks.reset_past_checkers(self._env, given) if "env_ids" in given else self._env.reset(**given)
        )
        obs, info = values.checked_reset(result)
        if by_mask and self._count > 1:
            obs = quirks.all_rows(before, obs, info, self._count)
        if chosen is None:
            # A host buffer waits for the GPU anyway, and errors are better raised at once.
            first = next(filter(is_cuda_tensor, values.arrays_in(obs)), None)
            self._gpu = (
                first.device if first is not None and getattr(buffer, "backend", "") == "cupy" else None
            )
            self._ended = None
        elif self._ended is not None:
            self._ended = unless_known_empty(self._ended & ~chosen)
        if chosen is not None and may_be_ignored:
            changed = masks.changed_rows(before, obs, self._count, self._gpu) & ~chosen
            self._findings.refuse(changed, resets.IGNORED_MASK.format(self._env, _name_one(changed)))
        self._obs = copy_of(obs)
        return result

    def _chosen(self, options: Mapping[str, object], env_ids: object) -> AnyMask | None:
        """The mask of the envs that a reset applies to, or None for all of them."""
        if "reset_mask" in options:
            chosen = self._mask(resets.read_reset_mask(options["reset_mask"], self._count))
        elif options.get("env_idx") is not None:
            chosen = masks.mask_at("env_idx", options["env_idx"], self._count, self._gpu)
        elif env_ids is not None:
            chosen = masks.mask_at("env_ids", env_ids, self._count, self._gpu)
        else:
            return None
        # With no observation to go on from, a wait for the GPU costs nothing.
        if (self._obs is None or self._gpu is None) and chosen.all():
            return None
        if self._obs is None:
            raise ResetNeeded(resets.RESET_NEEDED)
        return chosen

    def step(self, buffer: Writer | None, actions: object, extras: dict[str, object]) -> StepResult:
        """Step the env and store the step. With no buffer, only keep track of the env."""
        if self._assumed:
            raise ValueError(_WAS_ASSUMED)
        obs, after, findings = self._obs, self._ended, self._findings
        if obs is None:
            raise ResetNeeded(resets.RESET_NEEDED)
        extras = {} if buffer is None else self._extras.snapshot(extras)
        if after is not None and self._mode is DISABLED:
            findings.refuse(after, resets.ENDED.format(_name_one(after), _PARTIAL_RESET), ResetNeeded)
        taken = copy_of(actions)

        self._obs = None
        result = self._env.step(actions) if self._watch is None else self._watch.step(actions, self._gpu)
        returned, reward, terminated, truncated, info = values.checked_step(result)
        current = copy_of(returned)
        cut = self._mask(truncated)
        ended = self._mask(terminated) | cut
        key, finals = resets.find_finals(info)

        if self._mode is not SAME_STEP:
            if finals is not None:
                self._check_no_reset(key, finals, returned, ended)
            stored = ~after if after is not None and self._mode is NEXT_STEP else None
            outcome = _Outcome(current, None, stored)
        elif finals is not None or self._watch is not None or unless_known_empty(ended) is not None:
            outcome = self._same_step(returned, current, info, ended, cut)
        else:
            outcome = _Outcome(current)
        if self._gpu is not None:
            findings.poll()
        self._obs, self._ended = current, unless_known_empty(ended)
        if buffer is None:
            return result

        if outcome.placeholders is not None:
            extras["has_next"] = ~outcome.placeholders
        if outcome.stored is not None:
            extras["where"] = outcome.stored
        if (halted := findings.halted) is not None:
            extras["where"] = self._mask(~halted) if outcome.stored is None else outcome.stored & ~halted
        try:
            buffer.add(obs, taken, reward, outcome.next_obs, terminated, truncated, **extras)
        except BaseException as error:
            lose_step(buffer, error)
            raise
        if outcome.closed is not None:
            end_episodes(buffer, outcome.closed)
        findings.report()
        return result

    def _check_no_reset(self, key: str, finals: object, returned: object, ended: AnyMask) -> None:
        """Wrappers for older agents repeat the returned observation under the older key, harmlessly."""
        if key == resets.OLD_KEY:
            finals, _ = self._dense(key, finals, returned)
            ended = ended & masks.changed_rows(finals, returned, self._count, self._gpu)
        self._findings.refuse(ended, resets.UNEXPECTED_FINAL.format(self._mode, key))

    def _same_step(
        self, returned: object, current: object, info: Info, ended: AnyMask, cut: AnyMask
    ) -> _Outcome:
        """Work out what to store of a step in which some envs may have reset."""
        key, finals = resets.find_finals(info)
        watch = self._watch
        # A wrapper may hide the simulator's flags, or add its own, for which there is no final observation.
        own = watch.ended if watch is not None and self._resets_within(watch, finals) else ended
        marked = values.info_column(info, f"_{key}")
        if marked is not None:
            # An info that lives on from step to step may hold the mask of an earlier one.
            is_new, self._final_mask = marked is not self._final_mask, marked
            marked = self._mask([bool(mark) for mark in marked] if type(marked) is list else marked)
            own = marked if is_new else marked & own
        was_reset = ended if own is ended else ended | own
        next_obs, unknown = current, was_reset
        if finals is not None and not self._stale_finals:
            if watch is not None:
                self._findings.refuse(own & watch.forgot(finals, self._gpu), watch.message)
            if not (resets.is_overwritten(finals, returned) or (watch is not None and watch.overwritten)):
                finals, given = self._dense(key, finals, returned)
                known = own if given is None else own & given
                next_obs = masks.select(known, finals, current)
                if known is was_reset:
                    return _Outcome(next_obs)
                unknown = was_reset & ~known
        self._findings.warn(unknown, _NO_FINAL)
        if was_reset is ended:
            dropped = closed = unknown & cut
        else:
            dropped = unknown & (cut | ~ended)
            closed = dropped | (was_reset & ~ended)
        return _Outcome(next_obs, unless_known_empty(unknown), ~dropped, unless_known_empty(closed))

    def _resets_within(self, watch: Watch, finals: object) -> bool:
        """Whether the simulator's own flags may have reset it, rather than a wrapper that acts on others."""
        if self._base_mode is not None:
            return self._base_mode is SAME_STEP
        return self._like_isaac or finals is None or watch.gave_finals

    def _dense(self, key: str, finals: Any, returned: object) -> tuple[object, AnyMask | None]:
        """Final observations nested and batched like `returned`, and the mask of those given, or None."""
        if values.is_list(finals):
            dense, given = copy_of(returned), [final is not None for final in finals]
            if len(given) == self._count:
                for index in np.flatnonzero(given).tolist():
                    values.set_row(dense, index, finals[index])
                return dense, self._mask(given)
        elif _is_like(finals, returned):
            return finals, None
        if self._watch is not None:
            raise ValueError(self._watch.message)
        raise ValueError(
            f"info[{key!r}] is not nested and shaped like the observations. Give it a row for each of the "
            f"{self._count} envs, whether or not they ended"
        )

    def _mask(self, flags: object) -> AnyMask:
        return masks.mask_of(flags, self._count, self._gpu)


def _name_one(mask: AnyMask) -> str:
    return "an env" if is_cuda_tensor(mask) else f"env {mask.argmax()}"


def _is_like(a: Any, b: Any) -> bool:
    if isinstance(b, Mapping):
        return (
            isinstance(a, Mapping)
            and len(a.keys()) == len(b.keys())
            and all(_is_like(a.get(key, None), part) for key, part in b.items())
        )
    if isinstance(b, tuple):
        return isinstance(a, tuple) and len(a) == len(b) and all(map(_is_like, a, b))
    return hasattr(a, "shape") and squeezed(tuple(a.shape)) == squeezed(tuple(np.shape(b)))
