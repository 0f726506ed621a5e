"""Read the spaces of one env, and the number of envs, off an env or a simulator."""

import inspect
from typing import Any, NamedTuple

from fastbuf.fields import Field, Spec, leaves, like, read_spec

_SPACES = ("observation_space", "action_space")


class EnvSpecs(NamedTuple):
    """The spaces or specs of one env, and the number of envs if there is an env axis."""

    obs: object
    action: object
    num_envs: int | None


def comes_from(env: object, *packages: str) -> bool:
    """Whether the class of `env`, or a base of it, is defined in one of these packages."""
    prefixes = tuple(f"{package}." for package in packages)
    return any(f"{cls.__module__}.".startswith(prefixes) for cls in type(env).__mro__)


def read_env(env: Any) -> EnvSpecs:
    spaces = [getattr(env, f"single_{name}", None) or getattr(env, name, None) for name in _SPACES]
    if any(space is None for space in spaces):
        raise TypeError(
            f"from_env needs an env with observation_space and action_space, but got a {type(env).__name__}. "
            "Make one with gymnasium.make or gymnasium.make_vec."
        )
    if any(map(inspect.isroutine, spaces)):
        raise TypeError(
            f"{type(env).__name__} has a space for each agent, as PettingZoo's envs do. For agents with the "
            "same spaces, make ReplayBuffer(capacity, env.observation_space(agent), env.action_space(agent), "
            "num_envs=len(env.possible_agents)), and add a row for each live agent, with its place in "
            "possible_agents as env_ids. Otherwise make a buffer for each agent."
        )
    if comes_from(pool := getattr(env, "unwrapped", env), "envpool"):  # whose spaces are always one env's
        return EnvSpecs(spaces[0], spaces[1], len(pool))
    # A gymnasium.Env may be a batch of envs all the same.
    batched = _read_batched(env) if hasattr(env, "get_wrapper_attr") else None
    return batched or EnvSpecs(spaces[0], spaces[1], getattr(env, "num_envs", None))


def _read_batched(env: Any) -> EnvSpecs | None:
    """Read a simulator such as Isaac Lab or ManiSkill. Wrappers hide its attributes, but not its spaces."""
    counter = _layer_with(env, "num_envs")
    if counter is None or (count := counter.num_envs) is None:
        return None
    # Behind wrappers, one env passes for a plain env, unless it says otherwise.
    if count == 1 and counter is not env and not getattr(counter, "is_vector_env", False):
        return EnvSpecs(_unbatched(env, "observation_space"), _unbatched(env, "action_space"), None)
    specs = []
    for name in _SPACES:
        space, layer = getattr(env, name), _layer_with(env, f"single_{name}")
        unchanged = layer is not None and getattr(layer, name) == space
        specs.append(getattr(layer, f"single_{name}") if unchanged else None)
    if any(spec is None for spec in specs):
        whole = read_spec(env.observation_space, "obs"), read_spec(env.action_space, "action")
        unknown = tuple(part for part, spec in zip(whole, specs, strict=True) if spec is None)
        shapes = [field.shape for _, field in leaves(unknown, "")]
        # Vectors alone may have that length by chance.
        if any(shape[:1] != (count,) for shape in shapes) or (
            len(unknown) == 2 and max(map(len, shapes)) < 2
        ):
            return None
        specs = [_one_of(part) if spec is None else spec for part, spec in zip(whole, specs, strict=True)]
    return EnvSpecs(specs[0], specs[1], count)


def _unbatched(env: Any, name: str) -> object:
    """A wrapped simulator's space without its axis of one env, which a wrapper may have taken off already."""
    space, owner = getattr(env, name), _layer_with(env, f"single_{name}")
    if owner is None:
        return space
    single, layer = getattr(owner, f"single_{name}"), env
    while getattr(layer, name) != single:
        if layer is owner:
            if getattr(owner, name) == space:
                return single
            spec = read_spec(space, name)
            return _one_of(spec) if all(field.shape[:1] == (1,) for _, field in leaves(spec, "")) else space
        layer = layer.env
    return space


def _layer_with(env: Any, name: str) -> Any:
    """The outermost of an env's wrappers, or the env within, that has this attribute."""
    while not hasattr(env, name):
        if getattr(env, "unwrapped", env) is env or not hasattr(env, "env"):
            return None
        env = env.env
    return env


def _one_of(spec: Spec) -> Spec:
    """`spec` without the leading axis of its fields."""
    if isinstance(spec, Field):
        return like(spec, spec.shape[1:])
    if isinstance(spec, dict):
        return {key: _one_of(part) for key, part in spec.items()}
    return tuple(map(_one_of, spec))
