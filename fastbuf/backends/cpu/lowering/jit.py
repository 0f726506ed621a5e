"""How kernels are compiled, cached and called."""

import contextlib
import functools
import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache
from numba.extending import register_jitable

F = TypeVar("F", bound=Callable[..., Any])

# NUMBA_BOUNDSCHECK=1 makes every access through a span raise IndexError when it is out of range.
CHECKED = bool(numba.config.BOUNDSCHECK)

# Kernels allocate nothing, so they need none of Numba's reference counting. No fastmath: sums must come
# out the same everywhere.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True, "no_rewrites": True}
_TYPES = {int: numba.int64, float: numba.float64, bool: numba.boolean}


def kernel(function: F) -> F:
    """Mark a function that only other kernels call."""
    return cast(F, register_jitable(**_OPTIONS)(function))


def inlined(function: F) -> F:
    """Mark a kernel that runs for each row, and that is too large for LLVM to inline of its own accord."""
    return cast(F, numba.njit(inline="always", **_OPTIONS)(function))


def _compile(function: F) -> F:
    """The machine code of a kernel that takes and returns plain numbers, callable without type dispatch."""
    if numba.config.DISABLE_JIT:
        raise RuntimeError("fastbuf's kernels only run compiled. Unset NUMBA_DISABLE_JIT.")
    signature = inspect.signature(function)
    arguments = [_TYPES[parameter.annotation] for parameter in signature.parameters.values()]
    # Numba names a cache file after the function and watches only that function's source file. With the
    # fingerprint in the name, an edit to any kernel, or turning the checks on, cannot load stale code.
    function.__qualname__ = f"{function.__name__}_{_fingerprint()}"
    dispatcher = numba.njit(**_OPTIONS)(function)
    with contextlib.suppress(RuntimeError):  # nowhere to write: compile in each process
        dispatcher._cache = _Cache(function)
    return cast(F, dispatcher.compile(_TYPES[signature.return_annotation](*arguments)))


compiled = _compile if TYPE_CHECKING else functools.cache(_compile)


@functools.cache
def _fingerprint() -> str:
    package = Path(__file__).parents[3]
    digest = hashlib.sha256(f"checked={CHECKED}".encode())
    for path in sorted([*package.glob("backends/cpu/**/*.py"), *package.glob("_storage/*.py")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


class _Cache(FunctionCache):  # type: ignore[misc]
    """Numba's on-disk cache, quicker to load from, and never the reason that a call fails."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # The base class first imports Numba's whole compiler, half of a warm start. Finished code that
        # does no reference counting needs none of it.
        try:
            return self._load_overload(sig, target_context)
        except Exception:  # a damaged or unreadable file: compile, and replace it
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(OSError):
            super().save_overload(sig, data)
