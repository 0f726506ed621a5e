// Find an env's steps by their place among its steps, in constant time however uneven the envs are.
//
// The hash table's first choice of slot is place * envs + env, so envs that keep pace never collide. The
// places of a single env follow from its ids.

__device__ i64 env_of(const Index& index, i64 key) { return key & ((1LL << index.env_bits) - 1); }

__device__ i64 first_slot(const Index& index, i64 key) {
    return ((key >> index.env_bits) * index.seen.count + env_of(index, key)) & (index.slots.count - 1);
}

__device__ i64 next_slot(const Index& index, i64 key, i64 slot) {
    return (slot + i64(u64(key) * 0x1E3779B97F4A7C15ULL >> 32 | 1)) & (index.slots.count - 1);
}

// The row of a step that is held.
__device__ i64 row_at(const State& s, const Index& index, i64 key) {
    if (index.slots.count == 0) return row_of(s, (key >> index.env_bits) - 1);
    i64 slot = first_slot(index, key);
    while (index.slots[slot] == 0 || index.tracks[index.slots[slot] - 1].key != key)
        slot = next_slot(index, key, slot);
    return index.slots[slot] - 1;
}

// The row of the same env's held step that is so many later, or earlier if negative.
__device__ i64 hop(const State& s, const Index& index, i64 row, i64 steps) {
    return row_at(s, index, index.tracks[row].key + steps * (1LL << index.env_bits));
}

// How many earlier steps of its env are held.
__device__ i64 steps_before(const Index& index, i64 row) {
    i64 key = index.tracks[row].key;
    return (key >> index.env_bits) - 1 - index.gone[env_of(index, key)];
}

// How many later steps of its episode are stored. A step of a later episode tells where that one began.
__device__ __noinline__ i64 steps_after(const State& s, const Index& index, i64 row) {
    i64 key = index.tracks[row].key, step = header_of(s, row).step;
    i64 least = 0, most = index.seen[env_of(index, key)] - (key >> index.env_bits);
    for (i64 stride = 64; least < most;) {
        i64 ahead = min(least + stride, most), found = header_of(s, hop(s, index, row, ahead)).step;
        if (found == step + ahead) least = ahead, stride *= 4;
        else most = ahead - found - 1, stride = (most - least + 1) / 2;
    }
    return least;
}

// How many later steps have a next_obs that may be a goal. -1 if not even this one has.
__device__ i64 later_goals(const State& s, const Index& index, i64 row) {
    i64 later = steps_after(s, index, row);
    return later - !has_next(header_of(s, hop(s, index, row, later)));
}

__device__ void forget_track(const Index& index, i64 row) {
    const Track track = index.tracks[row];
    atomicMax(&index.gone[env_of(index, track.key)], track.key >> index.env_bits);
    index.slots[track.slot] = 0;
}

__device__ void add_track(const State& s, const Index& index, i64 id) {
    i64 row = row_of(s, id), env = header_of(s, row).env;
    Track& track = index.tracks[row];
    track.key = (index.slots.count ? ++index.seen[env] : id + 1) << index.env_bits | env;
    if (index.slots.count == 0) return;
    i64 slot = first_slot(index, track.key);
    while (atomicCAS(&index.slots[slot], 0, int(row + 1))) slot = next_slot(index, track.key, slot);
    track.slot = int(slot);
}
