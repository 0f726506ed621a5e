"""The state machine again, with every call that can be traced made from compiled code."""

import numpy as np
import pytest
import test_state_machine as machines
from hypothesis import assume, settings
from hypothesis.stateful import run_state_machine_as_test

import fastbuf
from fastbuf import Buffer, EmptyBufferError, ReplayBuffer

pytestmark = pytest.mark.filterwarnings("ignore::fastbuf.BufferWarning")

TRACED = ["add", "sample", "get", "sample_sequences", "get_sequences", "update", "update_priorities"]
FEW = settings(max_examples=settings().max_examples // 5, stateful_step_count=25)


def is_array(value):
    return isinstance(value, np.ndarray)


def through_torch(torch, call, arguments):
    torch.compiler.reset()
    arguments = torch.utils._pytree.tree_map_only(np.ndarray, lambda x: torch.tensor(x.copy()), arguments)
    return torch.compile(call, backend="eager", fullgraph=True)(*arguments)


def through_jax(jax, call, arguments):
    leaves, structure = jax.tree.flatten(arguments)

    def traced(arrays):
        given = iter(arrays)
        return call(*jax.tree.unflatten(structure, [next(given) if is_array(x) else x for x in leaves]))

    try:
        return jax.jit(traced)(list(filter(is_array, leaves)))
    except jax.errors.JaxRuntimeError as error:
        for cause in (EmptyBufferError, IndexError, ValueError, TypeError):
            if f"{cause.__name__}: " in str(error):
                raise cause(str(error)) from error
        raise


def traced_class(base, library, calls):
    through = through_torch if library.__name__ == "torch" else through_jax

    def traced(method):
        def call(self, *values, out=None, **options):
            if method is base.get and len(calls) % 5:  # the invariant alone would take most of the time
                return method(self, *values, **options)
            sampler = options.get("sampler")
            if sampler is not None and not isinstance(sampler, fastbuf.samplers.Recent.__base__):
                return method(self, *values, **options)
            calls.append(method.__name__)
            result = through(
                library, lambda values, options: method(self, *values, **options), (values, options)
            )
            return result.item() if getattr(result, "shape", None) == () else result

        return call

    return type(f"Traced{base.__name__}", (base,), {name: traced(getattr(base, name)) for name in TRACED})


@pytest.mark.with_torch
@pytest.mark.parametrize("machine", [machines.BufferMachine, machines.ReplayMachine])
@pytest.mark.parametrize("output", ["torch", "jax"])
def test_traced_programs_match_the_model(request, monkeypatch, output, machine):
    library, calls = request.getfixturevalue(output), []

    def with_output(make):
        def made(*given, **options):
            buffer = make(*given, **options | {"output": output})
            assume("bfloat16" not in repr(buffer))  # which the model holds as float32
            return buffer

        return made

    for base in (Buffer, ReplayBuffer):
        traced = traced_class(base, library, calls)
        monkeypatch.setattr(fastbuf, base.__name__, traced)
        monkeypatch.setitem(globals(), traced.__name__, traced)  # for pickle
    for name in ("make_buffer", "make_replay"):
        monkeypatch.setattr(machines, name, with_output(getattr(machines, name)))
    with library.enable_x64(True) if output == "jax" else library.no_grad():
        run_state_machine_as_test(lambda: machine("numba"), settings=FEW)
    assert {"add", "sample", "get", "update"} <= set(calls)
