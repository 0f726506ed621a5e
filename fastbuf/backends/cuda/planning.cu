// Plan an add without touching a row. Each block has the same share of the input rows in every kernel of the
// add, and leaves a tally of them for the next.

// An add as its kernels see it. Its `env` is that of all rows, which then follow each other, or EACH_ENV.
struct Add : AddCall {
    __device__ bool one_env() const { return linked && env != EACH_ENV; }
    // Whether the step before row i is input row i - 1.
    __device__ bool chained(i64 i) const { return one_env() && i > 0; }

    // Calls f(first, count) for each tile of the block with this number.
    template <class F> __device__ void each_tile(i64 number, F f) const {
#pragma unroll 1
        for (i64 first = number * share; first < min((number + 1) * share, rows); first += tile)
            f(first, u32(min(tile, rows - first)));
    }
};

__device__ bool is_placeholder(const State& s, const Inputs& in, i64 i) {
    return s.has_next && given(in, s.has_next) && !flag_of(in, s.has_next, i);
}

// Whether row i ends its episode.
__device__ bool ends(const State& s, const Inputs& in, i64 i) {
    bool flagged = flag_of(in, TERMINATED, i) | flag_of(in, TRUNCATED, i);
    return (flagged && !s.flags_go_on) || is_placeholder(s, in, i);
}

// Also true of a `where` that is neither 0 nor 1, so that it gets reported.
__device__ bool wanted(const Inputs& in, i64 i) {
    if (!given(in, WHERE)) return true;
    Cast where = value_of(in, WHERE, i).element(0);
    return where.bits || !where.kept;
}

// The env of row i, or -1 if there is no such env.
__device__ i64 env_of(const State& s, const Inputs& in, i64 env, i64 i) {
    if (!given(in, ENV_IDS)) return env == EACH_ENV ? i : env;
    Cast id = value_of(in, ENV_IDS, i).element(0);
    return id.kept && id.bits < u64(s.heads.count) ? i64(id.bits) : -1;
}

// One leaf of the next_obs of the step before row i. That is in a `head`, unless the step is an input too.
__device__ Stack
previous_next_obs(const Add& add, const Inputs& in, const Leaf& leaf, i64 i, const u8* head) {
    if (add.chained(i)) return stack_of(in, leaf, leaf.next_column, i - 1);
    int kind = input_of(in, leaf.column).target;
    return {{head + leaf.obs_offset, kind, kind}, false};
}

// Of the rows that name one env, the last keeps it.
extern "C" __global__ void claim_envs(Shared* shared, const __grid_constant__ Inputs in, i64 rows) {
    each(rows, [&](i64 i) {
        if (i64 env = wanted(in, i) ? env_of(shared->s, in, EACH_ENV, i) : -1; env >= 0)
            atomicMax(&shared->s.heads[env].mark, shared->next_stamp + i);
    });
}

// Only for an add that is `counted`: check its values, and decide which rows are added.
extern "C" __global__ void __launch_bounds__(TILE_BLOCK, RESIDENT_BLOCKS) count_rows(
    Shared* shared, const __grid_constant__ Inputs in, const __grid_constant__ Add add
) {
    __shared__ u32 invalid[TILE_ROWS];
    const State& s = shared->s;
    Tally kept = {0, -1}; // the rows that are added, and the last that is invalid
    add.each_tile(blockIdx.x, [&](i64 first, u32 count) {
        if (threadIdx.x < count) invalid[threadIdx.x] = false;
        __syncthreads();
        Team{0}.each_piece(count, s.row_size, [&](u32 k, Lane lane) {
            if (wanted(in, first + k) && !check_values(*shared, in, first + k, lane))
                atomicOr(&invalid[k], 1u);
        });
        __syncthreads();
        i64 i = first + threadIdx.x;
        Tally tally = {0, -1};
        if (threadIdx.x < count && wanted(in, i)) {
            i64 env = env_of(s, in, add.env, i);
            if (env < 0 || (given(in, ENV_IDS) && s.heads[env].mark != shared->next_stamp + i)) {
                report(*shared, BAD_VALUE + ENV_IDS);
            } else if (invalid[threadIdx.x]) {
                tally.max = i;
                if (add.linked && !add.one_env()) s.heads[env].open = false; // its episode now has a gap
            } else {
                tally.sum = 1;
            }
        }
        const Scanned scanned = scan_block(tally, count);
        if (threadIdx.x < count) add.plans[i].rank = tally.sum ? int(kept.sum + scanned.before.sum) : -1;
        kept = joined(kept, scanned.total);
    });
    if (threadIdx.x == 0) add.kept[blockIdx.x] = kept;
}

// The ids that an add gives out, as one block sees them.
struct Numbering {
    i64 first, stop; // of all rows that are added
    i64 own;         // the first of this block, if rows are counted
    i64 oldest;      // once the add is done
    bool spoilt;     // whether an invalid row stops all others

    __device__ i64 id(const Add& add, i64 i) const {
        if (!add.counted) return first + i;
        return spoilt || add.plans[i].rank < 0 ? -1 : own + add.plans[i].rank;
    }
};

// `kept` is what `count_rows` found.
__device__ Numbering number_rows(const State& s, const Add& add, Scanned kept) {
    // Consecutive steps are added all or none, since each is compared with the one before.
    bool spoilt = add.one_env() && kept.total.max >= 0;
    i64 stop = s.count + (spoilt ? 0 : kept.total.sum);
    return {s.count, stop, s.count + kept.before.sum, max(s.oldest, stop - s.capacity), spoilt};
}

// Every thread of the block must call this.
__device__ Scanned kept_rows(const Add& add, u32 block) {
    return add.counted ? sum_blocks(add.kept.data, add.kept.count, block) : Scanned{{0, -1}, {add.rows, -1}};
}

// What a block finds out about each of its rows.
constexpr u32 DIFFERS = 1, UNSHIFTED = 2;

// For transitions: compare each obs with the next_obs before it, and decide what goes to the pool.
extern "C" __global__ void __launch_bounds__(TILE_BLOCK, RESIDENT_BLOCKS) plan_rows(
    Shared* shared, const __grid_constant__ Inputs in, const __grid_constant__ Add add
) {
    __shared__ State s;
    __shared__ Numbering ids;
    __shared__ Plan plans[TILE_ROWS];
    __shared__ u32 found[TILE_ROWS];
    fetch(&s, &shared->s, FETCHED_STATE);
    const Scanned kept = kept_rows(add, blockIdx.x);
    __syncthreads();
    if (threadIdx.x == 0) ids = number_rows(s, add, kept);
    __syncthreads();
    if (blockIdx.x == 0 && threadIdx.x == blockDim.x - 1) {
        if (ids.spoilt) s.heads[add.env].open = false;
        shared->pool_start = ids.oldest < s.count ? header_of(s, row_of(s, ids.oldest)).pool : s.pool.end;
    }
    Tally pooled = {0, -1}; // the entries that go to the pool, and the last row that starts an episode
    add.each_tile(blockIdx.x, [&](i64 first, u32 count) {
        i64 i = first + threadIdx.x;
        Plan& plan = plans[threadIdx.x % TILE_ROWS];
        if (threadIdx.x < count) {
            plan.id = ids.id(add, i);
            plan.env = plan.id < 0 ? -1 : int(env_of(s, in, add.env, i));
            found[threadIdx.x] = 0;
        }
        __syncthreads();
        Team team = {0};
        team.each_piece(count, 1, [&](u32 k, Lane) {
            if (plans[k].id < 0) return;
            const Head head = s.heads[plans[k].env];
            bool chained = add.chained(first + k);
            plans[k].previous = chained ? plans[k].id - 1 : head.started ? head.newest : -1;
            plans[k].was_open = chained ? !ends(s, in, first + k - 1) : head.open;
            plans[k].step = head.steps;
        });
#pragma unroll 1
        for (int part = 0; part < s.obs.count << s.stacked; part++) {
            const Leaf& leaf = s.obs[part >> s.stacked];
            bool shifted = part & s.stacked; // whether this compares obs with its own next_obs
            u32 skip = shifted ? leaf.frame : 0;
            team.each_piece(skip < leaf.size ? count : 0, leaf.size - skip, [&](u32 k, Lane lane) {
                if (plans[k].id < 0) return;
                const Stack other =
                    shifted ? stack_of(in, leaf, leaf.next_column, first + k)
                            : previous_next_obs(add, in, leaf, first + k, head_obs(s, plans[k].env));
                if (!same_frames(leaf, stack_of(in, leaf, leaf.column, first + k), skip, other, lane))
                    atomicOr(&found[k], shifted ? UNSHIFTED : DIFFERS);
            });
        }
        __syncthreads();
        Tally tally = {0, -1};
        bool added = threadIdx.x < count && plan.id >= 0;
        if (added) {
            bool differs = found[threadIdx.x] & DIFFERS;
            plan.starts = !plan.was_open || differs;
            plan.broke = differs && plan.previous >= ids.oldest;
            plan.unshifted = found[threadIdx.x] & UNSHIFTED;
            tally = {plan.broke + (plan.unshifted && plan.id >= ids.oldest), plan.starts ? i : -1};
        }
        const Scanned scanned = scan_block(tally, count);
        if (added) {
            plan.pool = pooled.sum + scanned.before.sum;
            plan.last_start = int(max(tally.max, max(pooled.max, scanned.before.max)));
        }
        if (threadIdx.x < count) add.plans[i] = plan;
        pooled = joined(pooled, scanned.total);
    });
    if (threadIdx.x == 0) add.pooled[blockIdx.x] = pooled;
}
