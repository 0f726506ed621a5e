// Find things in the ring, the heads, the pool and a batch.

// The row of a held id.
__device__ i64 row_of(const State& s, i64 id) {
    i64 row = id - s.origin;
    return row >= s.capacity ? row - s.capacity : row;
}

// The id that a held row has.
__device__ i64 id_of(const State& s, i64 row) {
    i64 id = s.origin + row;
    return id < s.oldest ? id + s.capacity : id;
}

__device__ i64 row_after(const State& s, i64 row, i64 distance) {
    row += distance;
    return row >= s.capacity ? row - s.capacity : row;
}

__device__ u8* row_bytes(const State& s, i64 row) { return s.rows.data + row * s.row_size; }
__device__ Header& header_of(const State& s, i64 row) { return *(Header*)row_bytes(s, row); }

// The next_obs of an env's newest step.
__device__ u8* head_obs(const State& s, i64 env) { return s.head_obs.data + env * s.obs_size; }

__device__ u8* pool_entry(const State& s, i64 position) {
    u8* page = s.pool.pages[position / s.pool.page_entries % s.pool.pages.count].data;
    return page + position % s.pool.page_entries * s.obs_size;
}

// Where a byte of a leaf's frames, counted one frame after the other, lies in a channels-last stack.
__device__ i64 woven_offset(const Leaf& leaf, i64 at) {
    i64 frame = at / leaf.frame, within = at % leaf.frame;
    return (within / leaf.run * (leaf.size / leaf.frame) + frame) * leaf.run + within % leaf.run;
}

__device__ void set_oldest(State& s, i64 oldest) {
    s.oldest = oldest;
    s.origin = oldest - oldest % s.capacity;
}

// The row of the env's next step, or -1 if there is none or, unless `across`, it starts an episode.
__device__ i64 following(const State& s, i64 row, bool across) {
    if (header_of(s, row).next == 0) return -1;
    row = row_after(s, row, header_of(s, row).next);
    return across || header_of(s, row).step ? row : -1;
}

// As `row_of`, but -1 stays.
__device__ i64 row_or_none(const State& s, i64 id) { return id < 0 ? -1 : row_of(s, id); }

// One item of a row's rewards.
__device__ double reward_at(const State& s, i64 row, i64 item) {
    return widened(((const float*)(row_bytes(s, row) + s.rewards.offset))[item]);
}

// Where a leaf's value goes, if anywhere. It is `wide` if it takes bfloat16 as float32.
struct Target {
    u8* data;
    bool wide;

    __device__ Target after(i64 bytes) const { return {data + (bytes << wide), wide}; }
};

struct Outputs : BatchMemory {
    template <class T> __device__ T* column(i64 index) const {
        return (T*)(address + padded * offsets[index]);
    }
    template <class T> __device__ T* extra(i64 index) const { return column<T>(grid.extra + index); }
    __device__ i64* chosen() const { return (i64*)(address + chosen_offset); }
    __device__ float* chosen_weights() const { return (float*)(chosen() + draws); }
    // For each entry of `ids`, the id whose values it gets. Padding has that of the nearest step.
    __device__ i64* copied() const { return grid.windows ? extra<i64>(COPIED) : chosen(); }

    // An entry's bytes in a column that may have other positions than `ids`. Null if it has none there.
    __device__ u8* target(i64 index, i64 entry, i64 size) const {
        i64 positions = grid.positions[index];
        if (positions != grid.width) {
            i64 rest = entry % (grid.width * inner);
            if (rest >= positions * inner) return nullptr;
            entry = entry / (grid.width * inner) * positions * inner + rest;
        }
        return column<u8>(index) + entry * size;
    }
    __device__ Target target(const Leaf& leaf, i64 index, i64 entry) const {
        bool wide = leaf.bfloat16 && grid.widens;
        return {target(index, entry, leaf.size << wide), wide};
    }
    template <class T> __device__ void put(i64 index, i64 entry, T value) const {
        if (u8* at = target(index, entry, sizeof(T))) *(T*)at = value;
    }
};
