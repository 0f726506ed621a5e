// Runs the threads of a block as fibers, in random order.
//
// ucontext only puts each fiber on its stack, once. Switches use the compiler's own setjmp, which
// makes no system call. A thread that ends without meeting a barrier leaves its fiber to the next.

constexpr unsigned MAX_THREADS = 1024;
constexpr size_t STACK = 64 * 1024 + 320;  // uneven, or all stacks would share a few cache lines

using Place = void* [5];

struct Fiber {
    Place start, resume;
    char* stack;
    unsigned thread;
};

struct Fault {
    const char* kind;
    const void* code;
    unsigned block, thread;
    char detail[200];
};

Fiber fibers[MAX_THREADS];
Fiber* running;
Place host;
Fault fault;
uint64_t random_state;

void (*kernel)(const char*);
const char* const* image;  // the two ends of the kernel's library, and the start of its shared memory
alignas(256) char arguments[4096];

struct {
    unsigned order[MAX_THREADS], started, fibers_used;
    Fiber *ready[MAX_THREADS], *waiting[MAX_THREADS];
    unsigned ready_count, waiting_count;
    int returned;  // a thread that has, or -1
    uint64_t barrier_path;
    const void* barrier_code;
} block;

[[noreturn, gnu::noinline]] void jump(Place place) { __builtin_longjmp(place, 1); }

// Abandon the launch. `code` is the return address of the hook that found the fault.
template <class... T>
[[noreturn, gnu::cold]] void fail(const char* kind, const void* code, const char* format, T... values) {
    fault = {kind, code, blockIdx, threadIdx, {}};
    snprintf(fault.detail, sizeof fault.detail, format, values...);
    jump(host);
}

unsigned random_below(unsigned limit) {
    random_state = random_state * 6364136223846793005u + 1442695040888963407u;
    return (random_state >> 32) * limit >> 32;
}

template <class T> T take_any(T* items, unsigned count) {
    return std::exchange(items[random_below(count)], items[count - 1]);
}

void begin_turn() {
    threadIdx = running->thread;
    now++;
    turns.push_back({blockIdx, threadIdx});
}

[[noreturn]] void run_next() {
    if (block.started < blockDim) {
        running = &fibers[block.fibers_used++];
        jump(running->start);
    }
    if (!block.ready_count) {
        if (!block.waiting_count) jump(host);
        if (block.returned >= 0) {
            threadIdx = block.waiting[0]->thread;
            fail("divergent barrier", block.barrier_code, "thread %d returned without reaching it",
                 block.returned);
        }
        std::copy_n(block.waiting, block.waiting_count, block.ready);
        block.ready_count = std::exchange(block.waiting_count, 0);
        barrier_start = now + 1;
    }
    running = take_any(block.ready, block.ready_count--);
    begin_turn();
    jump(running->resume);
}

void fiber_main() {
    if (!__builtin_setjmp(running->start)) jump(host);
    while (block.started < blockDim) {
        running->thread = take_any(block.order, blockDim - block.started++);
        begin_turn();
        kernel(arguments);
        block.returned = threadIdx;
    }
    run_next();
}

[[gnu::noinline]] void create_fiber(Fiber* fiber, char* stack) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {.ss_sp = stack, .ss_flags = 0, .ss_size = STACK};
    context.uc_link = nullptr;
    makecontext(&context, fiber_main, 0);
    fiber->stack = stack;
    running = fiber;
    if (!__builtin_setjmp(host)) setcontext(&context);
}

size_t shared_offset(const void* address) { return uintptr_t(address) - uintptr_t(image[2]) / WORD * WORD; }

[[gnu::noinline]] void run_block() {
    // A block finds nothing of use in shared memory, and cannot race there with another.
    memset((char*)image[2], POISON, image[1] - image[2]);
    std::fill_n(cells, shared_offset(image[1]) / WORD + 1, Cell{});
    std::iota(block.order, block.order + blockDim, 0);
    block.started = block.fibers_used = block.ready_count = block.waiting_count = 0;
    block.returned = -1;
    block_start = barrier_start = now + 1;
    if (!__builtin_setjmp(host)) run_next();
}

extern "C" API void emulator_barrier(int site) {
    const void* code = __builtin_return_address(0);
    // A barrier in a helper is a different one for each place that calls the helper.
    uint64_t path = site;
    auto frame = (const char* const*)__builtin_frame_address(0);
    for (; image[0] <= frame[1] && frame[1] < image[1]; frame = (const char* const*)frame[0])
        path = path * 1099511628211u + uintptr_t(frame[1]);
    if (block.waiting_count && path != block.barrier_path)
        fail("divergent barrier", code, "thread %u waits at another", block.waiting[0]->thread);
    block.barrier_path = path;
    block.barrier_code = code;
    block.waiting[block.waiting_count++] = running;
    if (!__builtin_setjmp(running->resume)) run_next();
}
