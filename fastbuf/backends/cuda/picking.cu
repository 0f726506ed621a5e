// Choose ids uniformly for samplers: among the newest rows, from given envs, or without repeats.

// A seed of OWN_SEED stands for the buffer's next random number.
__device__ u64 seed_of(const State& s, i64 seed) { return seed == OWN_SEED ? random_bits(s, 0) : u64(seed); }

// `out` is either the batch that a gather will fill, or has no columns and is only the ids.
__device__ void put_picked(Shared& shared, const Outputs& out, i64 i, i64 row) {
    out.chosen()[i] = row < 0 ? -1 : id_of(shared.s, row);
    if (out.padded) out.chosen_weights()[i] = row >= 0;
    if (row < 0) report(shared, NOTHING_TO_PICK), add_to(out.padded ? shared.refused : shared.unpicked, 1);
}

// How many rows below this one start a window.
__device__ i64 starts_before(const Tree& tree, i64 node) {
    double count = 0.0;
    for (i64 level = tree.starts.count - 1; level > 0; level--, node >>= FAN_BITS)
        for (i64 elder = node - node % FAN_OUT; elder < node; elder++)
            count += tree.sums[tree.starts[level] + elder];
    return i64(count);
}

// Of the starts in a range of held ids: the rank that the first has among all rows, and their number.
struct Ranks {
    i64 before, found;
};

__device__ Ranks starts_between(const State& s, const Index& starts, i64 first_id, i64 stop) {
    i64 first = row_of(s, first_id), last = row_of(s, stop - 1);
    i64 before = starts_before(starts.tree, first), wrapped = i64(starts.tree.sums[0]) * (last < first);
    return {before, starts_before(starts.tree, last) + starts.valid[last] - before + wrapped};
}

// Its row. Ranks go round the ring.
__device__ i64 start_at_rank(const Index& starts, i64 rank) {
    return descend(starts.tree, double(rank % i64(starts.tree.sums[0])));
}

// The row of a uniform start among so many of the newest rows, or -1 if they have none.
__device__ i64 start_among_newest(const State& s, const Index& starts, i64 count, u64 bits) {
    const Ranks ranks = starts_between(s, starts, s.count - count, s.count);
    return ranks.found ? start_at_rank(starts, ranks.before + below(bits, ranks.found)) : -1;
}

// The row of a uniform start of one of several envs, or -1. It searches for the step that ends it.
__device__ i64 start_of_env(const State& s, const Index& starts, const Index& tracks, i64 env, u64 bits) {
    auto row = [&](i64 place) { return row_at(s, tracks, place << tracks.env_bits | env); };
    i64 first = tracks.gone[env] + 1, high = tracks.seen[env];
    i64 low = first + starts.width - 2; // only steps above this end one
    u32 before = low < high ? u32(starts.tally[row(low + 1)]) - starts.valid[row(first)] : 0;
    u32 found = low < high ? u32(starts.tally[row(high)]) - before : 0, count = found;
    // The tally leaves out the newest steps, which only a termination makes starts.
    i64 untallied = max(first, high - starts.width + 2);
    for (i64 place = untallied; place <= high; place++) count += starts.valid[row(place)];
    if (count == 0) return -1;
    u32 rank = u32(below(bits, count));
    for (i64 place = untallied; rank >= found; place++)
        if ((found += starts.valid[row(place)]) > rank) return row(place);
    while (high - low > 1) {
        i64 middle = (low + high) >> 1;
        if (u32(starts.tally[row(middle)]) - before > rank) high = middle;
        else low = middle;
    }
    return row(high - (starts.width - 1));
}

// Among the `newest`, or with `tracks` from an env for each draw: each in turn for `per_env` draws, or if
// that is 0 the one that `in` has. With an index of `starts`, a row that starts no window is drawn again.
// After a few misses, a start is looked up by its rank.
extern "C" __global__ void pick(
    Shared* shared, const __grid_constant__ Outputs out, const Index* starts, i64 seed, const Index* tracks,
    const __grid_constant__ Inputs in, i64 per_env, i64 newest
) {
    const State& s = shared->s;
    each(out.draws, [&](i64 i) {
        i64 env = !tracks ? -1 : per_env ? i / per_env % s.heads.count : entry_id(in, i);
        i64 first = max(s.oldest, s.count - newest), count = s.count - first;
        if (tracks) {
            bool known = env >= 0 && env < tracks->seen.count;
            first = known ? tracks->gone[env] + 1 : 0;
            count = known ? tracks->seen[env] - tracks->gone[env] : 0;
        }
        auto start_at = [&](i64 place) {
            i64 row = tracks ? row_at(s, *tracks, place << tracks->env_bits | env) : row_of(s, place);
            return !starts || starts->valid[row] ? row : -1;
        };
        u64 bits = split_mix(seed_of(s, seed), i);
        i64 row = -1;
        for (i64 attempt = 0; row < 0 && count && attempt < PICK_ATTEMPTS; attempt++)
            row = start_at(first + below(attempt ? split_mix(bits, attempt) : bits, count));
        if (row < 0 && count) {
            bits = split_mix(bits, PICK_ATTEMPTS);
            row = tracks && tracks->seen.count > 1 ? start_of_env(s, *starts, *tracks, env, bits)
                                                   : start_among_newest(s, *starts, count, bits);
        }
        put_picked(*shared, out, i, row);
    });
}

// The first `group` steps of a Fisher-Yates shuffle of `count` items, for each group of `draws`, in linear
// time.
//
// Step t swaps item t with a later one, which depends on t alone. So the steps are listed by that later
// place, in a hash table, and each thread traces its own item back through the few swaps that have moved it.
struct Shuffle {
    int* table; // for each draw the head of a list, and then for each the next in its list. Steps count
                // from 1.
    i64 draws, group, count;
    u64 key;
    i64 number, stride; // the seed of group g is random number `number + g * stride` of the key

    // In the last phase, calls f(i, item) for each draw.
    template <class F> __device__ void run(i64 phase, F f) const {
        each(draws, [&](i64 i) {
            if (phase == CLEAR_LISTS) return void(table[i] = 0);
            u64 seed = split_mix(key, number + i / group * stride);
            auto other = [&](i64 t) { return t + below(split_mix(seed, t), count - t); };
            i64 own = i % group, item = other(own);
            int *heads = table + (i - own), *nexts = heads + draws;
            if (phase == LIST_SWAPS) return void(nexts[own] = atomicExch(&heads[item % group], int(own + 1)));
            for (i64 before = own, latest; true; item = before = latest) {
                latest = -1;
                for (i64 t = heads[item % group] - 1; t >= 0; t = nexts[t] - 1)
                    if (t < before && t > latest && other(t) == item) latest = t;
                if (latest < 0) return f(i, item);
            }
        });
    }
};

// Among all held rows, or those of `starts`, each of which has mass 1. With a `table`, none comes twice in a
// `group`.
extern "C" __global__ void __launch_bounds__(PHASED_BLOCK) pick_ranks(
    Shared* shared, const __grid_constant__ Outputs out, const Index* starts, i64 seed, int* table, i64 group,
    i64 first_phase, i64 stop_phase
) {
    const State& s = shared->s;
    i64 count = starts ? i64(starts->tree.sums[0]) : s.count - s.oldest;
    const Shuffle shuffle = {table, out.draws, group, count, seed_of(s, seed), 0, 1};
    auto put = [&](i64 i, i64 rank) {
        put_picked(
            *shared, out, i, starts ? descend(starts->tree, double(rank)) : row_of(s, s.oldest + rank)
        );
    };
    each_phase(first_phase, stop_phase, [&](i64 phase) {
        if (count < (table ? group : 1))
            each(phase ? 0 : out.draws, [&](i64 i) { put_picked(*shared, out, i, -1); });
        else if (table) shuffle.run(phase, put);
        else each(out.draws, [&](i64 i) { put(i, below(split_mix(shuffle.key, i), count)); });
    });
}

// The order of a mix's rows in each of its calls, from the generator of its first part, which is this buffer
// and uses `stride` numbers in a call.
extern "C" __global__ void __launch_bounds__(PHASED_BLOCK) shuffle_mix(
    Shared* shared, int* order, i64 draws, i64 group, i64 stride, i64 first_phase, i64 stop_phase
) {
    const State& s = shared->s;
    const Shuffle shuffle = {order + draws, draws, group, group, ~u64(s.key), s.draws, stride};
    each_phase(first_phase, stop_phase, [&](i64 phase) {
        shuffle.run(phase, [&](i64 i, i64 item) { order[i] = int(item); });
    });
}
