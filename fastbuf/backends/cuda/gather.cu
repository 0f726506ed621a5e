// Copy the rows of a batch out of the ring, following links for n-step returns, next_obs and frames.

// `put_frames` for a channels-last stack, or for a wide target.
__device__ __noinline__ void scatter(Target target, const Leaf& leaf, i64 done, const u8* source, i64 size, Lane lane) {
    auto place = [&](i64 at) { return target.after(leaf.run ? woven_offset(leaf, done + at) : done + at).data; };
    if (target.wide)
        return each_word(size, 2, lane, [&](i64 at) { *(u32*)place(at) = u32(*(const u16*)(source + at)) << 16; });
    widest(u64(target.data) | u64(source) | u64(leaf.run), [&](auto zero) {
        using Word = decltype(zero);
        each_word(size, sizeof(Word), lane, [&](i64 at) { *(Word*)place(at) = *(const Word*)(source + at); });
    });
}

// Write `size` bytes of whole frames, which `done` bytes of frames come before. Null stands for all zeros.
__device__ void put_frames(Target target, const Leaf& leaf, i64 done, const u8* source, i64 size, Lane lane) {
    if (source && (leaf.run || target.wide)) scatter(target, leaf, done, source, size, lane);
    else copy(target.data + done, source, size << target.wide, lane);
}

// Copy a leaf of a row's obs, or of the observation `after` it.
//
// A stack is the row's own frame followed by the first frames of its next_obs. So the walk takes a frame from
// each row until it has them all, or meets a whole observation in a head or in the pool.
__device__ __noinline__ void copy_obs(
    const State& s, const Leaf& leaf, i64 row, bool after, Target target, Lane lane
) {
    if (!target.data) return;
    if (row < 0) return put_frames(target, leaf, 0, nullptr, leaf.size, lane);
    const u8* whole = nullptr;
    i64 done = 0;
    for (; done < leaf.size; done += leaf.frame, after = true) {
        const Header* header = &header_of(s, row);
        if (after) {
            if (header->next == 0) {
                whole = head_obs(s, header->env);
                break;
            }
            row = row_after(s, row, header->next);
            header = &header_of(s, row);
            if (header->broke) {
                whole = pool_entry(s, header->pool);
                break;
            }
        }
        if (header->unshifted) {
            whole = pool_entry(s, header->pool + header->broke);
            break;
        }
        put_frames(target, leaf, done, row_bytes(s, row) + leaf.offset, leaf.frame, lane);
    }
    if (whole) put_frames(target, leaf, done, whole + leaf.obs_offset, leaf.size - done, lane);
}

// What some steps that continue each other sum up to.
struct Return {
    i64 last; // the row of the last, or -1 for padding
    double reward, discount;
    i64 steps;
    bool terminated;
};

__device__ Return n_step_return(const State& s, i64 row, i64 n_step, double gamma) {
    if (row < 0) return {-1, 0.0, 0.0, 0, false};
    double reward = widened(header_of(s, row).reward), discount = gamma;
    i64 steps = 1;
    for (i64 next; steps < n_step && (next = following(s, row, false)) >= 0; steps++) {
        row = next;
        reward += discount * widened(header_of(s, row).reward);
        discount *= gamma;
    }
    return {row, reward, discount, steps, header_of(s, row).terminated};
}

__device__ bool has_vector_reward(const State& s) { return s.rewards.offset >= i64(sizeof(Header)); }

// Sum each item of the rewards over up to `steps` steps. Row -1 gives zeros.
__device__ __noinline__ void put_sums(const State& s, u8* target, i64 first, i64 steps, double gamma) {
    for (i64 item = 0; target && item < s.rewards.size / 4; item++) {
        double total = first < 0 ? 0.0 : reward_at(s, first, item), discount = gamma;
        for (i64 k = 1, row = first; k < steps && row >= 0 && (row = following(s, row, false)) >= 0; k++) {
            total += discount * reward_at(s, row, item);
            discount *= gamma;
        }
        ((float*)target)[item] = narrowed(total);
    }
}

__device__ __noinline__ void put_return(const State& s, const Outputs& out, i64 i, const Return& sum) {
    if (!has_vector_reward(s)) out.put(REWARD, i, narrowed(sum.reward));
    out.put(DISCOUNT, i, sum.terminated ? 0.0f : narrowed(sum.discount));
    out.put(STEPS, i, sum.steps);
    out.put(TERMINATED, i, sum.terminated);
    out.put(TRUNCATED, i, sum.last >= 0 && header_of(s, sum.last).truncated);
}

__device__ __noinline__ void put_derived(const State& s, const Outputs& out, i64 i, i64 row) {
    out.put(out.grid.extra + ENV_ID, i, row < 0 ? 0 : i64(header_of(s, row).env));
    out.put(out.grid.extra + TIMESTEP, i, row < 0 ? 0 : header_of(s, row).step);
    put_sums(s, out.target(out.grid.extra + RETURN_TO_GO, i, s.rewards.size), row, s.capacity, 1.0);
}

// Past a window's last step comes that step's next_obs: once, or for good with edge padding.
__device__ void copy_with_last_obs(const State& s, const Outputs& out, const Leaf& leaf, i64 i, Lane lane) {
    const bool* valid = out.extra<bool>(VALID);
    i64 t = i / out.inner % out.grid.width, row = row_or_none(s, out.copied()[i]);
    bool past = t > out.grid.before && !valid[i];
    Target target = out.target(leaf, leaf.column, i);
    copy_obs(s, leaf, out.grid.edge || valid[past ? i - out.inner : i] ? row : -1, past, target, lane);
    if (t == out.grid.width - 1 && out.grid.positions[leaf.column] > out.grid.width)
        copy_obs(s, leaf, out.grid.edge || valid[i] ? row : -1, true, target.after(out.inner * leaf.size), lane);
}

// Copy the rows that were chosen, and count their draws as calls of `group`, unless that is 0.
extern "C" __global__ void gather(
    Shared* shared, const __grid_constant__ Outputs out, i64 group, i64 n_step, double gamma, i64 lane_bits
) {
    State& s = shared->s;
    const Grid& grid = out.grid;
    if (thread_index() == 0) {
        if (group && out.chosen()[0] >= 0 && !shared->refused) {
            s.sampled += out.draws, s.draws += out.draws * grid.numbers;
            for (i64 call = 0; call < out.draws / group; call++) s.beta = min(s.beta + s.beta_increment, 1.0);
        }
        shared->refused = shared->unpicked = 0;
    }
    each_row(out.draws * grid.width, lane_bits, [&](i64 i, Lane lane) {
        bool blank = grid.windows && !grid.edge && !out.extra<bool>(VALID)[i];
        i64 row = blank ? -1 : row_or_none(s, out.copied()[i]);
        if (!grid.windows && lane.index == 0) {
            out.column<i64>(IDS)[i] = out.chosen()[i];
            out.column<float>(WEIGHT)[i] = out.chosen_weights()[i];
        }
        for (i64 k = 0; k < s.plain.count - has_vector_reward(s); k++) { // which comes last
            const Leaf leaf = s.plain[k];
            if (Target target = out.target(leaf, leaf.column, i); target.data)
                put_frames(target, leaf, 0, row < 0 ? nullptr : row_bytes(s, row) + leaf.offset, leaf.size, lane);
        }
        if (s.obs.count == 0) return;
        const Return sum = n_step_return(s, row, n_step, gamma); // the lanes of a row share these reads
        if (lane.index == 0) put_return(s, out, i, sum);
        if (lane.index == 0 && has_vector_reward(s))
            put_sums(s, out.target(REWARD, i, s.rewards.size), row, n_step, gamma);
        if (lane.index == 0 && grid.extra) put_derived(s, out, i, row);
        for (i64 k = 0; k < s.obs.count; k++) {
            const Leaf leaf = s.obs[k];
            if (grid.last_obs) copy_with_last_obs(s, out, leaf, i, lane);
            else copy_obs(s, leaf, row, false, out.target(leaf, leaf.column, i), lane);
            copy_obs(s, leaf, sum.last, true, out.target(leaf, leaf.next_column, i), lane);
        }
    });
}
