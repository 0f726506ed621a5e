// Choose ids whose probability halves with every `half_life` rows of age. See decay.py for the method.

constexpr double LOG_2 = 0x1.62e42fefa39efp-1;

__device__ i64 start_by_bands(const State& s, const Index& starts, i64 newest, double half_life, u64 bits) {
    i64 width = i64(ceil(min(half_life, double(s.capacity))));
    for (double rate = LOG_2 / half_life;; bits = split_mix(bits, DECAY_BANDS + 2)) {
        double total = 0.0;
        i64 chosen = 0, rank = 0;
        for (i64 band = 0, top = newest; band < DECAY_BANDS && top >= s.oldest; band++, top -= width) {
            const Ranks ranks = starts_between(s, starts, max(top + 1 - width, s.oldest), top + 1);
            double mass = ranks.found * exp(-rate * (band * width));
            total += mass;
            if (fraction_of(split_mix(bits, band)) * total < mass)
                chosen = top, rank = ranks.before + below(split_mix(bits, DECAY_BANDS), ranks.found);
        }
        i64 id = id_of(s, start_at_rank(starts, rank));
        if (fraction_of(split_mix(bits, DECAY_BANDS + 1)) < exp(-rate * (chosen - id))) return id;
    }
}

extern "C" __global__ void pick_decayed(
    Shared* shared, const __grid_constant__ Outputs out, const Index* starts, i64 seed, double half_life
) {
    const State& s = shared->s;
    each(out.draws, [&](i64 i) {
        if (s.count == s.oldest || (starts && starts->tree.sums[0] == 0.0))
            return put_picked(*shared, out, i, -1);
        i64 newest = s.count - 1, row = -1;
        if (starts) {
            const Ranks all = starts_between(s, *starts, s.oldest, s.count);
            newest = id_of(s, start_at_rank(*starts, all.before + all.found - 1));
        }
        double rate = LOG_2 / half_life, span = expm1(-rate * (newest + 1 - s.oldest));
        u64 bits = split_mix(seed_of(s, seed), i);
        for (i64 attempt = 0; row < 0 && attempt < PICK_ATTEMPTS; attempt++) {
            double age = -log1p(fraction_of(split_mix(bits, attempt)) * span) / rate;
            row = row_of(s, newest - i64(min(age, double(newest - s.oldest))));
            if (starts && !starts->valid[row]) row = -1;
        }
        if (row < 0)
            row = row_of(s, start_by_bands(s, *starts, newest, half_life, split_mix(bits, PICK_ATTEMPTS)));
        put_picked(*shared, out, i, row);
    });
}
