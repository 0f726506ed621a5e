"""Print what the stand-in accepts and the real CuPy would not: `python -m emulator.conformance`."""

import functools
import importlib
import inspect
import re

from emulator import fake_cupy, kernels, memory, streams

_CALLED = {"__init__", "__call__", "__dlpack__"}  # the special methods whose parameters have names


def _parameters(function):
    """The names that can be passed by position, all names, and those that must be passed."""
    try:
        text = str(inspect.signature(function))
    except ValueError:
        text = "*args"
    if "*args" in text:  # Cython has only the docstring to tell
        text = function.__doc__.strip()
    text = re.sub(r"'[^']*'|=\s*\(\)", lambda found: "=" * found[0].startswith("="), text)
    positional, names, required, starred = [], set(), set(), False
    for part in re.search(r"\((.*?)\)", text)[1].split(","):
        starred = starred or "*" in part
        words = re.split("[:=]", part)[0].split()
        if words and "*" not in part and words[-1] not in ("self", "cls", "/"):
            names.add(words[-1])
            if "=" not in part:
                required.add(words[-1])
            if not starred:
                positional.append(words[-1])
    return positional, names, required


def _compare_calls(path, ours, real):
    positional, names, required = _parameters(ours)
    real_positional, real_names, real_required = _parameters(real)
    if positional != real_positional[: len(positional)] or names - real_names or real_required - required:
        yield f"{path} takes {positional} of {names}, but in CuPy {real_positional} of {real_names}"


def compare(path, ours, real):
    """Yield each difference between a member of the stand-in and the real one."""
    if isinstance(ours, int) and ours != real:
        yield f"{path} is {ours}, but {real} in CuPy"
    elif inspect.isroutine(ours):
        yield from _compare_calls(path, ours, real)
    elif inspect.isclass(ours):
        if issubclass(ours, Exception) and not issubclass(real, ours.__base__):
            yield f"{path} is no {ours.__base__.__name__} in CuPy"
        for name, member in vars(ours).items():
            if name.startswith("_") and not (
                name.endswith("__") and (callable(member) or isinstance(member, property))
            ):
                continue
            if not hasattr(real, name):
                yield f"{path}.{name} is not in CuPy"
            elif name == "__init__":
                if ours not in (
                    kernels.RawKernel,
                    kernels.CPointer,
                    streams.Graph,
                ):  # CuPy publishes no usable signature
                    yield from _compare_calls(path, ours, real)
            elif name in _CALLED or not name.startswith("_"):
                yield from compare(f"{path}.{name}", getattr(ours, name), getattr(real, name))


def differences():
    cupy = importlib.import_module("cupy")
    yield from compare("cupy.RawKernel", kernels.RawKernel, cupy.RawKernel)
    yield from compare("cupy.cuda.MemoryPool", memory.MemoryPool, cupy.cuda.MemoryPool)
    if cupy.cuda.function.CPointer(1 << 20).ptr != 1 << 20:  # older CuPys keep the int object's own address
        yield "cupy.cuda.function.CPointer does not hold the address that it is given"
    for path, module in fake_cupy.MODULES.items():
        real = functools.reduce(getattr, path.split(".")[1:], cupy)
        for name, member in vars(module).items():
            if not hasattr(real, name):
                if name not in ("__path__", "__file__"):
                    yield f"{path}.{name} is not in CuPy"
            elif not name.startswith("_"):
                yield from compare(f"{path}.{name}", member, getattr(real, name))


if __name__ == "__main__":
    for difference in differences():
        print(difference)
