"""Build the runtime and CUDA sources with g++, and keep the libraries on disk."""

import ctypes
import functools
import hashlib
import re
import subprocess
import tempfile
from pathlib import Path

from emulator.errors import CompileError

NATIVE = Path(__file__).parent / "native"
CACHE = Path(__file__).parents[2] / "build" / "emulator"

_COMMON = ("-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-fno-omit-frame-pointer")
_KERNEL = (
    *("-O1", "-g1", "-fno-plt", "-ffp-contract=off", "-fno-strict-aliasing", "-fwrapv"),
    "-fsanitize=thread,alignment,bounds,integer-divide-by-zero,shift-exponent,float-cast-overflow",
    # Expanded in place, these would escape the hooks.
    *("-fno-builtin-memcpy", "-fno-builtin-memset"),
    # These would copy a barrier, and threads at two copies would seem to have diverged.
    *("-fno-thread-jumps", "-fno-tree-dominator-opts", "-fno-tree-ch"),
    *("-Werror=return-type", "-Werror=stack-usage=16384"),
)
_LINK = ("-shared", "-Wl,-z,defs,--wrap=memcpy,--wrap=memmove,--wrap=memset")

_HEAD = re.compile(
    r'extern\s*"C"\s*__global__\s+void\s+(?:__launch_bounds__\s*\((?P<bounds>[^{;]*?)\)\s*)?(?P<name>\w+)\s*\('
)
_GRID_CONSTANT = re.compile(r"(?:const\s+__grid_constant__|__grid_constant__\s+const)(\s[^,)]*?)(\w+\s*[,)])")


def _gxx(*arguments, source=None):
    done = subprocess.run(["g++", *map(str, arguments)], input=source, capture_output=True, text=True)
    if done.returncode:
        raise CompileError(done.stderr)
    return done.stdout


@functools.cache
def _toolchain():
    """Everything besides a source that decides what is built from it."""
    files = [Path(__file__), *sorted(NATIVE.iterdir())]
    return _gxx("-dumpmachine") + _gxx("--version") + "".join(path.read_text() for path in files)


def _cached(name, text, build):
    digest = hashlib.sha256((_toolchain() + text).encode()).hexdigest()[:20]
    path = CACHE / f"{name}-{digest}.so"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        # Built aside and renamed, so that another process never loads half a file.
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            draft = Path(folder, path.name)
            build(draft)
            draft.replace(path)
    return path


@functools.cache
def runtime_path():
    def build(path):
        source = NATIVE / "runtime.cpp"
        _gxx(*_COMMON, "-O2", "-w", "-shared", f"-Wl,-soname,{path.name}", source, "-o", path)

    return _cached("runtime", "", build)


def _translate(code, defines):
    """`code` as plain C++, followed by a description of each kernel."""
    text = f'#include "shim.h"\n#line 1 "kernel.cu"\n{code}\n#include "export.h"\n'
    text = _gxx("-E", "-std=c++17", "-nostdinc", f"-I{NATIVE}", *defines, "-xc++", "-", source=text)
    exports = []

    def export(head):
        name, bounds = head["name"], (head["bounds"] or "1024").split(",")[0]
        exports.append(
            f'extern "C" __attribute__((visibility("default"))) const emulator::Kernel kernel_{name}_info ='
            f" emulator::describe<{name}>({name}, {bounds});\n"
        )
        return f'extern "C" void {name}(' + "\n" * head[0].count("\n")

    # As on a device, all threads share such a parameter instead of each taking a copy.
    text = _GRID_CONSTANT.sub(r"const\1&\2", _HEAD.sub(export, text))
    return text + "".join(exports)


def kernels_path(code, options):
    defines = [option for option in options if option.startswith("-D")]

    def build(path):
        compiled = path.with_suffix(".o")
        text = _translate(code, defines)
        _gxx(*_COMMON, *_KERNEL, "-c", "-xc++-cpp-output", "-", "-o", compiled, source=text)
        # A step of its own, or g++ would link the sanitizers' libraries.
        _gxx(*_LINK, compiled, runtime_path(), "-o", path)

    return _cached("kernels", repr((code, defines)), build)


def source_lines(path, offset):
    """The numbers of the lines behind a return address in a library, innermost first."""
    command = ["addr2line", "--inlines", "-e", str(path), hex(offset - 1)]
    output = subprocess.run(command, capture_output=True, text=True).stdout
    return [int(number) for number in re.findall(r"kernel\.cu:(\d+)", output)]


class KernelFault(ctypes.Structure):
    _fields_ = (
        ("kind", ctypes.c_char_p),
        ("code", ctypes.c_size_t),
        ("block", ctypes.c_uint),
        ("thread", ctypes.c_uint),
        ("detail", ctypes.c_char * 200),
    )


@functools.cache
def runtime():
    """The functions of runtime.cpp."""
    library = ctypes.PyDLL(str(runtime_path()))
    word, number, data = ctypes.c_size_t, ctypes.c_int, ctypes.c_char_p
    for name, result, *parameters in [
        ("start", ctypes.c_bool),
        ("seed", None, word),
        ("take_addresses", word, word),
        ("set_live", None, word, word, number),
        ("set_freed", None, word, word),
        ("discard", None, word, word),
        ("is_emulated", ctypes.c_bool, word),
        ("refuse", data, word, word, number),
        ("launch", ctypes.POINTER(KernelFault), word, word, number, number, number, data, word),
    ]:
        function = getattr(library, name)
        function.restype, function.argtypes = result, parameters
    if not library.start():
        raise MemoryError("The emulator needs 1 TiB of address space. Lift `ulimit -v` and allow overcommit.")
    return library
