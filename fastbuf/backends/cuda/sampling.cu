// Choose the rows of a batch, a thread for each. Every held row is a whole transition, so none is rejected.

// Draw `s.draws + i` of SplitMix64, as on the CPU.
__device__ u64 random_bits(const State& s, i64 i) {
    u64 bits = u64(s.key) + u64(s.draws + i) * 0x9E3779B97F4A7C15ULL;
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL;
    return bits ^ (bits >> 31);
}

__device__ i64& least_of(Shared& shared, i64 turn) { return turn % 2 ? shared.least_odd : shared.least_even; }

// Sum up to n_step steps that continue each other from `row`, and note the row of the last.
__device__ void fold_steps(const State& s, const Outputs& out, i64 i, i64 row, i64 n_step, double gamma) {
    double reward = header_of(s, row).reward, discount = gamma;
    i64 steps = 1;
    for (; steps < n_step && header_of(s, row).next; steps++) {
        i64 following = row_after(s, row, header_of(s, row).next);
        if (header_of(s, following).step == 0) break;
        row = following;
        reward += discount * header_of(s, row).reward;
        discount *= gamma;
    }
    const Header& last = header_of(s, row);
    out.column<float>(REWARD)[i] = float(reward);
    out.column<float>(DISCOUNT)[i] = last.terminated ? 0.0f : float(discount);
    out.column<i64>(STEPS)[i] = steps;
    out.column<bool>(TERMINATED)[i] = last.terminated;
    out.column<bool>(TRUNCATED)[i] = last.truncated;
    out.last_rows()[i] = row;
}

// Make row i of a batch the one with this id. An id of -1 gives zeros.
__device__ void choose(const State& s, const Outputs& out, i64 i, i64 id, i64 n_step, double gamma) {
    out.column<i64>(IDS)[i] = id;
    out.column<float>(WEIGHT)[i] = id >= 0;
    if (s.obs.count == 0) return;
    if (id >= 0) return fold_steps(s, out, i, row_of(s, id), n_step, gamma);
    out.column<float>(REWARD)[i] = out.column<float>(DISCOUNT)[i] = 0.0f;
    out.column<bool>(TERMINATED)[i] = out.column<bool>(TRUNCATED)[i] = false;
    out.column<i64>(STEPS)[i] = 0;
}

extern "C" __global__ void draw(Shared* shared, u8* block, i64 padded, i64 rows, i64 n_step, double gamma) {
    const State& s = shared->s;
    const Outputs out = {block, padded, shared->block_offsets};
    bool drawable = s.prioritized ? s.tree.sums[0] > 0.0 : s.count > s.oldest;
    if (thread_index() == 0) shared->turn = shared->next_turn;
    if (!drawable && thread_index() == 0) report(*shared, NOTHING_TO_DRAW);
    each(rows, [&](i64 i) {
        i64 id = -1;
        if (drawable && s.prioritized) {
            i64 row = descend(s.tree, double(random_bits(s, i) >> 11) * 0x1p-53 * s.tree.sums[0]);
            atomicMax((u64*)&least_of(*shared, shared->next_turn), ~u64(__double_as_longlong(masses(s.tree)[row])));
            id = id_of(s, row);
        } else if (drawable) {
            id = s.oldest + i64(__umul64hi(random_bits(s, i), u64(s.count - s.oldest)));
        }
        choose(s, out, i, id, n_step, gamma);
    });
}

// What a draw leaves to the next launch, when every thread has chosen: the weights and the counters.
__device__ void finish_draw(Shared& shared, const Outputs& out, i64 rows, double beta) {
    State& s = shared.s;
    const i64* ids = out.column<i64>(IDS);
    if (thread_index() == 0) least_of(shared, shared.next_turn = shared.turn + 1) = 0;
    if (ids[0] < 0) return;
    if (thread_index() == 0) {
        s.draws += rows;
        s.sampled += rows;
    }
    if (!s.prioritized) return;
    each(rows, [&](i64 i) {
        double least = s.tree.mins.count ? s.tree.mins[0] : __longlong_as_double(~least_of(shared, shared.turn));
        // (len * P) ** -beta over its largest value: len and the total cancel out.
        out.column<float>(WEIGHT)[i] = float(pow(least / masses(s.tree)[row_of(s, ids[i])], beta));
    });
}

// The id of entry i if that is held. Otherwise it is reported, and -1.
__device__ i64 held_id(Shared& shared, const Inputs& in, i64 i) {
    i64 id = entry_id(in, i);
    if (id >= shared.s.oldest && id < shared.s.count) return id;
    report(shared, NOT_HELD);
    return -1;
}

extern "C" __global__ void choose_given(
    Shared* shared, u8* block, i64 padded, i64 rows, i64 n_step, double gamma, const __grid_constant__ Inputs in
) {
    const Outputs out = {block, padded, shared->block_offsets};
    each(rows, [&](i64 i) { choose(shared->s, out, i, held_id(*shared, in, i), n_step, gamma); });
}

extern "C" __global__ void read_priorities(Shared* shared, const __grid_constant__ Inputs in, i64 rows, double* result) {
    each(rows, [&](i64 i) {
        i64 id = held_id(*shared, in, i);
        result[i] = id < 0 ? 0.0 : shared->s.tree.priorities[row_of(shared->s, id)];
    });
}
