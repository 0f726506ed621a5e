"""How kernels are compiled, cached and called."""

import contextlib
import functools
import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast

import numba
from llvmlite.ir import IntType, Value
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.typeconv import Conversion
from numba.extending import NativeValue, lower_cast, models, register_jitable, register_model, unbox

F = TypeVar("F", bound=Callable[..., object])

# NUMBA_BOUNDSCHECK=1 makes every access through a span raise IndexError when it is out of range.
CHECKED = bool(numba.config.BOUNDSCHECK)

# Kernels allocate nothing, so they need none of Numba's reference counting. No fastmath: sums must come
# out the same everywhere.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True, "no_rewrites": True}

# A parameter that takes any Python object. The kernel sees its address, or 0 for None. `id()` would do, but
# is ten times slower once a library has added an audit hook, as filelock does.
Object: TypeAlias = Any


class _Word(numba.types.Type):  # type: ignore[misc]
    """An argument that kernels see as an int64: an object's address, or an integer."""

    def can_convert_to(self, context: object, other: numba.types.Type) -> Conversion | None:
        return Conversion.safe if other == numba.int64 else None


def _unbox_word(kind: _Word, value: Value, c: Any) -> NativeValue:
    builder, word = c.builder, IntType(64)
    if kind.name == "address":
        is_none = builder.icmp_unsigned("==", value, c.pyapi.borrow_none())
        return NativeValue(builder.select(is_none, word(0), builder.ptrtoint(value, word)))
    # This takes fewer calls than Numba's own way, and most kernels have many such arguments.
    number = c.pyapi.number_as_ssize_t(value)
    failed = cgutils.alloca_once_value(builder, cgutils.false_bit)
    with cgutils.if_unlikely(builder, builder.icmp_signed("==", number, word(-1))):
        builder.store(c.pyapi.c_api_error(), failed)
    return NativeValue(number, is_error=builder.load(failed))


register_model(_Word)(lambda manager, kind: models.PrimitiveModel(manager, kind, IntType(64)))
unbox(_Word)(_unbox_word)
lower_cast(_Word, numba.int64)(lambda context, builder, given, to, value: value)

_RESULTS = {int: numba.int64, float: numba.float64, bool: numba.boolean}
_ARGUMENTS = _RESULTS | {int: _Word("integer"), Object: _Word("address")}


def kernel(function: F) -> F:
    """Mark a function that only other kernels call."""
    return cast(F, register_jitable(**_OPTIONS)(function))


def inlined(function: F) -> F:
    """Mark a kernel that runs for each row, and that is too large for LLVM to inline of its own accord."""
    return cast(F, numba.njit(inline="always", **_OPTIONS)(function))


def _compile(function: F) -> F:
    """The machine code of a kernel that takes numbers and `Object`s, callable without type dispatch."""
    if numba.config.DISABLE_JIT:
        raise RuntimeError("fastbuf's kernels only run compiled. Unset NUMBA_DISABLE_JIT.")
    signature = inspect.signature(function)
    arguments = [_ARGUMENTS[parameter.annotation] for parameter in signature.parameters.values()]
    # Numba names a cache file after the function and watches only that function's source file. With the
    # fingerprint in the name, an edit to any kernel, or turning the checks on, cannot load stale code.
    function.__qualname__ = f"{function.__name__}_{_fingerprint()}"
    words = {name: numba.int64 for name, p in signature.parameters.items() if p.annotation in (int, Object)}
    dispatcher = numba.njit(locals=words, **_OPTIONS)(function)
    with contextlib.suppress(RuntimeError):  # nowhere to write: compile in each process
        dispatcher._cache = _Cache(function)
    return cast(F, dispatcher.compile(_RESULTS[signature.return_annotation](*arguments)))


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

    def load_overload(self, sig: object, target_context: object) -> object:
        # The base class first imports Numba's whole compiler, half of a warm start. Finished code that
        # does no reference counting needs none of it.
        try:
            return self._load_overload(sig, target_context)
        except Exception:  # a damaged or unreadable file: compile, and replace it
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: object, data: object) -> None:
        with contextlib.suppress(OSError):
            super().save_overload(sig, data)
