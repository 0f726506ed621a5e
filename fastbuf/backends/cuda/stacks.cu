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
        return value.element((woven ? woven_offset(leaf, at) : at) >> size_bits(value.target)).bits;
    }
};

__device__ Stack stack_of(const Inputs& in, const Leaf& leaf, i64 column, i64 i) {
    return {value_of(in, column, i), leaf.run > 0};
}

// Copy the first `size` bytes of its frames.
__device__ void copy_frames(u8* target, const Leaf& leaf, Stack stack, u32 size, Lane lane) {
    if (stack.direct()) return copy(target, stack.value.data, size, lane);
    u32 width = size_of(stack.value.target);
    each_word(size, width, lane, [&](u32 at) { store_bits(target + at, width, stack.bits(leaf, at)); });
}

// Whether, in this lane's share, the second starts with the frames that the first has after `skip` bytes.
__device__ bool same_frames(const Leaf& leaf, Stack first, u32 skip, Stack second, Lane lane) {
    u32 size = leaf.size - skip;
    if (first.direct() && second.direct())
        return same(first.value.data + skip, second.value.data, size, lane);
    bool equal = true;
    each_word(size, size_of(first.value.target), lane, [&](u32 at) {
        equal &= first.bits(leaf, skip + at) == second.bits(leaf, at);
    });
    return equal;
}
