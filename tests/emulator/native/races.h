// The race detector.
//
// Blocks run one after another, and a thread runs from one barrier to the next without a break.
// Each such turn gets the next number, so a number tells whether an access was made in an earlier
// launch, another block, or before the last barrier. Nothing has to be cleared between launches.

enum Access { READ, WRITE, ATOMIC };

struct Turn {
    unsigned block, thread;
};

uint32_t now, launch_start, block_start, barrier_start;
std::vector<Turn> turns;  // those of this launch

// The history of eight bytes. Smaller accesses split it in halves, down to single bytes.
struct Cell {
    uint32_t turn[3];  // by kind of access: one turn that later accesses may race with
    uint32_t halves;   // an index into `split_cells`, unless turn[WRITE] is from an earlier launch
};
constexpr size_t WORD = 8;
constexpr size_t MAX_SPLIT_CELLS = size_t(1) << 32;

Cell* cells;
Cell* split_cells;
uint32_t split_count;

// A block that has counted itself in hands over what it did before its last barrier: its reads, and after a fence
// its writes too. The block that comes last takes them: the reads at once, and the writes after a fence of its own.
struct Arrival {
    uint32_t before;
    bool fenced;
};

std::map<const void*, std::vector<Arrival>> arrivals;  // by counter and block
const std::vector<Arrival>* taken;
uint32_t fenced_at, taken_at, writes_taken_at;

void begin_launch() {
    arrivals.clear();
    taken = nullptr;
    if (now > 1u << 30) {  // start again long before the numbers run out
        madvise(cells, ARENA / WORD * sizeof(Cell), MADV_DONTNEED);
        now = 0;
    }
    launch_start = now + 1;
    split_count = 1;
    turns.clear();
}

inline bool unordered(uint32_t turn) {
    return turn >= launch_start && turn != now && (turn < block_start || turn >= barrier_start);
}

[[gnu::noinline]] bool handed_over(uint32_t turn, Access access) {
    uint32_t since = access == READ ? taken_at : writes_taken_at;
    if (since < block_start || (since != now && since >= barrier_start)) return false;
    Arrival arrival = (*taken)[turns[turn - launch_start].block];
    return turn < arrival.before && (access == READ || arrival.fenced);
}

inline bool races(uint32_t turn, Access access) { return unordered(turn) && !(taken && handed_over(turn, access)); }

struct Conflict {
    uint32_t turn;  // 0 if there is none
    Access access;
};

// Note an access to all of a cell that is not split.
[[gnu::always_inline]] inline Conflict compare(Cell& cell, Access access) {
    if (races(cell.turn[WRITE], WRITE)) return {cell.turn[WRITE], WRITE};
    if (access != READ && races(cell.turn[READ], READ)) return {cell.turn[READ], READ};
    if (access != ATOMIC && races(cell.turn[ATOMIC], ATOMIC)) return {cell.turn[ATOMIC], ATOMIC};
    // Whatever would race with this access also races with an unordered one of its kind, so that one stays.
    if (!races(cell.turn[access], access)) cell.turn[access] = now;
    return {};
}

// Note an access to the bytes from `first` up to `end` of a cell that stands for `width` bytes.
template <size_t width> inline Conflict touch(Cell& cell, size_t first, size_t end, Access access) {
    if constexpr (width > 1) {
        if (cell.turn[WRITE] < launch_start) cell.halves = 0;
        if (!cell.halves && end - first < width) {
            split_cells[split_count] = split_cells[split_count + 1] = cell;
            cell.halves = split_count;
            cell.turn[WRITE] = now;
            split_count += 2;
        }
        if (cell.halves) {
            constexpr size_t half = width / 2;
            Cell* halves = split_cells + cell.halves;
            Conflict found{};
            if (first < half) found = touch<half>(halves[0], first, std::min(end, half), access);
            if (end > half && !found.turn)
                found = touch<half>(halves[1], std::max(first, half) - half, end - half, access);
            return found;
        }
    }
    return compare(cell, access);
}

[[gnu::always_inline]] inline Conflict note_access(size_t at, size_t size, Access access) {
    if (size == WORD && at % WORD == 0 && !cells[at / WORD].halves)  // most accesses
        return compare(cells[at / WORD], access);
    while (size) {
        size_t part = std::min(size, WORD - at % WORD);
        Conflict found = touch<WORD>(cells[at / WORD], at % WORD, at % WORD + part, access);
        if (found.turn) return found;
        at += part;
        size -= part;
    }
    return {};
}
