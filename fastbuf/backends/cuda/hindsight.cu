// Choose new goals for a batch, and put in the rewards that they earn.

// Copy a leaf of a row's next_obs. Goals are small, so each lane follows the links itself.
__device__ void copy_next_obs(const State& s, const Leaf& leaf, i64 row, Target target, Lane lane) {
    Frame frame = in_row(s, row);
#pragma unroll 1
    for (u32 number = 0; target.data && number < leaf.frames; number++)
        put_frame(target, leaf, number, frame = next_frame(s, frame), lane);
}

// For ids that were chosen: copy out what the caller's functions need. `goals` gets each one's row, or -1 if
// the draw is not relabeled.
extern "C" __global__ void __launch_bounds__(TILE_BLOCK, RESIDENT_BLOCKS) choose_goals(
    Shared* shared, const __grid_constant__ Outputs out, const Index* tracks, i64 group, i64* goals,
    u8* achieved, u8* desired, i64 leaf, i64 n_step, double ratio, i64 final, i64 lane_bits
) {
    const State& s = shared->s;
    const Leaf& goal = s.obs[leaf];
    each_row(out.draws, lane_bits, [&](i64 i, Lane lane) {
        i64 row = row_or_none(s, out.chosen()[i]), goal_row = row, number = number_of(out, i, group) + group;
        i64 later = row < 0 ? -1 : later_goals(s, *tracks, row);
        if (later >= 0)
            goal_row = hop(s, *tracks, row, final ? later : below(random_bits(s, number + group), later + 1));
        if (lane.index == 0) goals[i] = later >= 0 && random_fraction(s, number) < ratio ? goal_row : -1;
        for (i64 at = i * n_step * goal.size; at < (i + 1) * n_step * goal.size; at += goal.size) {
            copy_next_obs(s, goal, row, {achieved + at}, lane);
            copy_next_obs(s, goal, goal_row, {desired + at}, lane);
            // A short window repeats its last step.
            if (i64 next = row < 0 ? -1 : following(s, row, false); next >= 0 && has_next(header_of(s, next)))
                row = next;
        }
    });
}

// A draw keeps its own goal if a result of the caller's functions for it does not survive its cast.
extern "C" __global__ void check_verdicts(
    Shared* shared, i64* goals, const __grid_constant__ Inputs in, i64 steps, i64 n_step
) {
    each(steps, [&](i64 i) {
        bool kept = value_of(in, REWARD, i).element(0).kept;
        if (given(in, TERMINATED)) kept &= value_of(in, TERMINATED, i).element(0).kept;
        if (kept) return;
        report(*shared, BAD_VERDICT);
        atomicExch((u64*)&goals[i / n_step], ~0ULL);
    });
}

// Change the relabeled rows of a gathered batch. The inputs have a row for each step.
extern "C" __global__ void __launch_bounds__(TILE_BLOCK, RESIDENT_BLOCKS) relabel(
    Shared* shared, const __grid_constant__ Outputs out, const i64* goals, const __grid_constant__ Inputs in,
    i64 achieved, i64 desired, i64 n_step, double gamma, i64 lane_bits
) {
    const State& s = shared->s;
    bool judged = given(in, TERMINATED);
    each_row(out.draws, lane_bits, [&](i64 i, Lane lane) {
        i64 slot = out.slot(i);
        if (lane.index == 0) out.extra<bool>(RELABELED)[slot] = goals[i] >= 0;
        if (goals[i] < 0) return;
        Return sum = {row_of(s, out.chosen()[i]), widened(reward_of(in, i * n_step)), gamma, 1, false};
        for (i64 next;; sum.steps++) {
            sum.terminated = judged ? flag_of(in, TERMINATED, i * n_step + sum.steps - 1)
                                    : header_of(s, sum.last).terminated;
            if (sum.terminated || sum.steps == n_step || (next = next_in_return(s, sum.last)) < 0) break;
            if (!has_next(header_of(s, next))) break; // so what it achieved is not known
            sum.last = next;
            sum.reward += sum.discount * widened(reward_of(in, i * n_step + sum.steps));
            sum.discount *= gamma;
        }
        if (lane.index == 0) put_return(s, out, {slot, 0}, sum);
        for (i64 k = 0; k < out.copies.count; k++) {
            const Copy& copy = out.copies[k];
            if (copy.leaf.column == s.obs[desired].column)
                copy_next_obs(s, s.obs[achieved], goals[i], out.target(copy, {slot, 0}), lane);
            else if (copy.origin == NEXT_OBS && sum.steps < n_step) // the window may have become shorter
                copy_next_obs(s, copy.leaf, sum.last, out.target(copy, {slot, 0}), lane);
        }
    });
}
