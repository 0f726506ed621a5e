// Carry out an add: write its rows, and last of all move the ring on.

// Where the observations of a row go. Null for nowhere.
enum { TO_ROW, PREVIOUS_TO_POOL, OBS_TO_POOL, TO_HEAD, DESTINATIONS };

// What a block knows of an add, and of its current tile.
struct Writes {
    State s; // as the add leaves it
    Numbering ids;
    Tally before; // the pool position of this block's first entry, and the last earlier row that starts an
                  // episode
    bool fits;
    Plan plans[TILE_ROWS];
    u8* targets[DESTINATIONS][TILE_ROWS];
};

// Count the rows as held in this block's copy of the state, if the pool has room for them.
__device__ void advance(Writes& w, const Add& add, Scanned kept, Scanned pooled, i64 pool_start) {
    Pool& pool = w.s.pool;
    i64 end = pool.end + pooled.total.sum;
    w.ids = number_rows(w.s, add, kept);
    w.before = {pool.end + pooled.before.sum, pooled.before.max};
    pool.pages_needed =
        pooled.total.sum ? (end - 1) / pool.page_entries - pool_start / pool.page_entries + 1 : 0;
    w.fits = pool.pages_needed <= pool.pages.count;
    if (!w.fits || w.ids.stop == w.ids.first) return;
    w.s.count = w.ids.stop;
    set_oldest(w.s, w.ids.oldest);
    pool.start = pool_start, pool.end = end;
}

// Once every block has its copy.
__device__ void commit(Shared& shared, const Writes& w, const Add& add) {
    State& s = shared.s;
    s.count = w.s.count, s.oldest = w.s.oldest, s.origin = w.s.origin;
    s.pool.start = w.s.pool.start, s.pool.end = w.s.pool.end, s.pool.pages_needed = w.s.pool.pages_needed;
    add_to(shared.next_stamp, add.rows);
    if (!w.fits && shared.pool_fixed) report(shared, POOL_FULL);
}

// Place input row i, which is this thread's, in the ring and the pool. Rows that this same call evicts get no
// row.
__device__ void place_row(Writes& w, const Add& add, i64 i) {
    const State& s = w.s;
    Plan& plan = w.plans[threadIdx.x];
    if (add.linked) plan = add.plans[i];
    else plan.id = w.ids.id(add, i);
    bool held = plan.id >= s.oldest, step = add.linked && plan.id >= 0;
    if (step) plan.pool += w.before.sum;
    w.targets[TO_ROW][threadIdx.x] = held ? row_bytes(s, row_of(s, plan.id)) : nullptr;
    w.targets[PREVIOUS_TO_POOL][threadIdx.x] = step && plan.broke ? pool_entry(s, plan.pool) : nullptr;
    w.targets[OBS_TO_POOL][threadIdx.x] =
        step && held && plan.unshifted ? pool_entry(s, plan.pool + plan.broke) : nullptr;
    w.targets[TO_HEAD][threadIdx.x] = step && !add.chained(i) ? head_obs(s, plan.env) : nullptr;
}

// What a transition has beyond a record, apart from its observations.
__device__ void write_header(
    State& counters, const Writes& w, const Add& add, const Inputs& in, u32 k, i64 i
) {
    const State& s = w.s;
    const Plan& plan = w.plans[k];
    float reward = reward_of(in, i);
    bool terminated = flag_of(in, TERMINATED, i), truncated = flag_of(in, TRUNCATED, i);
    bool placeholder = is_placeholder(s, in, i);
    u8 marks = IS_TRUNCATED * truncated + IS_PLACEHOLDER * placeholder;
    bool followed = add.one_env() && i + 1 < add.rows;
    i64 step = plan.starts ? 0 : plan.step, last_start = max(i64(plan.last_start), w.before.max);
    if (add.one_env()) step = last_start >= 0 ? i - last_start : plan.step + i;
    if (Header* header = (Header*)w.targets[TO_ROW][k]) {
        *header = {plan.pool,  step,  followed,   plan.env,      reward,
                   terminated, marks, plan.broke, plan.unshifted};
        if (!add.chained(i) && plan.previous >= s.oldest)
            header_of(s, row_of(s, plan.previous)).next = int(plan.id - plan.previous);
    }
    if (!followed)
        s.heads[plan.env] = {
            plan.id, step + 1, 0, true, (!(terminated || truncated) || s.flags_go_on) && !placeholder
        };
    add_to(counters.episodes, plan.starts);
    add_to(counters.breaks, plan.starts && plan.was_open);
    add_to(counters.unshifted, plan.unshifted);
    add_to(counters.placeholders, placeholder);
    add_to(counters.truncations, truncated);
    add_to(counters.double_endings, truncated && terminated);
}

// Copy the fields and observations of a tile, whose rows have been placed.
__device__ void copy_rows(
    Team& team, const Writes& w, const Add& add, const Inputs& in, i64 first, u32 count
) {
#pragma unroll 1
    for (int number = 0; number < w.s.plain.count; number++) {
        const Leaf& leaf = w.s.plain[number];
        team.each_piece(count, leaf.size, [&](u32 k, Lane lane) {
            if (u8* row = w.targets[TO_ROW][k])
                copy_frames(
                    row + leaf.offset, leaf, stack_of(in, leaf, leaf.column, first + k), leaf.size, lane
                );
        });
    }
#pragma unroll 1
    for (int to = 0; add.linked && to < DESTINATIONS; to++) {
        if (to == OBS_TO_POOL && !w.s.stacked) continue;
        if (to == TO_HEAD) __syncthreads(); // the pool has what it needs of the old heads
#pragma unroll 1
        for (int number = 0; number < w.s.obs.count; number++) {
            const Leaf& leaf = w.s.obs[number];
            u32 size = to == TO_ROW ? leaf.frame : leaf.size;
            team.each_piece(count, size, [&](u32 k, Lane lane) {
                u8* target = w.targets[to][k];
                if (!target) return;
                // The row that reads a head also replaces it, for consecutive steps with the last one's
                // next_obs.
                i64 i = to == TO_HEAD && add.one_env() ? add.rows - 1 : first + k;
                const Stack source =
                    to == PREVIOUS_TO_POOL
                        ? previous_next_obs(add, in, leaf, i, w.targets[TO_HEAD][k])
                        : stack_of(in, leaf, to == TO_HEAD ? leaf.next_column : leaf.column, i);
                copy_frames(
                    target + (to == TO_ROW ? leaf.offset : leaf.obs_offset), leaf, source, size, lane
                );
            });
        }
    }
}

// No row is added, so their episodes now have gaps.
__device__ void give_up(const State& s, const Add& add, u32 block) {
    add.each_tile(block, [&](i64 first, u32 count) {
        if (threadIdx.x >= count) return;
        i64 i = first + threadIdx.x;
        if (add.plans[i].id >= 0 && !add.chained(i)) s.heads[add.plans[i].env].open = false;
        add.ids[i] = -1;
    });
}

// Set the priorities of a block's rows. The last block to finish then refreshes the tree above all new rows.
__device__ void set_priorities(Shared& shared, const Writes& w, const Add& add, const Inputs& in, Team team) {
    const State& s = w.s;
    bool own = given(in, PRIORITY);
    double largest = 0.0;
    add.each_tile(team.number(), [&](i64 first, u32 count) {
        i64 i = first + threadIdx.x, id = threadIdx.x < count && team.slice() == 0 ? add.ids[i] : -1;
        if (id < 0) return;
        double priority = own ? priority_of(in, i) : initial_priority(s);
        largest = max(largest, priority);
        if (id < s.oldest) return;
        s.tree.priorities[row_of(s, id)] = priority;
        masses(s.tree)[row_of(s, id)] = mass_of(s, priority);
    });
    if (own) raise_to(shared.largest, largest);
    if (!finishes_last(shared.finished)) return;
    if (own && threadIdx.x == 0)
        shared.s.max_priority = max(s.max_priority, shared.largest), shared.largest = 0.0;
    each_phase(1, s.tree.starts.count, [&](i64 height) {
        refresh_ids(s.tree, height, s.capacity, max(w.ids.first, s.oldest), s.count, in_block());
    });
}

extern "C" __global__ void __launch_bounds__(TILE_BLOCK, RESIDENT_BLOCKS) write_rows(
    Shared* shared, const __grid_constant__ Inputs in, const __grid_constant__ Add add
) {
    __shared__ Writes w;
    Team team = {int(add.slice_bits)};
    i64 pool_start = shared->pool_start;
    fetch(&w.s, &shared->s, FETCHED_STATE);
    const Scanned kept = kept_rows(add, team.number());
    const Scanned pooled = sum_blocks(add.pooled.data, add.linked ? add.pooled.count : 0, team.number());
    if (threadIdx.x == 0) advance(w, add, kept, pooled, pool_start);
    __syncthreads();
    if (threadIdx.x == blockDim.x - 1 && arrives_last(shared->arrived)) commit(*shared, w, add);
    if (!w.fits) { // the host then tries again with more pages, unless the pool is fixed
        if (shared->pool_fixed && team.slice() == 0) give_up(w.s, add, team.number());
        return;
    }
    add.each_tile(team.number(), [&](i64 first, u32 count) {
        if (threadIdx.x < count) {
            place_row(w, add, first + threadIdx.x);
            if (team.slice() == 0) add.ids[first + threadIdx.x] = w.plans[threadIdx.x].id;
        }
        __syncthreads();
        team.each_piece(add.linked && team.slice() == 0 ? count : 0, 1, [&](u32 k, Lane) {
            if (w.plans[k].id >= 0) write_header(shared->s, w, add, in, k, first + k);
        });
        copy_rows(team, w, add, in, first, count);
        __syncthreads();
    });
    if (w.s.prioritized) set_priorities(*shared, w, add, in, team);
}

// Of the rows that name one env, the first to get there closes it. That mark lasts until its next step.
extern "C" __global__ void end_episodes(Shared* shared, const __grid_constant__ Inputs in, i64 rows) {
    each(rows, [&](i64 i) {
        if (!wanted(in, i) || !check_values(*shared, in, i, Lane{0, 1})) return;
        i64 env = env_of(shared->s, in, EACH_ENV, i);
        if (env < 0) report(*shared, BAD_VALUE + ENV_IDS);
        else if (atomicExch((u64*)&shared->s.heads[env].mark, ~0ULL) != ~0ULL)
            shared->s.heads[env].open = false;
    });
}
