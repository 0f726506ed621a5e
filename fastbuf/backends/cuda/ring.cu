// Insert rows into the ring, in three kernels: inspect the inputs, plan without touching a row, then write.

// The bits of Plan::found.
constexpr u32 INVALID = 1, DIFFERS = 2, UNSHIFTED = 4;

// A leaf of an observation: an input, which is `woven` if its frames are stacked last, or a head's.
struct Stack {
    Value value;
    bool woven;

    // The element `at` so many bytes into its frames, counted one frame after the other.
    __device__ u64 bits(const Leaf& leaf, i64 at) const {
        return value.element((woven ? woven_offset(leaf, at) : at) / size_of(value.target)).bits;
    }
};

__device__ __noinline__ void unweave(u8* target, const Leaf& leaf, Stack stack, i64 size, Lane lane) {
    i64 width = size_of(stack.value.target);
    each_word(size, width, lane, [&](i64 at) { store_bits(target + at, width, stack.bits(leaf, at)); });
}

__device__ __noinline__ bool same_woven(const Leaf& leaf, Stack first, i64 skip, Stack second, Lane lane) {
    bool equal = true;
    each_word(leaf.size - skip, size_of(first.value.target), lane, [&](i64 at) {
        equal &= first.bits(leaf, skip + at) == second.bits(leaf, at);
    });
    return equal;
}

// Copy the first `size` bytes of its frames.
__device__ void copy_frames(u8* target, const Leaf& leaf, Stack stack, i64 size, Lane lane) {
    if (stack.woven) unweave(target, leaf, stack, size, lane);
    else copy(target, stack.value, size, lane);
}

// Whether the second starts with the frames that the first has after `skip` bytes.
__device__ bool same_frames(const Leaf& leaf, Stack first, i64 skip, Stack second, Lane lane) {
    if (leaf.run) return same_woven(leaf, first, skip, second, lane);
    return same(first.value.after(skip), second.value, leaf.size - skip, lane);
}

// An add as its kernels see it. `env` is that of all rows, which then follow each other, or EACH_ENV.
struct Add {
    Shared& shared;
    const Inputs& in;
    Plan* plans;
    i64 rows, env;

    __device__ bool linked() const { return shared.s.obs.count > 0; }
    __device__ bool one_env() const { return linked() && env != EACH_ENV; }
    // Whether the step before row i is input row i - 1.
    __device__ bool chained(i64 i) const { return one_env() && i > 0; }
    __device__ bool ends(i64 i) const { return flag_of(in, TERMINATED, i) || flag_of(in, TRUNCATED, i); }

    // Also true of a `where` that is neither 0 nor 1, so that it gets reported.
    __device__ bool wanted(i64 i) const {
        if (!given(in, WHERE)) return true;
        Cast where = value_of(in, WHERE, i).element(0);
        return where.bits || !where.kept;
    }

    // The env of row i, or -1 if there is no such env.
    __device__ i64 env_of(i64 i) const {
        if (!given(in, ENV_IDS)) return env == EACH_ENV ? i : env;
        Cast id = value_of(in, ENV_IDS, i).element(0);
        return id.kept && id.bits < u64(shared.s.heads.count) ? i64(id.bits) : -1;
    }

    __device__ Stack obs(const Leaf& leaf, i64 i) const { return {value_of(in, leaf.column, i), leaf.run > 0}; }
    __device__ Stack next_obs(const Leaf& leaf, i64 i) const {
        return {value_of(in, leaf.next_column, i), leaf.run > 0};
    }

    // One leaf of the next_obs of the step before row i.
    __device__ Stack previous_next_obs(const Leaf& leaf, i64 i, i64 row_env) const {
        if (chained(i)) return next_obs(leaf, i - 1);
        int kind = input_of(in, leaf.column).target;
        return {{head_obs(shared.s, row_env) + leaf.obs_offset, kind, kind}, false};
    }
};

extern "C" __global__ void inspect_rows(
    Shared* shared, const __grid_constant__ Inputs in, Plan* plans, i64 rows, i64 env, i64 lane_bits
) {
    const Add add = {*shared, in, plans, rows, env};
    const State& s = shared->s;
    each_row(rows, lane_bits, [&](i64 i, Lane lane) {
        if (!add.wanted(i)) return;
        u32 found = check_values(*shared, in, i, lane) ? 0 : INVALID;
        i64 row_env = add.env_of(i);
        if (row_env >= 0) {
            // Of the rows that name one env, the last keeps it.
            if (given(in, ENV_IDS) && lane.index == 0)
                atomicMax(&s.heads[row_env].mark, shared->next_stamp + i);
            for (i64 k = 0; k < s.obs.count; k++) {
                const Leaf leaf = s.obs[k];
                Stack obs = add.obs(leaf, i);
                if (!same_frames(leaf, obs, 0, add.previous_next_obs(leaf, i, row_env), lane)) found |= DIFFERS;
                if (!same_frames(leaf, obs, leaf.frame, add.next_obs(leaf, i), lane)) found |= UNSHIFTED;
            }
        }
        if (found) atomicOr((u32*)&plans[i].found, found);
    });
}

// The phases of plan_add. Each thread has the input rows from `first` up to `stop`.
struct Planner {
    const Add& add;
    State& s;
    i64 first, stop;
    Scan counts, entries;

    // Decide which rows are added.
    __device__ void count() const {
        Tally tally = {0, -1};
        for (i64 i = first; i < stop; i++) {
            Plan& plan = add.plans[i];
            plan.env = -1;
            if (!add.wanted(i)) continue;
            i64 env = add.env_of(i);
            if (env < 0 || (given(add.in, ENV_IDS) && s.heads[env].mark != add.shared.next_stamp + i)) {
                report(add.shared, BAD_VALUE + ENV_IDS);
            } else if (plan.found & INVALID) {
                tally.max = i;
                if (add.linked() && !add.one_env()) s.heads[env].open = false; // its episode now has a gap
            } else {
                plan.env = int(env);
                tally.sum++;
            }
        }
        counts.set(tally);
    }

    // Give out ids, and decide what goes to the pool. Unless rows were `counted`, none is skipped.
    __device__ void number(i64* ids, bool counted) const {
        Scanned kept = counted ? counts.get() : Scanned{{first, -1}, {add.rows, -1}};
        // Consecutive steps are added all or none, since each is compared with the one before.
        bool skip_all = add.one_env() && kept.total.max >= 0;
        i64 added = skip_all ? 0 : kept.total.sum, id = s.count + kept.before.sum;
        i64 oldest = max(s.oldest, s.count + added - s.capacity);
        if (thread_index() == 0) {
            if (skip_all) s.heads[add.env].open = false;
            note_outcome(added, oldest);
        }
        Tally tally = {0, -1};
        for (i64 i = first; i < stop; i++) {
            Plan& plan = add.plans[i];
            u32 found = plan.found;
            plan.found = 0;
            if (!counted) plan.env = int(add.env_of(i));
            ids[i] = plan.id = skip_all || plan.env < 0 ? -1 : id++;
            if (plan.id < 0 || !add.linked()) continue;
            const Head& head = s.heads[plan.env];
            bool chained = add.chained(i);
            i64 previous = chained ? plan.id - 1 : head.started ? head.newest : -1;
            plan.previous = !chained && previous >= oldest ? previous : -1;
            plan.was_open = chained ? !add.ends(i - 1) : head.open;
            plan.starts = !plan.was_open || (found & DIFFERS);
            plan.broke = (found & DIFFERS) && previous >= oldest;
            plan.unshifted = found & UNSHIFTED;
            tally.sum += plan.broke + (plan.unshifted && plan.id >= oldest);
            if (plan.starts) tally.max = i;
        }
        if (add.linked()) entries.set(tally);
    }

    // The next phase changes the state, and so must not read it.
    __device__ void note_outcome(i64 added, i64 oldest) const {
        Shared& shared = add.shared;
        shared.first = s.count;
        shared.added = added;
        shared.oldest = oldest;
        shared.pool_start = shared.pool_end = s.pool.end;
        if (add.linked() && oldest < s.count) shared.pool_start = header_of(s, row_of(s, oldest)).pool;
    }

    // If the pool has room, place each row in it and in its episode, set its priority, and count it as held.
    __device__ void place(i64* ids) const {
        Shared& shared = add.shared;
        Scanned pooled = add.linked() ? entries.get() : Scanned{};
        i64 start = shared.pool_start, end = shared.pool_end + pooled.total.sum;
        i64 pages = pooled.total.sum ? (end - 1) / s.pool.page_entries - start / s.pool.page_entries + 1 : 0;
        bool fits = pages <= s.pool.pages.count;
        if (thread_index() == 0) {
            shared.fits = fits;
            shared.next_stamp += add.rows;
            s.pool.pages_needed = pages;
            if (fits && shared.added) {
                s.count = shared.first + shared.added;
                set_oldest(s, shared.oldest);
                s.pool.start = start;
                s.pool.end = end;
            }
        }
        if (!fits && shared.pool_fixed) give_up(ids);
        if (!fits) return;
        if (add.linked()) place_steps(shared.oldest, pooled.before);
        if (s.prioritized) set_priorities(shared.oldest);
    }

    // No row is added, so their episodes now have gaps.
    __device__ void give_up(i64* ids) const {
        if (thread_index() == 0) report(add.shared, POOL_FULL);
        for (i64 i = first; i < stop; i++) {
            if (ids[i] >= 0 && !add.chained(i)) s.heads[add.plans[i].env].open = false;
            ids[i] = -1;
        }
    }

    __device__ void place_steps(i64 oldest, Tally before) const {
        i64 position = add.shared.pool_end + before.sum, last_start = before.max;
        i64 episodes = 0, breaks = 0, unshifted = 0, truncations = 0, double_endings = 0;
        for (i64 i = first; i < stop; i++) {
            Plan& plan = add.plans[i];
            if (plan.id < 0) continue;
            plan.pool = position;
            position += plan.broke + (plan.unshifted && plan.id >= oldest);
            if (plan.starts) last_start = i;
            i64 steps = s.heads[plan.env].steps;
            if (add.one_env()) plan.step = last_start >= 0 ? i - last_start : steps + i;
            else plan.step = plan.starts ? 0 : steps;
            episodes += plan.starts;
            breaks += plan.starts && plan.was_open;
            unshifted += plan.unshifted;
            if (flag_of(add.in, TRUNCATED, i)) {
                truncations++;
                double_endings += flag_of(add.in, TERMINATED, i);
            }
        }
        add_to(s.episodes, episodes);
        add_to(s.breaks, breaks);
        add_to(s.unshifted, unshifted);
        add_to(s.truncations, truncations);
        add_to(s.double_endings, double_endings);
    }

    __device__ void set_priorities(i64 oldest) const {
        bool own = given(add.in, PRIORITY);
        double largest = 0.0;
        for (i64 i = first; i < stop; i++) {
            i64 id = add.plans[i].id;
            if (id < 0) continue;
            double priority = own ? priority_of(add.in, i) : initial_priority(s);
            largest = max(largest, priority);
            if (id < oldest) continue;
            s.tree.priorities[id % s.capacity] = priority;
            masses(s.tree)[id % s.capacity] = mass_of(s, priority);
        }
        if (own) raise_to(s.max_priority, largest);
    }

    __device__ void refresh_level(i64 height) const {
        const Shared& done = add.shared;
        if (done.fits) refresh_ids(s.tree, height, s.capacity, max(done.first, s.oldest), s.count);
    }
};

extern "C" __global__ void __launch_bounds__(PHASED_BLOCK) plan_add(
    Shared* shared, const __grid_constant__ Inputs in, Plan* plans, i64 rows, i64 env, i64* ids, i64 counted,
    i64 first_phase, i64 stop_phase
) {
    const Add add = {*shared, in, plans, rows, env};
    i64 share = (rows + thread_count() - 1) / thread_count(), first = thread_index() * share;
    Tally* tallies = shared->tallies.data;
    const Planner planner = {add,       shared->s,
                             first,     min(first + share, rows),
                             {tallies}, {tallies + SCAN_TALLIES}};
    each_phase(first_phase, stop_phase, [&](i64 phase) {
        if (phase == COUNT) planner.count();
        else if (phase == NUMBER) planner.number(ids, counted);
        else if (phase == PLACE) planner.place(ids);
        else planner.refresh_level(phase - PLACE);
    });
}

// What a transition has beyond a record, apart from its observations.
__device__ void write_header(const Add& add, const Plan& plan, i64 i) {
    const State& s = add.shared.s;
    bool followed = add.one_env() && i + 1 < add.rows;
    if (plan.id >= s.oldest) {
        Header& header = header_of(s, row_of(s, plan.id));
        header.pool = plan.pool;
        header.step = plan.step;
        header.next = followed;
        header.env = plan.env;
        header.reward = reward_of(add.in, i);
        header.terminated = flag_of(add.in, TERMINATED, i);
        header.truncated = flag_of(add.in, TRUNCATED, i);
        header.broke = plan.broke;
        header.unshifted = plan.unshifted;
        if (plan.previous >= 0) header_of(s, row_of(s, plan.previous)).next = int(plan.id - plan.previous);
    }
    if (!followed) {
        Head& head = s.heads[plan.env];
        head.newest = plan.id;
        head.steps = plan.step + 1;
        head.mark = 0;
        head.started = true;
        head.open = !add.ends(i);
    }
}

// Carry the plans out. Rows that this same call evicts are not written.
extern "C" __global__ void write_rows(
    Shared* shared, const __grid_constant__ Inputs in, Plan* plans, i64 rows, i64 env, i64 lane_bits
) {
    const Add add = {*shared, in, plans, rows, env};
    const State& s = shared->s;
    if (!shared->fits) return;
    each_row(rows, lane_bits, [&](i64 i, Lane lane) {
        const Plan plan = plans[i];
        if (plan.id < 0) return;
        u8* row = plan.id >= s.oldest ? row_bytes(s, row_of(s, plan.id)) : nullptr;
        for (i64 k = 0; row && k < s.plain.count; k++) {
            const Leaf leaf = s.plain[k];
            copy(row + leaf.offset, value_of(in, leaf.column, i), leaf.size, lane);
        }
        for (i64 k = 0; k < s.obs.count; k++) {
            const Leaf leaf = s.obs[k];
            Stack obs = add.obs(leaf, i);
            if (row) copy_frames(row + leaf.offset, leaf, obs, leaf.frame, lane);
            if (plan.broke)
                copy_frames(
                    pool_entry(s, plan.pool) + leaf.obs_offset, leaf, add.previous_next_obs(leaf, i, plan.env),
                    leaf.size, lane
                );
            if (row && plan.unshifted)
                copy_frames(pool_entry(s, plan.pool + plan.broke) + leaf.obs_offset, leaf, obs, leaf.size, lane);
            // The lanes that read a head also replace it, for consecutive steps with the last one's next_obs.
            if (!add.chained(i)) {
                Stack newest = add.next_obs(leaf, add.one_env() ? rows - 1 : i);
                copy_frames(head_obs(s, plan.env) + leaf.obs_offset, leaf, newest, leaf.size, lane);
            }
        }
        if (add.linked() && lane.index == 0) write_header(add, plan, i);
    });
}

// Of the rows that name one env, the first to get there closes it. That mark lasts until its next step.
extern "C" __global__ void end_episodes(Shared* shared, const __grid_constant__ Inputs in, i64 rows) {
    const Add add = {*shared, in, nullptr, rows, EACH_ENV};
    each(rows, [&](i64 i) {
        if (!add.wanted(i) || !check_values(*shared, in, i, Lane{0, 1})) return;
        i64 env = add.env_of(i);
        if (env < 0) report(*shared, BAD_VALUE + ENV_IDS);
        else if (atomicExch((u64*)&shared->s.heads[env].mark, ~0ULL) != ~0ULL)
            shared->s.heads[env].open = false;
    });
}
