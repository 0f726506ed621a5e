// What the kernels that copy rows share. A block takes a tile of rows: one thread for each finds where its
// pieces lie and leaves the addresses in shared memory, and the whole block then moves them.

// Shares the pieces of a tile among the threads of a block, whose size is a power of two.
struct Team {
    int slice_bits; // 2 ** slice_bits neighbouring blocks have the same tile, and each a slice of every piece
    u32 busy = 0;   // the threads that earlier calls have given work to

    __device__ int slice() const { return blockIdx.x & ((1 << slice_bits) - 1); }
    __device__ u32 number() const { return blockIdx.x >> slice_bits; }

    // Calls f(i, lane) for each of `count` pieces of `size` bytes. The next call starts at the next idle
    // warp, so that the columns of a small tile move at the same time.
    template <class F> __device__ void each_piece(u32 count, u32 size, F f) {
        bool wide = size % 16 == 0;
        u32 words = size >> (wide ? 4 : size % 4 == 0 ? 2 : 0) >> slice_bits;
        u32 rounds =
            wide ? (words + WIDE_IN_FLIGHT - 1) / WIDE_IN_FLIGHT : (words + IN_FLIGHT - 1) / IN_FLIGHT;
        u32 lanes = min(max(min(words, u32(LEAST_LANES)), rounds), blockDim.x);
        int bits = 64 - __clzll(max(lanes, 1u) - 1);
        u32 thread = (threadIdx.x - busy) & (blockDim.x - 1);
        const Lane lane = {int(thread & ((1 << bits) - 1)), 1 << bits, slice(), slice_bits};
#pragma unroll 1
        for (u32 i = thread >> bits; i < count; i += blockDim.x >> bits) f(i, lane);
        busy += ((count << bits) + 31) & ~31;
    }
};

// Copy into shared memory, where it can be read after a barrier. The block's last threads do that, after
// `skip` others. Reading a struct in one go costs one trip to memory, where following its members costs one
// for each.
__device__ void fetch(void* target, const void* source, u32 size, u32 skip = 0) {
#pragma unroll 1
    for (u32 i = ~(threadIdx.x + skip) & (blockDim.x - 1); i < size / 8; i += blockDim.x)
        ((u64*)target)[i] = ((const u64*)source)[i];
}

// Whether all other blocks have been here. One thread of each must ask, after a barrier. It may then
// overwrite what they read before that barrier. The counter is back at 0 afterwards.
__device__ bool arrives_last(int& counter) {
    return atomicInc((u32*)&counter, gridDim.x - 1) == gridDim.x - 1;
}

// Likewise for every thread of the block, which may then also read what the others wrote.
__device__ bool finishes_last(int& counter) {
    __shared__ bool last;
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        last = arrives_last(counter);
        __threadfence();
    }
    __syncthreads();
    return last;
}

// Sum up the tallies that an earlier launch has left for its blocks, as seen from block `own`. Every thread
// of the block must call this.
__device__ Scanned sum_blocks(const Tally* tallies, u32 blocks, u32 own) {
    __shared__ u32 sums[2];
    __shared__ int maxes[2];
    Scanned part = {{0, -1}, {0, -1}};
#pragma unroll 1
    for (u32 block = threadIdx.x; block < blocks; block += blockDim.x) {
        part.total = joined(part.total, tallies[block]);
        if (block < own) part.before = part.total;
    }
    __syncthreads(); // an earlier call's results have been read
    if (threadIdx.x < 2) sums[threadIdx.x] = 0, maxes[threadIdx.x] = -1;
    __syncthreads();
    if (part.total.sum) atomicAdd(&sums[0], u32(part.before.sum)), atomicAdd(&sums[1], u32(part.total.sum));
    if (part.total.max >= 0)
        atomicMax(&maxes[0], int(part.before.max)), atomicMax(&maxes[1], int(part.total.max));
    __syncthreads();
    return {{sums[0], maxes[0]}, {sums[1], maxes[1]}};
}

// Start loading an address that will probably be read soon.
__device__ void prefetch([[maybe_unused]] const u8* address) {
#ifdef __CUDA_ARCH__
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}
