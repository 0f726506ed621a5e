// Choose the ids of a batch, a thread for each draw. Every held row is a whole transition, so none is
// rejected.

// That number of SplitMix64's stream, as on the CPU.
__device__ u64 split_mix(u64 key, i64 number) {
    u64 bits = key + u64(number) * 0x9E3779B97F4A7C15ULL;
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL;
    return bits ^ (bits >> 31);
}

__device__ i64 below(u64 bits, i64 count) { return i64(__umul64hi(bits, u64(count))); }
__device__ u64 random_bits(const State& s, i64 i) { return split_mix(u64(s.key), s.draws + i); }
__device__ double fraction_of(u64 bits) { return double(bits >> 11) * 0x1p-53; }
__device__ double random_fraction(const State& s, i64 i) { return fraction_of(random_bits(s, i)); }

// A held id from random number i, or -1 if there is none.
__device__ i64 uniform_id(const State& s, i64 i) {
    return s.count > s.oldest ? s.oldest + below(random_bits(s, i), s.count - s.oldest) : -1;
}

// The first random number of draw i, as if each `group` of draws were a call. Its next is `group` further on.
__device__ i64 number_of(const Outputs& out, i64 i, i64 group) {
    return out.grid.numbers == 1 ? i : i + i / group * group * (out.grid.numbers - 1);
}

// (len * P) ** -beta over its largest value: len and the total cancel out.
__device__ void weigh(
    const State& s, const Tree& tree, const Outputs& out, i64 i, double least, double beta
) {
    out.chosen_weights()[i] = narrowed(pow(least / masses(tree)[row_of(s, out.chosen()[i])], beta));
}

// Draw from the starts in `index`, or from all rows if that is null. The gather that follows counts the
// draws.
extern "C" __global__ void __launch_bounds__(PHASED_BLOCK) draw(
    Shared* shared, const __grid_constant__ Outputs out, i64 group, const Index* index, double beta,
    i64 first_phase, i64 stop_phase
) {
    const State& s = shared->s;
    bool weighed = s.prioritized && beta != 0.0 && group == out.draws;
    if (beta == OWN_BETA) beta = s.beta;
    const Tree& tree = index ? index->tree : s.tree;
    double total = tree.sums.count ? tree.sums[0] : double(s.count - s.oldest);
    each_phase(first_phase, stop_phase, [&](i64 phase) {
        if (phase == CHOOSE) {
            if (thread_index() == 0 && total == 0.0)
                report(*shared, index && s.count > s.oldest ? NO_WINDOW : NOTHING_TO_DRAW);
            double least = tree.mins.count ? tree.mins[0] : total;
            each(out.draws, [&](i64 i) {
                i64 row = -1, number = number_of(out, i, group);
                if (total > 0.0 && tree.sums.count) row = descend(tree, random_fraction(s, number) * total);
                else if (total > 0.0) row = row_of(s, uniform_id(s, number));
                if (weighed && row >= 0) least = min(least, masses(tree)[row]);
                out.chosen()[i] = row < 0 ? -1 : id_of(s, row);
                out.chosen_weights()[i] = row >= 0;
            });
            if (!weighed) return;
            least = least_in_block(least);
            if (threadIdx.x == 0) shared->lightest[blockIdx.x] = least;
        } else if (total > 0.0) {
            double least = shared->lightest[0];
            each(gridDim.x, [&](i64 block) { least = min(least, shared->lightest[block]); }, in_block());
            if (gridDim.x > 1) least = least_in_block(least);
            each(out.draws, [&](i64 i) { weigh(s, tree, out, i, least, beta); });
        }
    });
}

// In place of the last phase of `draw`, if that stands for several calls. Each call has a block.
extern "C" __global__ void weigh_groups(
    Shared* shared, const __grid_constant__ Outputs out, i64 group, const Index* index, double beta
) {
    const State& s = shared->s;
    const Tree& tree = index ? index->tree : s.tree;
    if (tree.sums[0] == 0.0) return;
    i64 calls = 0;
    double own = s.beta;
    for (i64 call = blockIdx.x; call < out.draws / group; call += gridDim.x) {
        for (; calls < call; calls++) own = min(own + s.beta_increment, 1.0);
        double least = tree.mins.count ? tree.mins[0] : tree.sums[0];
        for (i64 i = call * group + threadIdx.x; i < (call + 1) * group; i += blockDim.x)
            least = min(least, masses(tree)[row_of(s, out.chosen()[i])]);
        least = least_in_block(least);
        for (i64 i = call * group + threadIdx.x; i < (call + 1) * group; i += blockDim.x)
            weigh(s, tree, out, i, least, beta == OWN_BETA ? own : beta);
    }
}

__device__ bool is_held(const State& s, i64 id) { return id >= s.oldest && id < s.count; }

__device__ bool is_start(const State& s, const Grid& grid, i64 row) {
    if (header_of(s, row).step % grid.stride) return false;
    for (i64 t = 1, later; t < grid.steps; t++, row = later)
        if ((later = following(s, row, grid.across)) < 0) return grid.absorbs && header_of(s, row).terminated;
    return true;
}

// Take the caller's ids, and `weights` unless that is null. One that cannot be read is reported, and -1.
extern "C" __global__ void choose_given(
    Shared* shared, const __grid_constant__ Outputs out, const __grid_constant__ Inputs in,
    const float* weights
) {
    const State& s = shared->s;
    each(out.draws, [&](i64 i) {
        i64 id = entry_id(in, i), row = is_held(s, id) ? row_of(s, id) : -1;
        bool padding = id == -1 && out.grid.padded && !out.grid.windows;
        if (row < 0 && !padding && !(id == -1 && shared->unpicked)) report(*shared, NOT_HELD);
        if (row >= 0 && out.grid.windows && !is_start(s, out.grid, row))
            row = -1, report(*shared, NOT_A_START);
        if (row < 0 && !padding) add_to(shared->refused, 1);
        out.chosen()[i] = row < 0 ? -1 : id;
        out.chosen_weights()[i] = row < 0 ? padding : weights ? weights[i] : 1.0f;
    });
}

extern "C" __global__ void read_priorities(
    Shared* shared, const __grid_constant__ Inputs in, i64 rows, double* result
) {
    const State& s = shared->s;
    each(rows, [&](i64 i) {
        i64 id = entry_id(in, i);
        if (!is_held(s, id)) report(*shared, NOT_HELD);
        result[i] = is_held(s, id) ? s.tree.priorities[row_of(s, id)] : 0.0;
    });
}
