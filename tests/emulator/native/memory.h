// Emulated memory: one huge mapping that is committed page by page, and who owns each page.

constexpr size_t PAGE = 4096;
constexpr size_t ARENA = size_t(1) << 38;
constexpr size_t RED_ZONE = 16 * PAGE;
constexpr size_t SHARED = 1 << 24;  // never handed out: the history of these bytes is that of shared memory
constexpr int POISON = 0xA5;
constexpr int PINNED = -1, ANY_DEVICE = -2;  // owners besides the devices 0, 1, ...

struct Page {
    uint16_t live;  // how many of its first bytes may be used
    int8_t owner;
    bool freed;
};

template <class T> T* reserve(size_t count) {
    size_t size = count * sizeof(T);
    void* start = mmap(0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) return nullptr;
    madvise(start, size, MADV_NOHUGEPAGE);  // allocations lie far apart
    return (T*)start;
}

char* arena;
Page* pages;
size_t arena_used = SHARED;

size_t offset_of(const void* address) { return uintptr_t(address) - uintptr_t(arena); }

size_t whole_pages(size_t size) { return (size + PAGE - 1) / PAGE * PAGE; }

// Why `owner` may not use these bytes, or null if it may.
inline const char* refusal(const void* address, size_t size, int owner) {
    size_t at = offset_of(address);
    if (at >= ARENA) return uintptr_t(address) < RED_ZONE ? "null pointer" : "host memory";
    while (size) {
        Page page = pages[at / PAGE];
        size_t part = std::min(size, PAGE - at % PAGE);
        if (at % PAGE + part > page.live) return page.freed ? "use after free" : "out of bounds";
        if (page.owner != owner) {
            if (page.owner == PINNED) return "host memory";
            if (owner == PINNED) return "device memory";
            if (owner != ANY_DEVICE) return "another device's memory";
        }
        at += part;
        size -= part;
    }
    return nullptr;
}
