// Choose ids uniformly for samplers: among the newest rows, from given envs, or without repeats.

__device__ void put_picked(Shared& shared, i64* ids, i64 i, i64 row) {
    ids[i] = row < 0 ? -1 : id_of(shared.s, row);
    if (row < 0) report(shared, NOTHING_TO_PICK), add_to(shared.unpicked, 1);
}

// Among the `newest`, or with `tracks` from the env that `in` has for each draw. With an index of `starts`, a
// row that starts no window is drawn again.
extern "C" __global__ void pick(
    Shared* shared, i64* ids, i64 draws, const Index* starts, const Index* tracks,
    const __grid_constant__ Inputs in, i64 newest, i64 seed
) {
    const State& s = shared->s;
    each(draws, [&](i64 i) {
        i64 env = tracks ? entry_id(in, i) : -1, first = max(s.oldest, s.count - newest), count = s.count - first;
        if (tracks) {
            bool known = env >= 0 && env < tracks->seen.count;
            first = known ? tracks->gone[env] + 1 : 0;
            count = known ? tracks->seen[env] - tracks->gone[env] : 0;
        }
        auto start_at = [&](i64 place) {
            i64 row = tracks ? row_at(s, *tracks, place << tracks->env_bits | env) : row_of(s, place);
            return !starts || starts->valid[row] ? row : -1;
        };
        u64 bits = split_mix(u64(seed), i);
        i64 row = -1;
        for (i64 attempt = 0; row < 0 && attempt < 4 * count; attempt++)
            row = start_at(first + below(attempt ? split_mix(bits, attempt) : bits, count));
        // There is hardly any start, or none: look at them all.
        for (i64 place = first, stop = row < 0 ? first + count : first, found = 0; place < stop; place++) {
            i64 start = start_at(place);
            found += start >= 0;
            if (start >= 0 && below(split_mix(bits, -found), found) == 0) row = start;
        }
        put_picked(*shared, ids, i, row);
    });
}

// Among all held rows, or those of `starts`, each of which has mass 1.
//
// A `distinct` group is the start of a Fisher-Yates shuffle. Each thread traces its item back through the
// swaps before its own, which it draws again.
extern "C" __global__ void pick_ranks(
    Shared* shared, i64* ids, i64 draws, const Index* starts, i64 group, i64 distinct, i64 seed
) {
    const State& s = shared->s;
    i64 count = starts ? i64(starts->tree.sums[0]) : s.count - s.oldest;
    each(draws, [&](i64 i) {
        if (count < (distinct ? group : 1)) return put_picked(*shared, ids, i, -1);
        i64 own = distinct ? i % group : 0, rank = own + below(split_mix(u64(seed), i), count - own);
        for (i64 t = own - 1; t >= 0; t--)
            if (t + below(split_mix(u64(seed), i - own + t), count - t) == rank) rank = t;
        put_picked(*shared, ids, i, starts ? descend(starts->tree, double(rank)) : row_of(s, s.oldest + rank));
    });
}
