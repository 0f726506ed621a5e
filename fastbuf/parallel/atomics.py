"""Sequentially consistent loads and stores of 64-bit words, which Python lacks.

LLVM picks the instructions for this CPU. It is reached through llvmlite, the part of Numba that loads in a
tenth of the time, so that actors start quickly.
"""

import ctypes
import functools
from collections.abc import Callable


def source() -> str:
    """The three functions as LLVM IR, in whichever dialect the installed version speaks."""
    from llvmlite import ir

    module, word = ir.Module("fastbuf_atomics"), ir.IntType(64)
    for name, stores, loads in (("load", 0, 1), ("store", 1, 0), ("store_then_load", 1, 1)):
        function = ir.Function(module, ir.FunctionType(word, [word] * (2 * stores + loads)), name)
        builder, args, result = ir.IRBuilder(function.append_basic_block()), function.args, word(0)
        if stores:
            builder.store_atomic(args[1], builder.inttoptr(args[0], word.as_pointer()), "seq_cst", 8)
        if loads:
            result = builder.load_atomic(builder.inttoptr(args[-1], word.as_pointer()), "seq_cst", 8)
        builder.ret(result)
    return str(module)


class Atomics:
    """`load(address)`, `store(address, value)` and `store_then_load(address, value, other_address)`."""

    def __init__(self) -> None:
        from llvmlite import binding

        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(jit=True)
        module = binding.parse_assembly(source(), binding.create_context())
        self._engine = binding.create_mcjit_compiler(module, machine)  # owns the code
        self._engine.finalize_object()
        self.load = self._function("load", 1)
        self.store = self._function("store", 2)
        self.store_then_load = self._function("store_then_load", 3)

    def _function(self, name: str, arguments: int) -> Callable[..., int]:
        # PYFUNCTYPE keeps the GIL: getting it back from a busy thread takes milliseconds.
        signature = ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * arguments)
        return signature(self._engine.get_function_address(name))


atomics = functools.cache(Atomics)
