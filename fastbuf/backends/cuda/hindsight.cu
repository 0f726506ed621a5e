// Choose new goals for a batch, and put in the rewards that they earn.

// Move a row on by `limit` steps, or to its episode's last step. Returns the number of steps.
__device__ i64 advance(const State& s, const Index& index, i64& row, i64 limit) {
    for (i64 steps = 0;;) {
        const Jump jump = index.jumps[row];
        if (jump.far && jump.steps <= limit - steps) row = row_after(s, row, jump.far), steps += jump.steps;
        else if (jump.near && steps < limit) row = row_after(s, row, jump.near), steps++;
        else return steps;
    }
}

// For a batch that is drawn: choose its goals, and copy out what the caller's functions need.
extern "C" __global__ void choose_goals(
    Shared* shared, Outputs out, i64 draws, const Index* index, i64* goals, u8* achieved, u8* desired,
    i64 leaf, i64 n_step, double ratio, i64 final, i64 lane_bits
) {
    const State& s = shared->s;
    const Leaf goal = s.obs[leaf];
    each_row(draws, lane_bits, [&](i64 i, Lane lane) {
        i64 id = out.column<i64>(IDS)[i], row = id < 0 ? -1 : row_of(s, id), goal_row = row;
        if (row >= 0) {
            i64 later = advance(s, *index, goal_row, s.capacity);
            if (!final)
                advance(
                    s, *index, goal_row = row, i64(__umul64hi(random_bits(s, 2 * draws + i), u64(later + 1)))
                );
        }
        if (lane.index == 0) {
            goals[i] = goal_row;
            out.column<bool>(out.first_extra)[i] = row >= 0 && random_fraction(s, draws + i) < ratio;
        }
        for (i64 at = i * n_step * goal.size; at < (i + 1) * n_step * goal.size; at += goal.size) {
            copy_obs(s, goal, row, true, achieved + at, lane);
            copy_obs(s, goal, goal_row, true, desired + at, lane);
            if (row >= 0)
                row = row_after(s, row, index->jumps[row].near); // a short window repeats its last step
        }
    });
}

// Before the gather: sum up the new rewards of the relabeled rows. The inputs have a row for each step.
extern "C" __global__ void reward_again(
    Shared* shared, Outputs out, i64 draws, const __grid_constant__ Inputs in, i64 n_step, double gamma
) {
    const State& s = shared->s;
    bool judged = given(in, TERMINATED);
    each(draws, [&](i64 i) {
        if (!out.column<bool>(out.first_extra)[i]) return;
        i64 row = row_of(s, out.column<i64>(IDS)[i]), first = i * n_step, steps = 1;
        double reward = widened(reward_of(in, first)), discount = gamma;
        for (; steps < out.column<i64>(STEPS)[i] && !(judged && flag_of(in, TERMINATED, first + steps - 1));
             steps++) {
            row = row_after(s, row, header_of(s, row).next);
            reward += discount * widened(reward_of(in, first + steps));
            discount *= gamma;
        }
        for (i64 step = 0; step < steps; step++) check_values(*shared, in, first + step, Lane{0, 1});
        bool terminated = judged ? flag_of(in, TERMINATED, first + steps - 1) : header_of(s, row).terminated;
        set_return(s, out, i, row, reward, discount, steps, terminated);
    });
}

// After the gather: replace the desired goal of the relabeled rows.
extern "C" __global__ void put_goals(
    Shared* shared, Outputs out, i64 draws, const i64* goals, i64 achieved, i64 desired, i64 lane_bits
) {
    const State& s = shared->s;
    const Leaf goal = s.obs[desired];
    each_row(draws, lane_bits, [&](i64 i, Lane lane) {
        if (!out.column<bool>(out.first_extra)[i]) return;
        copy_obs(s, s.obs[achieved], goals[i], true, out.column<u8>(goal.column) + i * goal.size, lane);
        copy_obs(s, s.obs[achieved], goals[i], true, out.column<u8>(goal.next_column) + i * goal.size, lane);
    });
}
