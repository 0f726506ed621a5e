// The library that Python calls and that every compiled kernel is linked to. One caller at a time.

#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <map>
#include <numeric>
#include <utility>
#include <vector>

#define API __attribute__((visibility("default")))

API unsigned threadIdx, blockIdx, blockDim, gridDim;

// Each part builds on those before it.
#include "memory.h"
#include "races.h"
#include "threads.h"
#include "hooks.h"

extern "C" {

API bool start() {
    arena = reserve<char>(ARENA);
    pages = reserve<Page>(ARENA / PAGE);
    cells = reserve<Cell>(ARENA / WORD);
    split_cells = reserve<Cell>(MAX_SPLIT_CELLS);
    char* stacks = reserve<char>(MAX_THREADS * STACK);
    if (!arena || !pages || !cells || !split_cells || !stacks) return false;
    for (unsigned i = 0; i < MAX_THREADS; i++) create_fiber(&fibers[i], stacks + i * STACK);
    return true;
}

API void seed(uint64_t value) { random_state = value; }

// Addresses are never handed out twice, so a stale pointer always stays one.
API char* take_addresses(size_t size) {
    size_t length = whole_pages(size) + RED_ZONE;
    if (length > ARENA - arena_used) return nullptr;
    return arena + std::exchange(arena_used, arena_used + length);
}

API void set_live(char* address, size_t size, int owner) {
    Page* page = &pages[offset_of(address) / PAGE];
    for (size_t at = 0; at < size; at += PAGE)
        *page++ = {uint16_t(std::min(PAGE, size - at)), int8_t(owner), false};
    memset(address, POISON, size);
}

API void set_freed(char* address, size_t size) {
    std::fill_n(&pages[offset_of(address) / PAGE], whole_pages(size) / PAGE, Page{0, 0, true});
}

API void discard(char* address, size_t size) {
    madvise(address, whole_pages(size), MADV_DONTNEED);
    madvise(&cells[offset_of(address) / WORD], whole_pages(size) / WORD * sizeof(Cell), MADV_DONTNEED);
}

API bool is_emulated(const char* address) { return offset_of(address) < ARENA; }

API const char* refuse(const char* address, size_t size, int owner) { return refusal(address, size, owner); }

API const Fault* launch(void (*run)(const char*), const char* const* library, int on_device, unsigned blocks,
                        unsigned threads, const char* packed, size_t size) {
    kernel = run;
    image = library;
    device = on_device;
    gridDim = blocks;
    blockDim = threads;
    memcpy(arguments, packed, size);
    fault.kind = nullptr;
    begin_launch();
    // A prime above every grid size, so that its multiples reach each block once.
    constexpr uint64_t STRIDE = 2654435761;
    blockIdx = random_below(blocks);
    for (unsigned done = 0; done < blocks && !fault.kind; done++) {
        run_block();
        blockIdx = (blockIdx + STRIDE) % blocks;
    }
    return fault.kind ? &fault : nullptr;
}
}
