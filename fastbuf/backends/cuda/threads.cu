// How work is spread over threads.

__device__ i64 thread_index() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ i64 thread_count() { return i64(gridDim.x) * blockDim.x; }

// Calls f(i) for every i below count, each in some thread.
template <class F> __device__ void each(i64 count, F f) {
#pragma unroll 1
    for (i64 i = thread_index(); i < count; i += thread_count()) f(i);
}

// One of the threads that share a row. Large images get thousands, and so use the whole device.
struct Lane {
    i64 index, count;
};

// Calls f(i, lane) for every row i, in 2 ** lane_bits threads each.
template <class F> __device__ void each_row(i64 rows, i64 lane_bits, F f) {
    i64 lanes = 1LL << lane_bits;
    each(rows << lane_bits, [&](i64 t) { f(t >> lane_bits, Lane{t & (lanes - 1), lanes}); });
}

// Calls f(phase) for the phases from first up to stop. Each phase reads what all threads wrote in the one
// before. So a small call runs them all in one block, and a large one launches a grid for each.
template <class F> __device__ void each_phase(i64 first, i64 stop, F f) {
    for (i64 phase = first; phase < stop; phase++) {
        if (phase > first) __syncthreads();
        f(phase);
    }
}

__device__ void add_to(i64& counter, i64 amount) {
    if (amount) atomicAdd((u64*)&counter, u64(amount));
}

__device__ Tally joined(Tally a, Tally b) { return {a.sum + b.sum, max(a.max, b.max)}; }

// The tallies of the threads before this one, and of all.
struct Scanned {
    Tally before, total;
};

// Every thread of the block must call this.
__device__ __noinline__ Scanned scan_block(Tally tally) {
    __shared__ Tally turns[2][PHASED_BLOCK]; // one is written while slower threads still read the other
    int turn = 0;
    for (u32 distance = 1;; distance *= 2, turn ^= 1) {
        turns[turn][threadIdx.x] = tally;
        __syncthreads();
        if (distance >= blockDim.x) break;
        if (threadIdx.x >= distance) tally = joined(tally, turns[turn][threadIdx.x - distance]);
    }
    Scanned result = {{0, -1}, turns[turn][blockDim.x - 1]};
    if (threadIdx.x) result.before = turns[turn][threadIdx.x - 1];
    __syncthreads();
    return result;
}

// A scan over the whole grid: every thread sets its tally in one phase, and may get the results in later
// ones.
struct Scan {
    Tally* tallies; // what came before each thread in its block, and then the total of each block

    __device__ void set(Tally tally) const {
        Scanned block = scan_block(tally);
        tallies[thread_index()] = block.before;
        if (threadIdx.x == 0) tallies[SCAN_THREADS + blockIdx.x] = block.total;
    }
    // Of the first `blocks`. Every thread of the block must ask.
    __device__ Tally total(u32 blocks = gridDim.x) const {
        Tally tally = {0, -1};
        if (blocks <= 1) return blocks ? tallies[SCAN_THREADS] : tally;
        for (u32 block = threadIdx.x; block < blocks; block += blockDim.x)
            tally = joined(tally, tallies[SCAN_THREADS + block]);
        return scan_block(tally).total;
    }
    __device__ Scanned get() const { return {joined(total(blockIdx.x), tallies[thread_index()]), total()}; }
};

// Doubles that are not negative are ordered like their bits. Every thread of the block must call this.
__device__ void raise_to(double& largest, double value) {
    i64 bits = scan_block({0, __double_as_longlong(value)}).total.max;
    if (threadIdx.x == 0) atomicMax((i64*)&largest, bits);
}
