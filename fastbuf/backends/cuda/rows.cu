// Find things in the ring, the heads and the pool.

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

__device__ void set_oldest(State& s, i64 oldest) {
    s.oldest = oldest;
    if (oldest - s.origin >= s.capacity) s.origin = oldest - oldest % s.capacity;
}

// The row of the env's next step, or -1 if there is none or, unless `across`, it starts an episode.
__device__ i64 following(const State& s, i64 row, bool across) {
    if (header_of(s, row).next == 0) return -1;
    row = row_after(s, row, header_of(s, row).next);
    return across || header_of(s, row).step ? row : -1;
}

__device__ bool has_next(const Header& header) { return !(header.marks & IS_PLACEHOLDER); }

// The next row of a return, or -1. A step with a placeholder helps only if it is terminated.
__device__ i64 next_in_return(const State& s, i64 row) {
    if (header_of(s, row).terminated | header_of(s, row).marks || (row = following(s, row, false)) < 0)
        return -1;
    return header_of(s, row).terminated || has_next(header_of(s, row)) ? row : -1;
}

// As `row_of`, but -1 stays.
__device__ i64 row_or_none(const State& s, i64 id) { return id < 0 ? -1 : row_of(s, id); }

// One item of a row's rewards.
__device__ double reward_at(const State& s, i64 row, i64 item) {
    return widened(((const float*)(row_bytes(s, row) + s.rewards.offset))[item]);
}
