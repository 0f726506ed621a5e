// Copy and compare bytes, a row's lanes together.

struct __align__(16) Wide {
    u64 low, high;
    __device__ bool operator==(const Wide& other) const { return low == other.low && high == other.high; }
};

// Calls f(offset) for each word of `width` bytes that falls to this lane. A byte falls to the same lane at
// any width, so a lane may overwrite what it has read without waiting for the others.
template <class F> __device__ void each_word(i64 size, i64 width, Lane lane, F f) {
    constexpr i64 SHARE = sizeof(Wide);
#pragma unroll 1
    for (i64 first = lane.index * SHARE; first < size; first += lane.count * SHARE) {
#pragma unroll 1
        for (i64 offset = first; offset < min(first + SHARE, size); offset += width) f(offset);
    }
}

// Calls f with a zero of the widest type to which all of these bits are aligned.
template <class F> __device__ void widest(u64 bits, F f) {
    if (bits % 16 == 0) f(Wide{0, 0});
    else if (bits % 8 == 0) f(u64(0));
    else if (bits % 4 == 0) f(u32(0));
    else if (bits % 2 == 0) f(u16(0));
    else f(u8(0));
}

// A null source stands for zeros.
__device__ void copy(u8* target, const u8* source, i64 size, Lane lane) {
    widest(u64(target) | u64(source) | u64(size), [&](auto zero) {
        using Word = decltype(zero);
        each_word(size, sizeof(Word), lane, [&](i64 at) {
            Word word = zero;
            if (source) word = *(const Word*)(source + at);
            *(Word*)(target + at) = word;
        });
    });
}

// Whether this lane's share is equal.
__device__ bool same(const u8* first, const u8* second, i64 size, Lane lane) {
    bool equal = true;
    widest(u64(first) | u64(second) | u64(size), [&](auto zero) {
        using Word = decltype(zero);
        each_word(size, sizeof(Word), lane, [&](i64 at) {
            Word a = *(const Word*)(first + at), b = *(const Word*)(second + at);
            equal &= a == b;
        });
    });
    return equal;
}
