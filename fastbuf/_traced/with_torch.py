"""A call inside `torch.compile`, as a custom operator. The compiler traces `call` and what that calls."""

import hashlib
import operator
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from fastbuf._core.tracing import VARIES, Handle, handles
from fastbuf._read import picks
from fastbuf._traced.results import Results, cores_of, describe
from fastbuf._util.untraced import tell_torch
from fastbuf.batch import Batch, batch_of
from fastbuf.fields import dtype_name
from fastbuf.nesting import leaves_of, map_leaves

# The first that can keep an operator out of the graphs of mode="reduce-overhead".
_NEW_ENOUGH = torch.__version__ >= "2.8"

# A value with its tensors taken out: what it is, and then its parts. See `_take_apart`.
Template = tuple[Any, ...]


class Recorded(NamedTuple):
    """A call, as its operator finds it. Nothing here refers to a buffer."""

    method: Callable[..., Any]
    template: Template
    separate: tuple[int, ...]  # see `_separate`
    options: dict[str, Any]
    results: Results
    device: str  # of the results


tell_torch()  # in case torch was imported after the last buffer was made
_recorded: dict[str, Recorded] = {}
_library = torch.library.Library("fastbuf", "FRAGMENT")


def _graph_break(reason: str) -> Any:
    """What makes a call eagerly. With `fullgraph=True`, the error shows the reason or its name."""

    def buffer_calls_are_traced_from_torch_2_8_on(method: Any, owner: object, arguments: Any) -> object:
        return method(owner, **arguments)

    def eagerly(method: Any, owner: object, arguments: Any) -> object:
        return method(owner, **arguments)

    if _NEW_ENOUGH:
        return torch.compiler.disable(eagerly, reason=reason)
    return torch.compiler.disable(buffer_calls_are_traced_from_torch_2_8_on)


_NO_TOKENS = _graph_break("Only the calls of a buffer with output='torch' that is not sharded are traced.")
_VARIES = _graph_break(VARIES)
_OUT = _graph_break("out= cannot be traced. Leave it out: compiled code manages its own memory.")
_SAMPLER = _graph_break(
    "Of the samplers, only Recent, Decay, Distinct and PerEnv are traced. Sample outside."
)


def call(
    method: Callable[..., object],
    owner: object,
    handle: Handle | None,
    values: dict[str, Any],
    options: dict[str, Any],
) -> object:
    if handle is None or not handle.tokens or not _NEW_ENOUGH:
        return _NO_TOKENS(method, owner, values | options)
    if handle.varies:
        return _VARIES(method, owner, values | options)
    if options and values["out"] is not None:
        return _OUT(method, owner, values | options)
    if options and values.get("sampler") is not None and not picks.is_described(values["sampler"]):
        return _SAMPLER(method, owner, values | options)

    # These decide the shapes of results, so each is one tensor, and comes first.
    rows = {name: _as_tensor(values[name]) for name in ("ids", "env_ids") if values.get(name) is not None}
    tensors: list[torch.Tensor] = []
    template = _take_apart(rows | {name: values[name] for name in values if name not in rows}, tensors)
    options = {name: _fixed(value) for name, value in options.items()}
    separate = _separate(tensors) if "next_obs" in values else ()
    problem, name, key, nesting = _record(
        handle.signature, method, template, separate, options, "env_ids" in rows
    )
    if problem:
        raise ValueError(problem)
    tensors = [tensor.detach() if tensor.requires_grad else tensor for tensor in tensors]
    results = getattr(torch.ops.fastbuf, name)(handle.tokens, tensors, key)
    if not options:
        return results
    return batch_of(_put_together(nesting, iter(results)), options.get("time_major", False))


def _as_tensor(value: object) -> torch.Tensor:
    if isinstance(value, (tuple, list)) and not all(isinstance(part, int) for part in value):
        parts = [_as_tensor(part) for part in value]
        one_device = all(part.device == parts[0].device for part in parts)
        return torch.stack(parts if one_device else [part.cpu() for part in parts])
    return value if isinstance(value, torch.Tensor) else torch.as_tensor(value, device="cpu")


def _separate(tensors: list[torch.Tensor]) -> tuple[int, ...]:
    """The places of those that are not an earlier one, or a view of the same.

    The compiler drops a `clone`, and `add` would then take obs and next_obs for one overwritten array.
    """
    bases = [tensor if tensor._base is None else tensor._base for tensor in tensors]
    return tuple([n for n, base in enumerate(bases) if not any(base is other for other in bases[:n])])


def _separated(tensors: list[torch.Tensor], separate: tuple[int, ...]) -> Iterator[torch.Tensor]:
    """As they were before the compiler merged any."""
    seen = set()
    for place, tensor in enumerate(tensors):
        memory = tensor.untyped_storage()
        yield tensor.clone() if memory in seen and place in separate else tensor
        seen.add(memory)


def _fixed(option: object) -> object:
    """With no symbolic integers, which the compiler makes of those that have changed between calls."""
    if isinstance(option, dict):
        return {key: _fixed(part) for key, part in option.items()}
    if isinstance(option, (tuple, list, range)):
        return tuple([_fixed(part) for part in option])
    return operator.index(option) if type(option) is int else option


def _take_apart(value: Any, tensors: list[torch.Tensor]) -> Template:
    """Numbers become tensors too, so that a new `beta` or reward needs no new code."""
    if value is None or isinstance(value, (bool, str)):
        return "constant", value
    if isinstance(value, (int, float)):
        dtype = torch.float64 if isinstance(value, float) else torch.int64
        tensors.append(torch.ones((), dtype=dtype, device="cpu") * value)
        return ("number",)
    if isinstance(value, Mapping):
        return "dict", tuple([(key, _take_apart(part, tensors)) for key, part in value.items()])
    if isinstance(value, (tuple, list)):
        return "tuple", tuple([_take_apart(part, tensors) for part in value])
    if isinstance(value, picks.Described):
        return "sampler", type(value), _take_apart(picks.options_of(value), tensors)
    tensors.append(_as_tensor(value))
    # The compiler cannot tell NumPy's scalars from its arrays without axes.
    return ("tensor",) if isinstance(value, torch.Tensor) or tensors[-1].ndim else ("number",)


def _put_together(template: Template, tensors: Iterator[torch.Tensor]) -> Any:
    what = template[0]
    if what == "tensor":
        return next(tensors)
    if what == "constant":
        return template[1]
    if what == "number":
        return next(tensors).item()
    if what == "dict":
        return {key: _put_together(part, tensors) for key, part in template[1]}
    if what == "tuple":
        return tuple([_put_together(part, tensors) for part in template[1]])
    sampler = object.__new__(template[1])
    for name, option in _put_together(template[2], tensors).items():
        setattr(sampler, name, option)
    return sampler


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _record(
    signature: str,
    method: Callable[..., Any],
    template: Template,
    separate: tuple[int, ...],
    options: dict[str, Any],
    has_env_ids: bool,
) -> tuple[str, str, str, Template]:
    """What is wrong with a call. Or else its operator, its key, and how its results are nested."""
    handle = next(
        handle
        for ref in handles.valuerefs()
        if (handle := ref()) and handle.signature == signature and handle.owner() is not None
    )
    try:
        results = describe(handle, method.__name__, options, has_env_ids)
    except (TypeError, ValueError) as error:
        return str(error), "", "", ()
    core, each = cores_of(handle)[0], results.each(())
    device = core.device if results.batch or core.place.backend == "cupy" else "cpu"
    # Compiled code is cached on disk under a hash of this key, so it must follow from all that is recorded.
    shapes = [(result.shape, dtype_name(result.field)) for result in each]
    key = hashlib.blake2s(
        repr((signature, method.__qualname__, template, separate, options, shapes)).encode()
    ).hexdigest()
    _recorded[key] = Recorded(method, template, separate, options, results, device)
    Batch()  # the first one registers the class as a pytree, which cannot be traced
    leaves = map_leaves(lambda _: torch.empty(0), results.batch.names) if results.batch else None
    return "", _operator(len(each)), key, _take_apart(leaves, [])


def _operator(results: int) -> str:
    """One for each number of results, since an operator that changes an argument cannot return a list."""
    name = f"call_{results}"
    if not hasattr(torch.ops.fastbuf, name):
        returns = ", ".join(["Tensor"] * results)
        schema = f"{name}(Tensor(a!)[] tokens, Tensor[] values, str key) -> ({returns})"
        _library.define(schema, tags=[torch.Tag.cudagraph_unsafe])
        _library.impl(name, _run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"fastbuf::{name}", _fake, lib=_library)
    return name


def _fake(tokens: list[torch.Tensor], values: list[torch.Tensor], key: str) -> object:
    recorded = _recorded[key]
    given = tuple(values[0].shape) if recorded.results.rows_from else ()
    tensors = [
        torch.empty(result.shape, dtype=getattr(torch, dtype_name(result.field)), device=recorded.device)
        for result in recorded.results.each(given)
    ]
    return tuple(tensors) if len(tensors) > 1 else tensors[0] if tensors else None


def _run(tokens: list[torch.Tensor], values: list[torch.Tensor], key: str) -> object:
    if torch._C._current_graph_task_id() != -1:  # no tag keeps the partitioner from recomputing a call
        raise RuntimeError(
            "A buffer's compiled call cannot run in a backward pass, where recomputing it would draw or "
            "add again. Move it out of the hook, of torch.utils.checkpoint, or of the function that is "
            "compiled with activation_memory_budget, and pass the batch in."
        )
    method, template, separate, options, results, device = _recorded[key]
    handle = handles[tokens[0].item()]
    owner = handle.owner() if handle.mixer else SimpleNamespace(_core=handle.owner())
    given = _separated(values, separate) if separate else iter(values)
    result = method(owner, **_put_together(template, given), **options)
    if result is None:
        return None
    if results.batch is None:
        ids = torch.tensor(result, device="cpu") if type(result) is int else torch.from_dlpack(result)
        return ids.to(device, copy=ids.device.type != "cpu")
    tensors = []
    for name, columns in results.batch.names.items():
        if type(columns) is int:
            tensors.append(getattr(result, name))
        else:
            tensors += leaves_of(getattr(result, name))
    # On a device all fields lie in one block, but an operator's results must not share memory.
    return tuple(tensors if device == "cpu" else [tensor.clone() for tensor in tensors])
