// Choose the rows of a batch, a thread for each draw. Every held row is a whole transition, so none is
// rejected.

// Draw `s.draws + i` of SplitMix64, as on the CPU.
__device__ u64 random_bits(const State& s, i64 i) {
    u64 bits = u64(s.key) + u64(s.draws + i) * 0x9E3779B97F4A7C15ULL;
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL;
    return bits ^ (bits >> 31);
}

__device__ double random_fraction(const State& s, i64 i) { return double(random_bits(s, i) >> 11) * 0x1p-53; }

// Write what a window of steps sums up to. `row` is that of its last step.
__device__ void set_return(
    const State& s, const Outputs& out, i64 i, i64 row, double reward, double discount, i64 steps,
    bool terminated
) {
    out.column<float>(REWARD)[i] = narrowed(reward);
    out.column<float>(DISCOUNT)[i] = terminated ? 0.0f : narrowed(discount);
    out.column<i64>(STEPS)[i] = steps;
    out.column<bool>(TERMINATED)[i] = terminated;
    out.column<bool>(TRUNCATED)[i] = row >= 0 && header_of(s, row).truncated;
    out.last_rows()[i] = row;
}

// The row of the step that follows, or -1 if there is none or, unless `across`, it starts an episode.
__device__ i64 following(const State& s, i64 row, bool across) {
    if (header_of(s, row).next == 0) return -1;
    row = row_after(s, row, header_of(s, row).next);
    return across || header_of(s, row).step ? row : -1;
}

// Make entry i of a batch the row `row`, with up to n_step steps that continue each other. -1 gives zeros.
__device__ void choose(const State& s, const Outputs& out, i64 i, i64 row, i64 n_step, double gamma) {
    out.column<i64>(IDS)[i] = row < 0 ? -1 : id_of(s, row);
    if (s.obs.count == 0) return;
    if (row < 0) return set_return(s, out, i, -1, 0.0, 0.0, 0, false);
    double reward = widened(header_of(s, row).reward), discount = gamma;
    i64 steps = 1;
    for (i64 next; steps < n_step && (next = following(s, row, false)) >= 0; steps++) {
        row = next;
        reward += discount * widened(header_of(s, row).reward);
        discount *= gamma;
    }
    set_return(s, out, i, row, reward, discount, steps, header_of(s, row).terminated);
}

// The `length` single steps from `row`, as entry i of a batch of sequences.
__device__ void choose_sequence(
    const State& s, const Outputs& out, i64 i, i64 row, i64 length, i64 kind, double gamma
) {
    for (i64 at = i * length; at < (i + 1) * length; at++) {
        choose(s, out, at, row, 1, gamma);
        out.column<bool>(out.first_extra)[at] = row >= 0;
        out.column<bool>(out.first_extra + 1)[at] = row >= 0 && header_of(s, row).step == 0;
        if (row >= 0) row = following(s, row, kind == ACROSS);
    }
}

// The row of draw i: by the tree's masses if it has any, and otherwise uniform.
__device__ i64 drawn_row(const State& s, const Tree& tree, i64 i) {
    if (tree.sums.count) return descend(tree, random_fraction(s, i) * tree.sums[0]);
    return row_of(s, s.oldest + i64(__umul64hi(random_bits(s, i), u64(s.count - s.oldest))));
}

// Draw from `index`, or from all rows if that is null. A `length` of 0 is for transitions, not sequences.
// The gather that follows counts the draws.
extern "C" __global__ void __launch_bounds__(PHASED_BLOCK) draw(
    Shared* shared, Outputs out, i64 draws, const Index* index, i64 length, i64 kind, i64 n_step,
    double gamma, double beta, i64 first_phase, i64 stop_phase
) {
    const State& s = shared->s;
    bool weighed = s.prioritized && beta != 0.0;
    if (beta == OWN_BETA) beta = s.beta;
    const Tree& tree = index ? index->tree : s.tree;
    double total = tree.sums.count ? tree.sums[0] : double(s.count - s.oldest);
    // Doubles that are not negative are ordered like their bits, so the least is the farthest below the
    // total.
    const Scan lightest = {shared->tallies.data};
    i64 total_bits = __double_as_longlong(total);
    each_phase(first_phase, stop_phase, [&](i64 phase) {
        if (phase == CHOOSE) {
            if (thread_index() == 0 && total == 0.0)
                report(*shared, index && s.count > s.oldest ? NO_WINDOW : NOTHING_TO_DRAW);
            double least = tree.mins.count ? tree.mins[0] : total;
            each(draws, [&](i64 i) {
                i64 row = total > 0.0 ? drawn_row(s, tree, i) : -1;
                if (weighed && row >= 0) least = min(least, masses(tree)[row]);
                out.column<float>(WEIGHT)[i] = row >= 0;
                if (length) choose_sequence(s, out, i, row, length, kind, gamma);
                else choose(s, out, i, row, n_step, gamma);
            });
            if (weighed) lightest.set({0, total_bits - __double_as_longlong(least)});
        } else if (total > 0.0) {
            // (len * P) ** -beta over its largest value: len and the total cancel out.
            double least = __longlong_as_double(total_bits - lightest.total().max);
            each(draws, [&](i64 i) {
                double mass = masses(tree)[row_of(s, out.column<i64>(IDS)[i * max(length, 1LL)])];
                out.column<float>(WEIGHT)[i] = narrowed(pow(least / mass, beta));
            });
        }
    });
}

// The row of entry i if that is held. Otherwise it is reported, and -1.
__device__ i64 held_row(Shared& shared, const Inputs& in, i64 i) {
    i64 id = entry_id(in, i);
    if (id >= shared.s.oldest && id < shared.s.count) return row_of(shared.s, id);
    report(shared, NOT_HELD);
    return -1;
}

extern "C" __global__ void choose_given(
    Shared* shared, Outputs out, i64 rows, const __grid_constant__ Inputs in, i64 n_step, double gamma
) {
    each(rows, [&](i64 i) {
        i64 row = held_row(*shared, in, i);
        out.column<float>(WEIGHT)[i] = row >= 0;
        choose(shared->s, out, i, row, n_step, gamma);
    });
}

extern "C" __global__ void read_priorities(
    Shared* shared, const __grid_constant__ Inputs in, i64 rows, double* result
) {
    each(rows, [&](i64 i) {
        i64 row = held_row(*shared, in, i);
        result[i] = row < 0 ? 0.0 : shared->s.tree.priorities[row];
    });
}
