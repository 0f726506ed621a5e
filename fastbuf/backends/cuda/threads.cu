// How work is spread over threads.

__device__ i64 thread_index() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }

// One of the threads that share a job. Of a large piece of memory, several blocks may each have a slice.
struct Lane {
    int index, count;
    int slice = 0, slice_bits = 0;
};

__device__ Lane in_grid() {
    return {int(blockIdx.x * blockDim.x + threadIdx.x), int(gridDim.x * blockDim.x)};
}
__device__ Lane in_block() { return {int(threadIdx.x), int(blockDim.x)}; }

// Calls f(i) for every i below count, each in some thread.
template <class F> __device__ void each(i64 count, F f, Lane lane = in_grid()) {
#pragma unroll 1
    for (i64 i = lane.index; i < count; i += lane.count) f(i);
}

// Calls f(i, lane) for every row i, in 2 ** lane_bits threads each.
template <class F> __device__ void each_row(i64 rows, i64 lane_bits, F f) {
    int lanes = 1 << lane_bits;
    each(rows << lane_bits, [&](i64 t) { f(t >> lane_bits, Lane{int(t & (lanes - 1)), lanes}); });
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

// Every thread of the block must call this. Only the first `count` take part.
__device__ __noinline__ Scanned scan_block(Tally tally, u32 count = blockDim.x) {
    __shared__ Tally turns[2][PHASED_BLOCK]; // one is written while slower threads still read the other
    int turn = 0;
    for (u32 distance = 1;; distance *= 2, turn ^= 1) {
        turns[turn][threadIdx.x] = tally;
        __syncthreads();
        if (distance >= count) break;
        if (threadIdx.x >= distance) tally = joined(tally, turns[turn][threadIdx.x - distance]);
    }
    Scanned result = {{0, -1}, turns[turn][count - 1]};
    if (threadIdx.x) result.before = turns[turn][threadIdx.x - 1];
    __syncthreads();
    return result;
}

// The largest of the block's values. Doubles that are not negative are ordered like their bits. Every thread
// of the block must call this.
__device__ double largest_in_block(double value) {
    return __longlong_as_double(scan_block({0, __double_as_longlong(value)}).total.max);
}

// Likewise, the least.
__device__ double least_in_block(double value) {
    return __longlong_as_double(~scan_block({0, ~__double_as_longlong(value)}).total.max);
}

// Every thread of the block must call this.
__device__ void raise_to(double& largest, double value) {
    value = largest_in_block(value);
    if (threadIdx.x == 0) atomicMax((i64*)&largest, __double_as_longlong(value));
}
