"""Take nested values apart into one value per field, and put them together again."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from operator import getitem, itemgetter
from typing import Any

from fastbuf.fields import Field, Spec, leaves, parts

Flatten = Callable[[Any], Sequence[Any]]
Path = tuple[Hashable, ...]


def flattener(spec: Spec, path: str) -> Flatten:
    """A function that lists the leaves of a value nested like `spec`, with None for a default.

    An empty `path` stands for a call's keyword arguments.
    """
    if isinstance(spec, Field):
        return lambda value: (value,)
    if isinstance(spec, tuple) or not all(isinstance(part, Field) for part in spec.values()):
        return _nested_flattener(spec, path)
    count = len(spec)
    take = itemgetter(*spec) if count > 1 else lambda value: [value[key] for key in spec]

    def flatten_dict(value: object) -> Sequence[object]:
        if type(value) is dict and len(value) == count:
            try:
                return take(value)
            except KeyError:
                pass
        return flatten(spec, value, path)

    return flatten_dict


def _nested_flattener(spec: "dict[object, Spec] | tuple[Spec, ...]", path: str) -> Flatten:
    inner = [(key, flattener(part, _join(path, key))) for key, part in parts(spec)]

    def flatten_nested(value: Any) -> Sequence[object]:
        if type(value) is type(spec) and len(value) == len(inner):
            try:
                return [leaf for key, flatten_part in inner for leaf in flatten_part(value[key])]
            except KeyError:
                pass
        return flatten(spec, value, path)

    return flatten_nested


def flatten(spec: Spec, value: object, path: str, partial: bool = False) -> list[Any]:
    """The leaves of `value`, with None for those left out. Only a `partial` value may lack required ones."""
    if isinstance(spec, Field):
        if value is None and spec.default is None and not partial:
            raise missing(path)
        return [value]
    if value is None:
        return [leaf for where, field in leaves(spec, path) for leaf in flatten(field, None, where, partial)]
    if isinstance(spec, tuple):
        if not isinstance(value, tuple | list) or len(value) != len(spec):
            length = f" of {len(value)}" if isinstance(value, tuple | list) else ""
            raise ValueError(
                f"{path} must be a tuple of {len(spec)}, but got a {type(value).__name__}{length}"
            )
        value = dict(enumerate(value))
    elif not isinstance(value, Mapping):
        raise ValueError(f"{path} must be a dict with keys {list(spec)}, but got a {type(value).__name__}")
    else:
        for key in value.keys():  # noqa: SIM118 (a TensorDict iterates over its rows)
            if key not in spec:
                raise ValueError(
                    f"{_join(path, key)} is not a field here: expected {list(spec)}. Leave it out, or "
                    "declare it when the buffer is made."
                )
    return [
        leaf for key, part in parts(spec) for leaf in flatten(part, value.get(key), _join(path, key), partial)
    ]


def missing(path: str) -> ValueError:
    return ValueError(f"{path} is missing. Pass a value, or declare it as a Field with a default.")


def _join(path: str, key: object) -> str:
    return f"{path}[{key!r}]" if path else str(key)


def map_leaves(function: Callable[[Any], Any], nested: Any) -> Any:
    """The same dicts and tuples, with `function` applied to each leaf."""
    if isinstance(nested, dict):
        return {key: map_leaves(function, part) for key, part in nested.items()}
    if isinstance(nested, tuple):
        return tuple([map_leaves(function, part) for part in nested])
    return function(nested)


def find(nested: Any, name: str) -> Path | None:
    """The keys that lead to a name such as "obs/state". A key that holds a slash is matched whole first."""
    if not isinstance(nested, dict | tuple):
        return None
    if isinstance(nested, dict) and name in nested:
        return (name,)
    for key, part in sorted(parts(nested), key=lambda item: -len(str(item[0]))):
        if name == str(key):
            return (key,)
        if name.startswith(f"{key}/") and (rest := find(part, name.removeprefix(f"{key}/"))):
            return (key, *rest)
    return None


def part_at(nested: Any, path: Path) -> Any:
    return reduce(getitem, path, nested)


def pruned(nested: Any, paths: Iterable[Path]) -> Any:
    """Only what lies at these paths. A tuple that loses items becomes a dict by index."""
    below: dict[Hashable, list[Path]] = {}
    for path in paths:
        if not path:
            return nested
        below.setdefault(path[0], []).append(path[1:])
    kept = {key: pruned(part, below[key]) for key, part in parts(nested) if key in below}
    return tuple(kept.values()) if isinstance(nested, tuple) and len(kept) == len(nested) else kept


def leaf_names(nested: Any) -> list[str]:
    """As `find` takes them. A leaf's own is empty."""
    if not isinstance(nested, dict | tuple):
        return [""]
    return [f"{key}/{name}" if name else str(key) for key, part in parts(nested) for name in leaf_names(part)]


def paired_leaves(first: Any, second: Any) -> Iterator[tuple[Any, Any]]:
    """Each leaf of the first with that of the second, whose dicts may list their keys in another order."""
    if isinstance(first, dict | tuple):
        for key in first if isinstance(first, dict) else range(len(first)):
            yield from paired_leaves(first[key], second[key])
    else:
        yield first, second


def leaves_of(nested: Any) -> Iterator[Any]:
    """What is not a mapping or tuple, in order."""
    if isinstance(nested, tuple | Mapping):
        for part in nested if isinstance(nested, tuple) else nested.values():
            yield from leaves_of(part)
    else:
        yield nested
