// Give each draw a goal: its own observation, a later one of its episode, or any.

// For ids that were chosen, before `gather` counts their draws and copies their goals. See `GoalRule`.
extern "C" __global__ void put_goals(
    Shared* shared, const __grid_constant__ Outputs out, const Index* tracks, i64 group, double current,
    double future, double discount
) {
    const State& s = shared->s;
    each(out.draws, [&](i64 i) {
        i64 row = row_or_none(s, out.chosen()[i]), number = number_of(out, i, group) + group, steps = 0;
        double kind = random_fraction(s, number);
        if (row >= 0 && kind >= future) {
            steps = -1;
            row = row_of(s, uniform_id(s, number + group));
        } else if (row >= 0 && kind >= current) {
            i64 later = later_goals(s, *tracks, row);
            double tail = log(1.0 - random_fraction(s, number + group));
            if (discount < 0.0) steps = 1 + below(random_bits(s, number + group), later + 1);
            else steps = 1 + (discount > 0.0 ? i64(min(tail / log(discount), double(later))) : 0);
            if (later < 0) steps = 0; // its own obs
            else row = hop(s, *tracks, row, steps - 1);
        }
        out.extra<i64>(GOAL_IDS)[i] = row < 0 ? -1 : id_of(s, row);
        out.extra<i64>(GOAL_STEPS)[i] = steps;
    });
}
