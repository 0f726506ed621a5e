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

    __device__ const u8* of(const Leaf& leaf) const {
        if (!data) return nullptr;
        return data + (index == IN_ROW ? leaf.offset : leaf.obs_offset + index * leaf.frame);
    }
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

// Write frame `number` of a leaf's value.
__device__ void put_frame(Target target, const Leaf& leaf, u32 number, const u8* source, Lane lane) {
    u32 size = leaf.frame;
    if (!leaf.run && !target.wide) return copy(target.data + number * size, source, size, lane);
    // In a channels-last stack, the other frames lie between its runs.
    u32 run = leaf.run ? leaf.run : size, gap = u32(leaf.size) / size * run - run;
    u32 width = target.wide ? 2 : min(run & -run, 8u);
    each_word(size, width, lane, [&](u32 at) {
        u64 bits = source ? load_bits(source + at, width) : 0;
        u8* place = target.data + ((number * run + at + at / run * gap) << target.wide);
        store_bits(place, width << target.wide, target.wide ? bits << 16 : bits);
    });
}
