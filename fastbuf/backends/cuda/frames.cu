// Find the frames of an observation, and write them to a batch.
//
// A stack is a row's own frame followed by the first frames of its next_obs. So a walk takes a frame from
// each row until it has them all, or meets a whole observation in a head or in the pool. An unstacked leaf is
// one frame.

constexpr int IN_ROW = -1;

// Where one frame of every leaf lies: in a row, or as number `index` in a whole observation. Null stands for
// zeros.
struct Frame {
    const u8* data;
    int index;
};

// What a row itself holds. Row -1 gives zeros.
__device__ Frame in_row(const State& s, i64 row) {
    return row < 0 ? Frame{nullptr, 0} : Frame{row_bytes(s, row), IN_ROW};
}

// The first frame of the obs of that row.
__device__ Frame first_frame(const State& s, Frame row) {
    const Header* header = (const Header*)row.data;
    return header && header->unshifted ? Frame{pool_entry(s, header->pool + header->broke), 0} : row;
}

// The frame after this one. After a row's own comes the first of its next_obs.
__device__ Frame next_frame(const State& s, Frame frame) {
    if (frame.index != IN_ROW) return {frame.data, frame.index + 1};
    const Header* header = (const Header*)frame.data;
    if (header->next == 0) return {head_obs(s, header->env), 0};
    i64 offset = frame.data - s.rows.data + header->next * s.row_size;
    const u8* row = s.rows.data + (offset >= s.rows.count ? offset - s.rows.count : offset);
    header = (const Header*)row;
    return header->broke | header->unshifted ? Frame{pool_entry(s, header->pool), 0} : Frame{row, IN_ROW};
}

__device__ Frame first_next_frame(const State& s, i64 row) { return next_frame(s, in_row(s, row)); }

// The term that has byte `at` of a leaf's frame, or `in_value` of its whole value.
__device__ const Term& term_at(const Leaf& leaf, u32 at, bool in_value) {
    u32 low = 0;
    for (u32 high = leaf.terms.count; high - low > 1;) {
        u32 middle = (low + high) >> 1;
        if ((in_value ? leaf.terms[middle].start : leaf.terms[middle].offset) > at) high = middle;
        else low = middle;
    }
    return leaf.terms[low];
}

// Write frame `number` of a leaf's value.
__device__ void put_frame(Target target, const Leaf& leaf, u32 number, Frame frame, Lane lane) {
    u32 size = leaf.frame;
    bool in_row = frame.index == IN_ROW, wide = target.half;
    i64 start = in_row ? leaf.offset : leaf.obs_offset + (leaf.terms.count ? 0 : frame.index * size);
    const u8* source = frame.data ? frame.data + start : nullptr;
    if (!leaf.run && !wide && !leaf.terms.count) return copy(target.data + number * size, source, size, lane);
    // In a channels-last stack, the other frames lie between its runs.
    u32 run = leaf.run ? leaf.run : size, gap = leaf.frames * run - run;
    u32 width = wide ? 2 : leaf.terms.count ? leaf.item_size : min(run & -run, 8u);
    each_word(size, width, lane, [&](u32 at) {
        u32 to = number * run + at + at / run * gap;
        if (leaf.terms.count) {
            const Term& term = term_at(leaf, at, false);
            if (number >= term.steps) return;
            u32 oldest = at + u32(term.start - term.offset);
            to = oldest + number * u32(term.width);
            if (!in_row) at = oldest + frame.index * u32(term.width);
        }
        u64 bits = source ? load_bits(source + at, width) : 0;
        if (wide) bits = target.half == AS_BFLOAT16 ? bits << 16 : half_to_single(u32(bits));
        store_bits(target.data + (i64(to) << wide), width << wide, bits);
    });
}
