// Copy and compare the values that a call is given, whatever their dtype and whichever axis has their frames.

// Where a byte of a leaf's frames, counted one frame after the other, lies in a channels-last stack.
__device__ u32 woven_offset(const Leaf& leaf, u32 at) {
    u32 frame = leaf.frame, run = leaf.run, within = at % frame;
    return within / run * (u32(leaf.size) / frame * run) + at / frame * run + within % run;
}

// A leaf's value in an input, or in a head, which has one frame after the other.
struct Stack {
    Value value;
    bool woven;

    // Whether its bytes are those that are stored.
    __device__ bool direct() const { return !woven && value.kind == value.target; }
    // The element `at` so many bytes into its frames, counted one frame after the other.
    __device__ u64 bits(const Leaf& leaf, u32 at) const {
        if (direct()) return load_bits(value.data + at, leaf.item_size);
        return value.element((woven ? woven_offset(leaf, at) : at) >> size_bits(value.target)).bits;
    }
};

__device__ Stack stack_of(const Inputs& in, const Leaf& leaf, i64 column, i64 i) {
    return {value_of(in, column, i), leaf.run > 0};
}

// Copy the first `size` bytes of its frames: all, or one frame.
__device__ void copy_frames(u8* target, const Leaf& leaf, Stack stack, u32 size, Lane lane) {
    bool by_term = leaf.terms.count && size < leaf.size;
    if (stack.direct() && !by_term) return copy(target, stack.value.data, size, lane);
    each_word(size, leaf.item_size, lane, [&](u32 at) {
        u32 from = at;
        if (by_term) {
            const Term& term = term_at(leaf, at, false);
            from += u32(term.start - term.offset);
        }
        store_bits(target + at, leaf.item_size, stack.bits(leaf, from));
    });
}

// Whether, in this lane's share, the second starts with the frames that the first has after `skip` bytes: none,
// or one frame.
__device__ bool same_frames(const Leaf& leaf, Stack first, u32 skip, Stack second, Lane lane) {
    bool by_term = leaf.terms.count && skip, equal = true;
    if (first.direct() && second.direct() && !by_term)
        return same(first.value.data + skip, second.value.data, leaf.size - skip, lane);
    each_word(leaf.size - (by_term ? 0 : skip), leaf.item_size, lane, [&](u32 at) {
        u32 later = at + skip;
        if (by_term) {
            const Term& term = term_at(leaf, at, true);
            later = at + u32(term.width);
            if (later >= term.start + term.width * term.steps) return;
        }
        equal &= first.bits(leaf, later) == second.bits(leaf, at);
    });
    return equal;
}
