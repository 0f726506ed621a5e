// What g++'s sanitizers call from a kernel, defined here instead of by their libraries.

int device;

inline bool within(const void* address, size_t size, const char* start, size_t length) {
    size_t at = uintptr_t(address) - uintptr_t(start);
    return at < length && size <= length - at;
}

[[gnu::always_inline]] inline void check(const void* address, size_t size, Access access, const void* code) {
    static const char* const names[] = {"read", "write", "atomic"};
    if (access == READ && within(address, size, arguments, sizeof arguments)) return;
    if (access != ATOMIC && within(address, size, running->stack, STACK)) return;
    size_t at = offset_of(address);
    if (within(address, size, image[2], image[1] - image[2])) {
        at = shared_offset(address);
    } else if (const char* kind = refusal(address, size, device)) {
        if (!size || (access == READ && within(address, size, image[0], image[1] - image[0]))) return;
        fail(kind, code, "%s of %zu bytes at %p", names[access], size, address);
    }
    Conflict found = note_access(at, size, access);
    if (found.turn) {
        Turn other = turns[found.turn - launch_start];
        fail("data race", code, "%s of %zu bytes at %p, against the %s by block %u, thread %u", names[access],
             size, address, names[found.access], other.block, other.thread);
    }
}

#define HOOK extern "C" API
#define CALLER __builtin_return_address(0)
#define SIZED_HOOKS(size)                                                              \
    HOOK void __tsan_read##size(void* address) { check(address, size, READ, CALLER); } \
    HOOK void __tsan_write##size(void* address) { check(address, size, WRITE, CALLER); }

SIZED_HOOKS(1)
SIZED_HOOKS(2)
SIZED_HOOKS(4)
SIZED_HOOKS(8)
SIZED_HOOKS(16)
HOOK void __tsan_read_range(void* address, size_t size) { check(address, size, READ, CALLER); }
HOOK void __tsan_write_range(void* address, size_t size) { check(address, size, WRITE, CALLER); }
HOOK void __tsan_init() {}
HOOK void __tsan_func_exit() {}

// compiler.py limits a frame to a quarter of the stack, so this is in time.
HOOK void __tsan_func_entry(void*) {
    if ((char*)__builtin_frame_address(0) < running->stack + STACK / 2)
        fail("stack overflow", CALLER, "more than %zu bytes in use", STACK / 2);
}

HOOK void emulator_atomic(void* address, size_t size) {
    // The caller is the shim. A fault is easier to find from the line that called that.
    const void* code = __builtin_return_address(1);
    if (uintptr_t(address) % size) fail("misaligned address", code, "atomic at %p", address);
    check(address, size, ATOMIC, code);
}

HOOK void __threadfence() {
    fenced_at = now;
    if (taken && taken_at == now) writes_taken_at = now;
}

HOOK void emulator_arrive(void* counter, bool last) {
    std::vector<Arrival>& blocks = arrivals[counter];
    blocks.resize(gridDim);
    blocks[blockIdx] = {barrier_start, fenced_at == now};
    if (last) taken = &blocks, taken_at = now, writes_taken_at = 0;
}

// g++ does not instrument calls of these three, so the linker sends them here.
HOOK void* __wrap_memmove(void* to, const void* from, size_t size) {
    check(from, size, READ, CALLER);
    check(to, size, WRITE, CALLER);
    return memmove(to, from, size);
}
HOOK void* __wrap_memcpy(void*, const void*, size_t) __attribute__((alias("__wrap_memmove")));
HOOK void* __wrap_memset(void* to, int value, size_t size) {
    check(to, size, WRITE, CALLER);
    return memset(to, value, size);
}

// This check knows the type, where the size alone cannot tell two doubles from an __align__(16).
HOOK void __ubsan_handle_type_mismatch_v1(void*, void* address) {
    fail("misaligned address", CALLER, "%p does not suit its type", address);
}

// These would crash the process, or give other results here than on a device.
#define UNDEFINED(name, what) \
    HOOK void __ubsan_handle_##name() { fail("undefined behaviour", CALLER, "%s", what); }

UNDEFINED(divrem_overflow, "integer division by zero")
UNDEFINED(out_of_bounds, "index outside an array of fixed size")
UNDEFINED(shift_out_of_bounds, "shift by a negative count, or by the type's width or more")
UNDEFINED(float_cast_overflow, "cast of a float that the integer type cannot hold")
