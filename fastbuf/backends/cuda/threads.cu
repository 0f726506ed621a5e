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

// Doubles that are not negative are ordered like their bits.
__device__ void raise_to(double& largest, double value) {
    atomicMax((i64*)&largest, __double_as_longlong(value));
}

// A scan over one tally for each thread. It takes four phases: set, sum_up(1), sum_up(2), then the rest.
struct Scan {
    Tally* tallies;

    __device__ Tally* level(int depth) const {
        return tallies + (depth > 0 ? SCAN_THREADS : 0) + (depth > 1 ? SCAN_THREADS / SCAN_RADIX : 0);
    }
    __device__ static i64 width(int depth) {
        i64 count = thread_count();
        for (int d = 0; d < depth; d++) count = (count + SCAN_RADIX - 1) / SCAN_RADIX;
        return count;
    }
    __device__ Tally fold(Tally tally, int depth, i64 first, i64 stop) const {
#pragma unroll 4
        for (i64 i = first; i < stop; i++) {
            Tally other = level(depth)[i];
            tally = {tally.sum + other.sum, max(tally.max, other.max)};
        }
        return tally;
    }

    __device__ void set(Tally tally) const { level(0)[thread_index()] = tally; }
    __device__ void sum_up(int depth) const {
        i64 t = thread_index();
        if (t >= width(depth)) return;
        level(depth)[t] =
            fold({0, -1}, depth - 1, t * SCAN_RADIX, min((t + 1) * SCAN_RADIX, width(depth - 1)));
    }
    // Of all threads before this one.
    __device__ Tally before() const {
        Tally tally = {0, -1};
        i64 t = thread_index();
        for (int depth = 0; depth < 3; depth++, t /= SCAN_RADIX)
            tally = fold(tally, depth, t - t % SCAN_RADIX, t);
        return tally;
    }
    __device__ Tally total() const { return fold({0, -1}, 2, 0, width(2)); }
};
