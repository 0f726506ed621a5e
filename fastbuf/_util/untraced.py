"""Keep torch's tracers out of a function, without importing torch."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def untraced(function: F) -> F:
    """A module-level function as one that runs eagerly, even below a compiled frame. Ask at each call."""
    # Until that module is imported, which takes seconds, nothing can be compiling.
    return cast(F, _disabled(function)) if "torch._dynamo.decorators" in sys.modules else function


@functools.cache
def _disabled(function: Callable[..., Any]) -> Any:
    return sys.modules["torch"].compiler.disable(function)


def is_recorded() -> bool:
    """Whether `torch.jit.trace` or a non-strict `torch.export` is running this thread's code."""
    if (torch := sys.modules.get("torch")) is None:
        return False
    # The flag is the whole process's, but only the thread that exports has fake tensors.
    return torch._C._is_tracing() or (
        getattr(torch.compiler, "_is_compiling_flag", True)
        and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    )


def refuse_recording() -> None:
    if is_recorded():
        raise RuntimeError(
            "A buffer cannot be used under torch.jit.trace or a non-strict torch.export, which would make "
            "the call once and keep its result for ever. Make it outside, or use torch.compile."
        )


C = TypeVar("C", bound=type)

# The methods that torch has not been told of yet.
_waiting: list[Any] = []


class _Disabled:
    """True. The compiler asks before it lets a call run, which is in time even if torch was imported late."""

    def __bool__(self) -> bool:
        tell_torch()
        return True


def traceable(function: F) -> F:
    """Let the compiler into a method of an `eager` class. If that fails, the call is a graph break."""
    vars(function)["is_traceable"] = True
    return function


def eager(cls: C) -> C:
    """Make each call on a class a graph break that runs eagerly, with all below it, at no cost to others.

    `torch.compiler.disable` would import the compiler, and double the time of an `add`.
    """
    for member in vars(cls).values():
        for function in (member, *(getattr(member, name, None) for name in ("fget", "fset"))):
            if isinstance(function, FunctionType):
                if not hasattr(function, "is_traceable"):
                    vars(function)["_torchdynamo_disable"] = _Disabled()  # so that it is not inlined
                _waiting.append(function.__code__)
    tell_torch()
    return cls


def tell_torch() -> None:
    """Finish what `eager` began, if torch is imported by now."""
    frames: Any = getattr(getattr(sys.modules.get("torch._C"), "_dynamo", None), "eval_frame", None)
    while _waiting and hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(_waiting.pop(), frames._FrameExecStrategy(skip, skip))
    if _waiting and hasattr(frames, "skip_code_recursive_flag"):
        codes, _waiting[:] = list(dict.fromkeys(_waiting)), []
        thread = threading.Thread(target=_skip_on_old_torch, args=(frames, codes))
        thread.start()
        thread.join()


def _skip_on_old_torch(frames: Any, codes: list[CodeType]) -> None:
    """torch 2.5 and 2.6 skip code with all below it only if their frame hook answers so, and then for good.

    So each code is called under such a hook, and stopped before its first line. Both hooks are the thread's.
    """

    def hook(*_: Any) -> Any:
        sys.settrace(len)  # type: ignore[arg-type]  # it takes one argument, so it raises as the call begins
        return frames.skip_code_recursive_flag

    for code in codes:
        function = FunctionType(code, {}, closure=tuple(CellType() for _ in code.co_freevars))
        keywords = dict.fromkeys(code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount])
        with contextlib.suppress(TypeError):
            frames.set_eval_frame(hook)
            try:
                _generator = function(*[None] * code.co_argcount, **keywords)  # dropped with the hooks off
            finally:
                frames.set_eval_frame(None)
                sys.settrace(None)
