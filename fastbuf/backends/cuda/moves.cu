// Copy and compare bytes. Neighbouring lanes take neighbouring words. A piece is below 2 GiB, so that offsets
// within it take one register.

struct __align__(16) Wide {
    u64 low, high;
};

// The bytes of a piece that fall to a lane's block. They are the same at any width of word, so a barrier is
// enough between reading a piece and overwriting it.
struct Slice {
    u32 first, stop;
};

__device__ Slice slice_of(u32 size, Lane lane) {
    if (lane.slice_bits == 0) return {0, size};
    u32 share = ((size - 1) >> lane.slice_bits | 127) + 1, first = lane.slice * share;
    return {first, min(first + share, size)};
}

// Calls f(offset) for each word of `width` bytes that falls to this lane.
template <class F> __device__ void each_word(u32 size, u32 width, Lane lane, F f) {
    const Slice slice = slice_of(size, lane);
#pragma unroll 1
    for (u32 at = slice.first + lane.index * width; at < slice.stop; at += lane.count * width) f(at);
}

// Calls use(offset, load(offset)) likewise, with several loads under way before the first is waited for.
template <class Word, class Load, class Use>
__device__ void each_loaded(u32 size, Lane lane, Load load, Use use) {
    constexpr int LOADS = sizeof(Word) == sizeof(Wide) ? WIDE_IN_FLIGHT : IN_FLIGHT;
    const Slice slice = slice_of(size, lane);
    const u32 stride = lane.count * sizeof(Word);
#pragma unroll 1
    for (u32 at = slice.first + lane.index * sizeof(Word); at < slice.stop; at += LOADS * stride) {
        decltype(load(at)) words[LOADS] = {};
#pragma unroll
        for (int k = 0; k < LOADS; k++)
            if (at + k * stride < slice.stop) words[k] = load(at + k * stride);
#pragma unroll
        for (int k = 0; k < LOADS; k++)
            if (at + k * stride < slice.stop) use(at + k * stride, words[k]);
    }
}

// Calls f with a zero of a type to which all of these bits are aligned.
template <class F> __device__ void widest(u32 bits, F f) {
    if (bits % 16 == 0) f(Wide{0, 0});
    else if (bits % 4 == 0) f(u32(0));
    else f(u8(0));
}

// A null source stands for zeros.
__device__ void copy(u8* target, const u8* source, u32 size, Lane lane) {
    widest(u64(target) | u64(source) | size, [&](auto zero) {
        using Word = decltype(zero);
        if (!source)
            return each_word(size, sizeof(Word), lane, [&](u32 at) { *(Word*)(target + at) = zero; });
        each_loaded<Word>(
            size, lane, [&](u32 at) { return *(const Word*)(source + at); },
            [&](u32 at, Word word) { *(Word*)(target + at) = word; }
        );
    });
}

template <class Word> struct Pair {
    Word first, second;
};

__device__ bool differ(Wide a, Wide b) { return (a.low ^ b.low) | (a.high ^ b.high); }
__device__ bool differ(u32 a, u32 b) { return a != b; }

// Whether this lane's share is equal.
__device__ bool same(const u8* first, const u8* second, u32 size, Lane lane) {
    bool equal = true;
    widest(u64(first) | u64(second) | size, [&](auto zero) {
        using Word = decltype(zero);
        each_loaded<Word>(
            size, lane,
            [&](u32 at) { return Pair<Word>{*(const Word*)(first + at), *(const Word*)(second + at)}; },
            [&](u32, Pair<Word> pair) { equal &= !differ(pair.first, pair.second); }
        );
    });
    return equal;
}
