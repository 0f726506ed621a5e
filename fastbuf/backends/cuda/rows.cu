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

__device__ void set_oldest(State& s, i64 oldest) {
    s.oldest = oldest;
    s.origin = oldest - oldest % s.capacity;
}

struct Outputs : BatchMemory {
    template <class T> __device__ T* column(i64 index) const {
        return (T*)(address + padded * offsets[index]);
    }
    __device__ bool wanted(i64 index) const { return offsets[index + 1] > offsets[index]; }
    // The row of each entry's last step.
    __device__ i64* last_rows() const { return (i64*)(address + last_rows_offset); }
};
