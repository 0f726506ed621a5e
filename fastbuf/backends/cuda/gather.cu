// Copy the steps of a batch out of the ring, a tile of them in each block.

constexpr i64 MOST_PREFETCHED = 8;

// If envs keep pace, the later steps of an env lie at known rows. Asking for them all at once spares a trip
// to memory for each link.
__device__ void prefetch_steps(const State& s, i64 row, i64 later) {
#pragma unroll 1
    for (i64 step = 0; step <= min(later, MOST_PREFETCHED) && row < s.capacity; step++) {
        prefetch(row_bytes(s, row));
        if (s.row_size > 64) prefetch(row_bytes(s, row) + 64);
        row = row_after(s, row, s.heads.count);
    }
}

// What a block knows of its steps.
struct Steps {
    State s;
    Copy copies[CACHED_COPIES];
    Place places[TILE_ROWS];
    // For each origin, `BatchMemory::depth` frames of each step.
    const u8* frame_data[ORIGINS][TILE_FRAMES];
    int frame_index[ORIGINS][TILE_FRAMES];

    __device__ Frame get(i64 origin, u32 at) const {
        return {frame_data[origin][at], frame_index[origin][at]};
    }
    __device__ void set(i64 origin, u32 at, Frame frame) {
        frame_data[origin][at] = frame.data, frame_index[origin][at] = frame.index;
    }
};

// Follow the links of step i of the batch, which is this thread's. Note its first frames, and write its
// numbers if this is the one among the blocks with its tile that `writes` them.
__device__ void find_step(
    Steps& steps, const Outputs& out, i64 i, bool writes, bool draws, i64 n_step, double gamma
) {
    const State& s = steps.s;
    const Grid& grid = out.grid;
    i64 draw = grid.windows ? i / grid.width : i, position = i - draw * grid.width, slot = out.slot(draw),
        row;
    const Place place = steps.places[threadIdx.x] = out.place(slot, position);
    auto note = [&](i64 origin, Frame frame) { steps.set(origin, threadIdx.x * out.depth, frame); };
    bool past_end = false;
    if (grid.windows) {
        const bool* valid = out.extra<bool>(VALID) + out.index(place);
        i64 nearest = row_or_none(s, out.extra<i64>(COPIED)[out.index(place)]);
        row = grid.edge || *valid ? nearest : -1;
        // Past a window's last step comes that step's next_obs: once, or for good with edge padding.
        past_end = grid.last_obs && position > grid.before && !*valid;
        if (past_end) note(OBS, first_next_frame(s, grid.edge || valid[-out.inner] ? nearest : -1));
    } else {
        i64 id = draws ? uniform_id(s, i) : out.chosen()[i];
        row = row_or_none(s, id);
        if (row >= 0) prefetch_steps(s, row, s.obs.count ? n_step + out.frames - 1 : 0);
        if (writes) out.column<i64>(IDS)[slot] = out.shown(id);
        if (writes) out.put_draw(slot, draws ? id >= 0 : out.chosen_weights()[i]);
    }
    note(ROW, in_row(s, row));
    if (s.obs.count == 0) return;
    const Return sum = n_step_return(s, row, n_step, gamma);
    if (out.origins >> OBS & 1 && !past_end) note(OBS, first_frame(s, in_row(s, row)));
    if (out.origins >> NEXT_OBS & 1) note(NEXT_OBS, first_next_frame(s, grid.last_obs ? row : sum.last));
    if (out.origins >> GOAL & 1) {
        const Frame goal = in_row(s, row_or_none(s, out.extra<i64>(GOAL_IDS)[slot]));
        note(GOAL, out.extra<i64>(GOAL_STEPS)[slot] > 0 ? next_frame(s, goal) : first_frame(s, goal));
    }
    if (!writes) return;
    put_return(s, out, place, sum);
    if (has_vector_reward(s))
        put_sums(s, out.target(out.columns[REWARD], place, s.rewards.size), row, sum.steps, gamma);
    if (grid.extra) put_derived(s, out, place, row);
}

// Note as many of this thread's frames as there is room for, from number `first` on.
__device__ void find_frames(Steps& steps, const Outputs& out, i64 first) {
    u32 at = threadIdx.x * out.depth;
#pragma unroll 1
    for (i64 origin = OBS; origin < ORIGINS; origin++) {
        if (!(out.origins >> origin & 1)) continue;
        Frame frame = steps.get(origin, first ? at + out.depth - 1 : at);
#pragma unroll 1
        for (u32 k = !first; k < min(out.depth, out.frames - first); k++)
            steps.set(origin, at + k, frame = next_frame(steps.s, frame));
    }
}

// Count the draws of a batch as calls of `group`, unless that is 0 or they have failed.
__device__ void count_draws(Shared& shared, const State& s, const Outputs& out, i64 group, bool draws) {
    bool found = draws ? s.count > s.oldest : out.chosen()[0] >= 0 && !shared.refused;
    shared.refused = shared.unpicked = 0;
    if (draws && !found) report(shared, NOTHING_TO_DRAW);
    if (!group || !found) return;
    add_to(shared.s.sampled, out.draws);
    shared.s.draws = s.draws + out.draws * out.grid.numbers;
    double beta = s.beta;
#pragma unroll 1
    for (i64 i = 0; i < out.draws && s.beta_increment > 0.0 && beta < 1.0; i += group)
        beta = min(beta + s.beta_increment, 1.0);
    shared.s.beta = beta;
}

// Copy the rows that were chosen. If it `draws`, it chooses them itself, uniformly.
extern "C" __global__ void __launch_bounds__(TILE_BLOCK, RESIDENT_BLOCKS) gather(
    Shared* shared, const __grid_constant__ Outputs out, i64 group, i64 draws, i64 n_step, double gamma,
    i64 tile, i64 slice_bits
) {
    __shared__ Steps steps;
    bool cached = out.copies.count <= CACHED_COPIES;
    fetch(&steps.s, &shared->s, FETCHED_STATE);
    if (cached) fetch(steps.copies, out.copies.data, out.copies.count * sizeof(Copy), 64);
    __syncthreads();
    if (threadIdx.x == blockDim.x - 1 && arrives_last(shared->arrived))
        count_draws(*shared, steps.s, out, group, draws);

    Team team = {int(slice_bits)};
    u32 count = min(tile, out.draws * out.grid.width - team.number() * tile);
    if (threadIdx.x < count)
        find_step(steps, out, team.number() * tile + threadIdx.x, team.slice() == 0, draws, n_step, gamma);
#pragma unroll 1
    for (int first = 0; first < out.frames; first += out.depth) { // more than once only for very deep stacks
        if (first) __syncthreads();
        if (threadIdx.x < count && out.frames > 1) find_frames(steps, out, first);
        __syncthreads();
#pragma unroll 1
        for (int k = 0; k < out.copies.count; k++) {
            const Copy& copy = cached ? steps.copies[k] : out.copies[k];
            u32 frames = max(min(copy.frames - first, int(out.depth)), 0);
            team.each_piece(count * frames, copy.leaf.frame, [&](u32 piece, Lane lane) {
                u32 step = frames == 1 ? piece : piece / frames, number = piece - step * frames;
                const Target target = out.target(copy, steps.places[step]);
                const Frame frame = steps.get(copy.origin, step * out.depth + number);
                if (target.data) put_frame(target, copy.leaf, first + number, frame, lane);
            });
        }
    }
}
