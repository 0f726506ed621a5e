// The segment tree of masses. Every sum is taken in the same order as on the CPU, so draws agree.

__device__ double* masses(const Tree& tree) { return tree.sums.data + tree.starts[tree.starts.count - 1]; }

__device__ double mass_of(const State& s, double priority) {
    double base = max(priority, s.floor) + s.eps;
    return base == 0.0 || s.alpha == 1.0 ? base : pow(base, s.alpha);
}

// The priority of a row that is added without one.
__device__ double initial_priority(const State& s) {
    if (s.tree.maxes.count == 0) return s.max_priority;
    return s.tree.maxes[0] > 0.0 ? s.tree.maxes[0] : 1.0;
}

// Several threads may recompute one node. All get the same value, and store it atomically.
__device__ void publish(double& node, double value) {
    atomicExch((u64*)&node, u64(__double_as_longlong(value)));
}

// The number of nodes that have children, `height` levels above the leaves.
__device__ i64 level_width(const Tree& tree, i64 height) {
    i64 below = tree.starts.count - height;
    return ((height == 1 ? tree.sums.count : tree.starts[below + 1]) - tree.starts[below]) / FAN_OUT;
}

__device__ i64 ancestor(i64 row, i64 height) { return row >> FAN_BITS * height; }

// Recompute a node from its children. Nothing ever adds a difference, so totals cannot drift.
__device__ __noinline__ void refresh(const Tree& tree, i64 height, i64 index) {
    i64 level = tree.starts.count - 1 - height;
    i64 node = tree.starts[level] + index, first = tree.starts[level + 1] + index * FAN_OUT;
    const double* c = &tree.sums[first];
    publish(tree.sums[node], ((c[0] + c[1]) + (c[2] + c[3])) + ((c[4] + c[5]) + (c[6] + c[7])));
    if (tree.mins.count) {
        const double* children = height == 1 ? c : &tree.mins[first];
        double least = 0.0;
        for (int k = 0; k < FAN_OUT; k++)
            if (children[k] > 0.0 && (least == 0.0 || children[k] < least)) least = children[k];
        publish(tree.mins[node], least);
    }
    if (tree.maxes.count) {
        const double* children = height == 1 ? &tree.priorities[index * FAN_OUT] : &tree.maxes[first];
        double largest = 0.0;
        for (int k = 0; k < FAN_OUT; k++) largest = max(largest, children[k]);
        publish(tree.maxes[node], largest);
    }
}

// One level of the ancestors of the rows of the ids from first up to stop.
__device__ void refresh_ids(const Tree& tree, i64 height, i64 capacity, i64 first, i64 stop, Lane lane) {
    while (first < stop) { // twice if they wrap
        i64 low = first % capacity, count = min(stop - first, capacity - low), node = ancestor(low, height);
        each(
            ancestor(low + count - 1, height) - node + 1, [&](i64 i) { refresh(tree, height, node + i); },
            lane
        );
        first += count;
    }
}

// The leaf of positive mass that covers a target in [0, total].
__device__ i64 descend(const Tree& tree, double target) {
    i64 index = 0;
    for (i64 level = 1; level < tree.starts.count; level++) {
        const double* node = &tree.sums[tree.starts[level] + index * FAN_OUT];
        int child = 0;
        auto pass = [&](int children, double mass) {
            if (target >= mass) child += children, target -= mass;
        };
        pass(4, (node[0] + node[1]) + (node[2] + node[3]));
        pass(2, node[child] + node[child + 1]);
        pass(1, node[child]);
        // Rounding may carry the target past the last mass.
        while (node[child] == 0.0 && child > 0) target = node[--child];
        index = index * FAN_OUT + child;
    }
    return index;
}
