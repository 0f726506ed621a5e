"""The CUDA emulator: each check fires on a faulty program and stays quiet on its correct twin."""

import ctypes
import importlib.machinery
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import emulator
import numpy as np
import pytest
from emulator import Fault, busy, conformance, counts

# Each body runs as 2 blocks of 32 threads on 64 `long long`s, correctly unless `bug` is set.
TWINS = {
    "two_writers": ("data race", "a[bug ? i / 2 : i] = i;"),
    "two_blocks": ("data race", "a[bug ? t : i] = i;"),
    "no_barrier": ("data race", "a[i] = i; if (!bug) __syncthreads(); keep(a[i ^ 1]);"),
    "barrier_across_blocks": ("data race", "a[i] = i; __syncthreads(); keep(a[i ^ (bug ? 32 : 1)]);"),
    "write_after_many_reads": ("data race", "keep(a[i - t]); if (!bug) __syncthreads(); if (!t) a[i] = 1;"),
    "read_in_another_block": ("data race", "if (bug || i < 32) keep(a[0]); __syncthreads(); if (!i) *a = 1;"),
    "shared_byte": ("data race", "bytes[bug && i == 5 ? 4 : i] = 1;"),
    "byte_of_a_word": ("data race", "if (i == 0) a[0] = 1; if (i == 1) keep(bytes[bug ? 7 : 8]);"),
    "atomic_and_read": ("data race", "atomicMax(a, (long long)i); if (i == 9) keep(a[bug ? 0 : 1]);"),
    "atomic_and_write": ("data race", "if (i) atomicOr((unsigned*)a, 1u); else bytes[bug ? 3 : 4] = 0;"),
    "overlapping_memcpy": ("data race", "if (i < 8) memcpy(bytes + 5 * i, a + 32, 5 + bug);"),
    "struct_copy": ("data race", "if (i < 2) ((Big*)(a + i * (20 - bug)))[0] = *(Big*)(a + 40);"),
    "one_byte_over": ("out of bounds", "keep(bytes[511 + bug]);"),
    "one_item_under": ("out of bounds", "a[i - bug] = 1;"),
    "far_over": ("out of bounds", "keep(a[i + bug * 5000]);"),
    "long_memset": ("out of bounds", "if (!i) memset(a, 0, 512 + bug);"),
    "null": ("null pointer", "keep(((long long*)((size_t)a * (1 - bug)))[i]);"),
    "wild": ("host memory", "keep(a[bug << 50]);"),
    "odd_short": ("misaligned address", "keep(*(short*)(bytes + 2 + bug));"),
    "odd_int": ("misaligned address", "keep(*(int*)(bytes + 4 + 2 * bug));"),
    "odd_long": ("misaligned address", "if (!i) *(long long*)(bytes + 8 + 4 * bug) = 1;"),
    "odd_vector_read": ("misaligned address", "if (!i) *(Wide*)a = *(Wide*)(a + 4 + bug);"),
    "odd_vector_write": ("misaligned address", "if (!i) *(Wide*)(a + 4 + bug) = *(Wide*)a;"),
    "odd_pair": ("misaligned address", "if (!i) *(Pair*)(bytes + 8 + 4 * bug) = *(Pair*)(a + 5);"),
    "odd_atomic": ("misaligned address", "atomicAdd((unsigned*)(bytes + bug), 1u);"),
    "early_return": ("divergent barrier", "if (bug ? t == 3 : i < 32) return; __syncthreads();"),
    "two_barriers": (
        "divergent barrier",
        "if ((bug ? t : i) < 32 - bug) __syncthreads(); else __syncthreads();",
    ),
    "division": ("undefined behaviour", "a[i] = i / (1 - bug);"),
    "local_array": ("undefined behaviour", "int local[4] = {}; local[3 + bug] = i; a[i] = local[t % 4];"),
    "wide_shift": ("undefined behaviour", "a[i] = 1ull << (63 + bug);"),
    "float_cast": ("undefined behaviour", "a[i] = (long long)ldexp(1.0, 62 + bug);"),
    "recursion": ("stack overflow", "a[i] = descend(bug ? 1000000 : 3);"),
}

SOURCE = """
struct __align__(16) Wide { long long a, b; };
struct Pair { long long a, b; };
struct Big { long long items[20]; };
struct Options { int first; double second; long long* out; };
constexpr int SMALL = 64;
template <class T> __device__ __forceinline__ void keep(T value) { volatile T kept = value; }
__device__ int descend(int depth) { volatile int here = depth; return depth ? descend(depth - 1) + here : 0; }

extern "C" __global__ void __launch_bounds__(2 * (SMALL))
fill(long long* out, long long value) { out[blockIdx.x * blockDim.x + threadIdx.x] = value; }

extern "C" __global__ void arguments(int small, const __grid_constant__ Options options, double x, Wide w) {
    auto put = [&](int index, long long value) { options.out[index] = value; };
    put(0, small), put(1, options.first), put(2, options.second), put(3, x), put(4, w.b), put(5, gridDim.x);
}

extern "C" __global__ void arrivals(unsigned long long* counter, long long* order) {
    order[atomicAdd(counter, 1ull)] = blockIdx.x * blockDim.x + threadIdx.x;
}

extern "C" __global__ void scan(long long* a) {
    a += blockIdx.x * blockDim.x;
    for (unsigned step = 1; step < blockDim.x; step *= 2) {
        long long before = threadIdx.x >= step ? a[threadIdx.x - step] : 0;
        __syncthreads();
        a[threadIdx.x] += before;
        __syncthreads();
    }
}

extern "C" __global__ void intrinsics(double* out, double x, long long zero) {
    const double values[] = {
        pow(x, 2.0), fabs(-x), trunc(x), rint(x), ldexp(x, 3), min(x, 1.0), (double)max(zero, -4ll),
        (double)__clzll(zero), (double)__clzll(zero + 5), (double)__umul64hi(1ull << 63, zero + 12),
        __longlong_as_double(__double_as_longlong(x) + (1ll << 52)),
        __uint_as_float(__float_as_uint(x) ^ 1u << 31),
    };
    for (double value : values) *out++ = value;
}
""" + "".join(
    f'extern "C" __global__ void {name}(long long* a, long long bug) {{\n'
    "int t = threadIdx.x, i = blockIdx.x * 32 + t; char* bytes = (char*)a;\n"
    f"{body}\n}}\n"
    for name, (_, body) in TWINS.items()
)


@pytest.fixture
def cupy():
    with emulator.installed() as module:
        yield module


@pytest.fixture
def torch(cupy):
    return pytest.importorskip("torch")


@pytest.fixture
def kernel(cupy):
    return cupy.RawModule(code=SOURCE, options=("--fmad=false",)).get_function


@pytest.fixture
def fill(kernel):
    return lambda target, value: kernel("fill")((1,), (4,), (target, value))


def pinned_values(cupy):
    memory = cupy.cuda.PinnedMemory(32)
    return memory, (ctypes.c_int64 * 4).from_address(memory.ptr)


# Kernels


@pytest.mark.parametrize("name", TWINS)
def test_a_fault_names_kernel_kind_thread_and_line(cupy, kernel, name):
    kind, body = TWINS[name]
    array = cupy.zeros(64, np.int64)
    for _ in range(4):  # in several orders, each after a launch that was abandoned
        kernel(name)((2,), (32,), (array, 0))
    with pytest.raises(Fault, match=rf"kernel {name}: {kind} in block [01], thread \d+") as caught:
        kernel(name)((2,), (32,), (array, 1))
    assert body in str(caught.value) or kind == "stack overflow"
    kernel(name)((2,), (32,), (array, 0))


@pytest.mark.parametrize("threads", [1, 33, 1024])
def test_barriers_order_the_threads_of_a_block(cupy, kernel, threads):
    values = np.arange(3 * threads).reshape(3, threads)
    array = cupy.asarray(values)
    kernel("scan")((3,), (threads,), (array,))
    assert np.array_equal(array.get(), values.cumsum(axis=1))


def test_every_thread_runs_once_in_an_order_that_the_seed_decides(cupy, kernel):
    def order(seed):
        emulator.compiler.runtime().seed(seed)
        array = cupy.empty(6 * 32, np.int64)
        kernel("arrivals")((6,), (32,), (cupy.zeros(1, np.uint64), array))
        return array.get().tolist()

    assert order(1) == order(1) != order(2)
    assert sorted(order(1)) == list(range(6 * 32)) != order(1)


def test_intrinsics(cupy, kernel):
    out = cupy.empty(12)
    kernel("intrinsics")((1,), (1,), (out, 2.5, 0))
    assert out.get().tolist() == [6.25, 2.5, 2, 2, 20, 1, 0, 64, 61, 6, 5, -2.5]


def test_arguments_arrive_and_wrong_ones_are_refused(cupy, kernel):
    out = cupy.empty(6, np.int64)
    options = np.array([(2, 3.0, out.data.ptr)], np.dtype("i4,f8,i8", align=True))
    good = (np.int32(1), options, 4.0, np.array([(0, 5)], "i8,i8"))
    kernel("arguments")((1,), (1,), good)
    assert out.get().tolist() == [1, 2, 3, 4, 5, 1]
    packed = options.astype("i4,f8,i8")
    for place, bad in [(0, 1), (0, np.float32(1)), (0, True), (1, packed), (1, options[0]), (2, 4), (2, out)]:
        with pytest.raises(Fault, match=f"kernel arguments: argument {place} must be"):
            kernel("arguments")((1,), (1,), (*good[:place], bad, *good[place + 1 :]))
    with pytest.raises(Fault, match="takes 4 arguments, but got 3"):
        kernel("arguments")((1,), (1,), good[:3])


@pytest.mark.parametrize(("grid", "block"), [((0,), (1,)), ((2**31,), (1,)), ((1,), (129,)), ((1, 1), (1,))])
def test_launch_limits(cupy, kernel, grid, block):
    arguments = (cupy.empty(129, np.int64), 1)
    kernel("fill")((1,), (128,), arguments)
    with pytest.raises(Fault, match=r"kernel fill: (grid|block) must be"):
        kernel("fill")(grid, block, arguments)


def test_an_overload_that_cuda_lacks_does_not_compile(cupy):
    code = 'extern "C" __global__ void add(long long* a) { atomicAdd(a, 1ll); }'
    with pytest.raises(emulator.CompileError, match="atomicAdd"):
        cupy.RawModule(code=code).get_function("add")


def test_python_threads_share_the_emulator(cupy, kernel):
    def last_sum(value):
        with cupy.cuda.Device(value % 2):
            array = cupy.asarray(np.full(64, value))
            kernel("scan")((1,), (64,), (array,))
            return array.get()[-1]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(last_sum, range(200))) == [64 * value for value in range(200)]


# Memory


def test_kernels_reach_only_live_memory_of_their_device(cupy, fill):
    raw, pooled, pinned = cupy.cuda.Memory(32), cupy.cuda.alloc(32), cupy.cuda.PinnedMemory(32)
    host, addresses = np.zeros(4), [raw.ptr, pooled.ptr]
    for address in addresses:
        fill(address, 1)
        with cupy.cuda.Device(1), pytest.raises(Fault, match="another device's memory"):
            fill(address, 1)
    for address in (host.ctypes.data, pinned.ptr):
        with pytest.raises(Fault, match="host memory"):
            fill(address, 1)
    del raw, pooled
    for address in addresses:
        with pytest.raises(Fault, match="use after free"):
            fill(address, 1)


def test_copies_are_checked(cupy):
    runtime, array, (pinned, _) = cupy.cuda.runtime, cupy.empty(5, np.int64), pinned_values(cupy)
    runtime.memcpyAsync(array.data.ptr, pinned.ptr, 32, runtime.memcpyHostToDevice, 0)
    with pytest.raises(Fault, match="source of memcpyAsync: out of bounds"):
        runtime.memcpyAsync(array.data.ptr, pinned.ptr, 33, runtime.memcpyHostToDevice, 0)
    with pytest.raises(Fault, match="target of memcpyAsync: device memory"):
        runtime.memcpyAsync(array.data.ptr, pinned.ptr, 32, runtime.memcpyDeviceToHost, 0)
    with pytest.raises(Fault, match="memsetAsync: out of bounds"):
        runtime.memsetAsync(array.data.ptr, 0, 41, 0)
    with pytest.raises(Fault, match="out of bounds"):
        cupy.ndarray(5, np.int64, array.data + 8).get()


def test_the_pool_reuses_a_block_on_its_stream_and_poisons_it(cupy):
    address = cupy.zeros(100, np.uint8).data.ptr
    with cupy.cuda.Stream(non_blocking=True):
        assert cupy.empty(100, np.uint8).data.ptr != address
    array = cupy.empty(100, np.uint8)
    assert array.data.ptr == address
    assert array.get().all()


def test_running_out_of_memory(cupy):
    with emulator.device_memory(4096):
        cupy.cuda.alloc(4096)  # stays in the pool, which gives it up on demand
        assert cupy.cuda.runtime.memGetInfo() == (0, 4096)
        held = cupy.cuda.alloc(3072)
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
            cupy.empty(2048, np.uint8)
        with pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match="cudaErrorMemoryAllocation"):
            cupy.cuda.Memory(2048)
        assert cupy.cuda.runtime.memGetInfo() == (4096 - held.mem.size, 4096)


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a[1],
        lambda a: a[1, 2],
        lambda a: a[::-1, 1::2],
        lambda a: a[:0],
        lambda a: a.transpose(1, 0),
        lambda a: a.reshape(2, -1),
        lambda a: a.T.reshape(12),
    ],
)
def test_views_are_numpys(cupy, view):
    expected = view(np.arange(12).reshape(3, 4))
    array = view(cupy.arange(12).reshape(3, 4))
    assert np.array_equal(array.get(), expected)
    assert array.flags.c_contiguous == expected.flags.c_contiguous
    assert np.array_equal(cupy.ascontiguousarray(array).get(), np.ascontiguousarray(expected))


def test_arrays_are_opaque(cupy):
    array = cupy.zeros(1)
    for peek in (np.asarray, float, bool, lambda a: a + 1, lambda a: a == 0, lambda a: a[[0]]):
        with pytest.raises((TypeError, Fault)):
            peek(array)


# Streams


@pytest.mark.parametrize(("wait", "expected"), [(True, 1), (False, 2)])
def test_a_pinned_slot_that_is_reused_too_early_delivers_the_later_value(cupy, wait, expected):
    runtime, array, (pinned, values) = cupy.cuda.runtime, cupy.zeros(4, np.int64), pinned_values(cupy)
    copied = cupy.cuda.Event(disable_timing=True)
    with busy():
        values[0] = 1
        runtime.memcpyAsync(array.data.ptr, pinned.ptr, 32, runtime.memcpyHostToDevice, 0)
        copied.record(cupy.cuda.get_current_stream())
        if wait:
            copied.synchronize()
        assert copied.done == wait
        values[0] = 2
    assert copied.done
    assert array.get()[0] == expected


@pytest.mark.parametrize(("order", "expected"), [("event", 2), ("null stream", 2), ("none", 1)])
def test_streams_keep_their_order_only_when_told_to(cupy, fill, order, expected):
    array, event = cupy.zeros(4, np.int64), cupy.cuda.Event()
    side = cupy.cuda.Stream(non_blocking=order != "null stream")
    with busy():
        fill(array, 1)
        event.record()
        if order == "event":
            side.wait_event(event)
        with side:
            fill(array, 2)
    assert array.get()[0] == expected


def test_a_pooled_block_may_be_dropped_early_only_on_its_own_stream(cupy, fill):
    with busy():
        fill(cupy.empty(4, np.int64), 1)
    with busy():
        array = cupy.empty(4, np.int64)
        with cupy.cuda.Stream(non_blocking=True) as side:
            fill(array, 1)
        del array
        cupy.cuda.get_current_stream().synchronize()
        with pytest.raises(Fault, match="use after free"):
            side.synchronize()


def test_freeing_raw_memory_waits_and_a_later_call_reports_what_that_found(cupy, fill):
    with busy():
        memory = cupy.cuda.Memory(31)
        fill(memory.ptr, 1)
        del memory
        with pytest.raises(Fault, match="out of bounds"):
            cupy.empty(1)


def test_streams_and_events_belong_to_a_device(cupy):
    runtime, stream, event = cupy.cuda.runtime, cupy.cuda.Stream(), cupy.cuda.Event()
    event.record(stream)
    with cupy.cuda.Device(1):
        array = cupy.empty(1)
        cupy.cuda.get_current_stream().wait_event(event)  # the one use across devices that CUDA allows
        with pytest.raises(runtime.CUDARuntimeError, match="InvalidResourceHandle"):
            event.record()
        with pytest.raises(runtime.CUDARuntimeError, match="InvalidResourceHandle"):
            runtime.memsetAsync(array.data.ptr, 0, 8, stream.ptr)
        with pytest.raises(RuntimeError, match="current device"), cupy.cuda.Stream.from_external(stream):
            pass
    assert (array.device.id, runtime.getDevice()) == (1, 0)
    with pytest.raises(runtime.CUDARuntimeError, match="InvalidDevice"), cupy.cuda.Device(2):
        pass


def test_counts(cupy, fill):
    runtime, array, (pinned, _) = cupy.cuda.runtime, cupy.zeros(4, np.int64), pinned_values(cupy)
    pageable = np.zeros(4)

    def upload(address):
        runtime.memcpyAsync(array.data.ptr, address, 32, runtime.memcpyHostToDevice, 0)

    cupy.empty(4)
    for action, expected in [
        (lambda: fill(array, 1), {"launches": 1}),
        (lambda: upload(pinned.ptr), {"to_device": 1}),
        (lambda: upload(pageable.ctypes.data), {"to_device": 1, "syncs": 1}),
        (array.get, {"from_device": 1, "syncs": 1}),
        (lambda: cupy.zeros(4), {"on_device": 1}),
        (lambda: cupy.cuda.PinnedMemory(8), {"allocations": 1, "syncs": 1}),
        (lambda: array.__dlpack__(stream=-1), {}),
    ]:
        with counts.during() as added:
            action()
        assert {name: count for name, count in vars(added).items() if count} == expected


# torch


def test_torch_takes_an_array_with_its_queued_work_done(cupy, torch, fill):
    with busy():
        array = cupy.empty(4, np.int64)
        fill(array, 7)
        tensor = torch.from_dlpack(array.__dlpack__(stream=-1))
        assert (tensor.data_ptr(), tensor.tolist()) == (array.data.ptr, [7] * 4)
    del array
    assert cupy.empty(4, np.int64).data.ptr != tensor.data_ptr()


def test_a_cuda_tensor_behaves_as_on_a_device(cupy, torch):
    source = torch.arange(6.0, requires_grad=True).reshape(2, 3).T
    tensor = emulator.cuda_tensor(source, "cuda:1")
    assert (tensor.is_cuda, tensor.get_device(), tensor.stride()) == (True, 1, (1, 3))
    assert tensor.requires_grad
    with pytest.raises(TypeError, match="cuda:1"):
        np.asarray(tensor)
    with counts.during() as added:
        dense = tensor.detach().contiguous()
        assert dense.contiguous() is dense
        assert np.array_equal(dense.numpy(force=True), source.detach())
    assert (added.launches, added.syncs, dense.stride()) == (1, 1, (2, 1))
    assert [row.is_cuda for row in torch.cat([dense, dense])] == [True] * 6
    array = cupy.from_dlpack(dense[1:])
    assert (array.device.id, array.data.ptr) == (1, dense.data_ptr() + 8)
    assert array.get().tolist() == dense.to(torch.int8)[1:].to("cpu").tolist() == [[1, 4], [2, 5]]


@pytest.mark.parametrize("same_stream", [True, False])
def test_work_on_a_cuda_tensor_is_queued_on_torchs_stream(cupy, torch, fill, same_stream):
    tensor, side = emulator.cuda_tensor(torch.zeros(4, dtype=torch.int64)), torch.cuda.Stream()
    with busy(), torch.cuda.stream(side):
        assert torch.cuda.current_stream(0).cuda_stream == side.cuda_stream != 0
        with cupy.cuda.Stream.from_external(side) if same_stream else cupy.cuda.get_current_stream():
            fill(tensor.data_ptr(), 3)
        assert (tensor.mul_(2) + 1).tolist() == [7 if same_stream else 1] * 4
    assert torch.cuda.current_stream().cuda_stream == 0


# The stand-in as a whole


def test_installing_nests_and_is_undone():
    before = sys.modules.get("cupy")
    with emulator.installed() as module:
        with emulator.installed():
            pass
        import cupy.cuda.runtime

        assert cupy is module
    assert sys.modules.get("cupy") is before


def test_names_and_signatures_are_the_real_cupys():
    if not importlib.machinery.PathFinder.find_spec("cupy"):
        pytest.skip("CuPy is not installed")
    # In a process of its own, since the stand-in may be installed in this one.
    command = [sys.executable, "-m", "emulator.conformance"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr


def test_the_comparison_with_cupy_finds_differences():
    def real(a, b=1, *, c=2): ...

    assert not list(conformance.compare("f", lambda a, *, c=2: 0, real))
    for wrong in (lambda b, a=1: 0, lambda a, b=1, c=2: 0, lambda a=0: 0, lambda a, *, d=1: 0):
        assert list(conformance.compare("f", wrong, real))
    assert list(conformance.compare("C", type("C", (), {"extra": real}), object))
