// Sum rewards along an env's links, and write a step's numbers to a batch.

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
#pragma unroll 1
    for (i64 next; steps < n_step && (next = next_in_return(s, row)) >= 0; steps++) {
        row = next;
        reward += discount * widened(header_of(s, row).reward);
        discount *= gamma;
    }
    return {row, reward, discount, steps, header_of(s, row).terminated};
}

__device__ bool has_vector_reward(const State& s) { return s.rewards.offset >= i64(sizeof(Header)); }

// Sum each item of the rewards over up to `steps` steps of an episode. Row -1 gives zeros.
__device__ void put_sums(const State& s, u8* target, i64 first, i64 steps, double gamma) {
#pragma unroll 1
    for (i64 item = 0; target && item < s.rewards.size / 4; item++) {
        double total = first < 0 ? 0.0 : reward_at(s, first, item), discount = gamma;
#pragma unroll 1
        for (i64 k = 1, row = first; k < steps && row >= 0 && (row = following(s, row, false)) >= 0; k++) {
            total += discount * reward_at(s, row, item);
            discount *= gamma;
        }
        ((float*)target)[item] = narrowed(total);
    }
}

__device__ void put_return(const State& s, const Outputs& out, Place place, const Return& sum) {
    int marks = sum.last < 0 ? IS_PLACEHOLDER : header_of(s, sum.last).marks;
    out.put(TRUNCATED, place, bool(marks & IS_TRUNCATED));
    if (u8* target = out.target(out.has_next, place, 1)) *target = !(marks & IS_PLACEHOLDER);
    if (!has_vector_reward(s)) out.put(REWARD, place, narrowed(sum.reward));
    out.put(DISCOUNT, place, sum.terminated || marks & IS_PLACEHOLDER ? 0.0f : narrowed(sum.discount));
    out.put(STEPS, place, sum.steps);
    out.put(TERMINATED, place, sum.terminated);
}

__device__ void put_derived(const State& s, const Outputs& out, Place place, i64 row) {
    out.put(EXTRA + ENV_ID, place, row < 0 ? 0 : i64(header_of(s, row).env));
    out.put(EXTRA + TIMESTEP, place, row < 0 ? 0 : header_of(s, row).step);
    put_sums(s, out.target(out.columns[EXTRA + RETURN_TO_GO], place, s.rewards.size), row, s.capacity, 1.0);
}
