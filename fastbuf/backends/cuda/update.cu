// Change rows that are already held: overwrite their fields or priorities, or evict them all.
//
// Entry i of a call claims its row with the stamp `stamp + i`. Stamps only grow, so the last duplicate ends
// up as the owner, and nothing has to be reset.

// The id of entry i, or -2 if it is beyond int64. Of a mix's ids, those of other parts are padding.
__device__ i64 entry_id(const Inputs& in, i64 i) {
    const Value value = value_of(in, IDS, i);
    const Cast cast = value.kind == INT64 ? Cast{*(const u64*)value.data, true} : value.element(0);
    i64 id = cast.kept ? i64(cast.bits) : -2;
    return id < 0 || !in.parts ? id : id % in.parts == in.source ? id / in.parts : -1;
}

__device__ void claim(Shared& shared, const Inputs& in, i64 rows) {
    State& s = shared.s;
    i64 stale = 0, stamp = shared.next_stamp;
    if (thread_index() == 0) shared.stamp = stamp;
    each(rows, [&](i64 i) {
        i64 id = entry_id(in, i);
        if (id < -1 || id >= s.count) return report(shared, BAD_VALUE + IDS);
        if (!check_values(shared, in, i, Lane{0, 1})) return;
        if (id >= s.oldest) atomicMax(&shared.owners[row_of(s, id)], stamp + i);
        else stale += id >= 0;
    });
    add_to(s.stale_updates, stale);
}

// In the phase after the claims, when no thread reads the next stamp.
__device__ void use_up_stamps(Shared& shared, i64 rows) {
    if (thread_index() == 0) shared.next_stamp += rows;
}

// The row that entry i owns, or -1.
__device__ i64 owned_row(const Shared& shared, const Inputs& in, i64 i) {
    i64 id = entry_id(in, i);
    if (id < shared.s.oldest || id >= shared.s.count) return -1;
    i64 row = row_of(shared.s, id);
    return shared.owners[row] == shared.stamp + i ? row : -1;
}

extern "C" __global__ void claim_rows(Shared* shared, const __grid_constant__ Inputs in, i64 rows) {
    claim(*shared, in, rows);
}

extern "C" __global__ void __launch_bounds__(TILE_BLOCK, RESIDENT_BLOCKS) update_fields(
    Shared* shared, const __grid_constant__ Inputs in, i64 rows, i64 lane_bits
) {
    const State& s = shared->s;
    use_up_stamps(*shared, rows);
    each_row(rows, lane_bits, [&](i64 i, Lane lane) {
        i64 row = owned_row(*shared, in, i);
        if (row < 0) return;
        for (i64 k = 0; k < s.plain.count; k++) {
            const Leaf& leaf = s.plain[k];
            if (given(in, leaf.column))
                copy_frames(
                    row_bytes(s, row) + leaf.offset, leaf, stack_of(in, leaf, leaf.column, i), leaf.size, lane
                );
        }
        if (s.obs.count && given(in, REWARD) && lane.index == 0) header_of(s, row).reward = reward_of(in, i);
    });
}

// Calls f(tree, index) for the buffer's tree, with no index, and for that of each index of windows.
template <class F> __device__ void each_tree(const State& s, F f) {
    for (i64 k = -1; k < s.indexes.count; k++) {
        const Index* index = k < 0 ? nullptr : &s.indexes[k];
        if (!index || index->weighted) f(index ? index->tree : s.tree, index);
    }
}

extern "C" __global__ void __launch_bounds__(PHASED_BLOCK) update_priorities(
    Shared* shared, const __grid_constant__ Inputs in, i64 rows, i64 first_phase, i64 stop_phase
) {
    State& s = shared->s;
    each_phase(first_phase, stop_phase, [&](i64 phase) {
        if (phase == CLAIM) return claim(*shared, in, rows);
        if (phase == SET_LEAVES) use_up_stamps(*shared, rows);
        i64 height = phase - SET_LEAVES;
        // Near the root, each node would be done many times.
        if (height && level_width(s.tree, height) <= rows) {
            return each(level_width(s.tree, height), [&](i64 node) {
                each_tree(s, [&](const Tree& tree, const Index*) { refresh(tree, height, node); });
            });
        }
        double largest = 0.0;
        each(rows, [&](i64 i) {
            i64 row = owned_row(*shared, in, i);
            if (row < 0) return;
            if (height)
                return each_tree(s, [&](const Tree& tree, const Index*) {
                    refresh(tree, height, ancestor(row, height));
                });
            double priority = s.tree.priorities[row] = priority_of(in, i), mass = mass_of(s, priority);
            each_tree(s, [&](const Tree& tree, const Index* index) {
                if (!index || index->valid[row]) masses(tree)[row] = mass;
            });
            largest = max(largest, priority);
        });
        if (height == 0) raise_to(s.max_priority, largest);
    });
}

extern "C" __global__ void set_beta(Shared* shared, double beta) {
    if (thread_index() == 0) shared->s.beta = beta;
}

// Work out the mass of every held row anew. After two phases, each refreshes a level of the trees.
extern "C" __global__ void __launch_bounds__(PHASED_BLOCK) set_alpha(
    Shared* shared, double alpha, double limit, i64 first_phase, i64 stop_phase
) {
    State& s = shared->s;
    each_phase(first_phase, stop_phase, [&](i64 phase) {
        if (phase == 0) {
            if (thread_index() == 0) s.alpha = alpha, s.priority_limit = limit;
            return;
        }
        each(phase == 1 ? s.count - s.oldest : level_width(s.tree, phase - 1), [&](i64 i) {
            each_tree(s, [&](const Tree& tree, const Index* index) {
                if (phase > 1) return refresh(tree, phase - 1, i);
                i64 row = row_of(s, s.oldest + i);
                if (!index || index->valid[row]) masses(tree)[row] = mass_of(s, s.tree.priorities[row]);
            });
        });
    });
}

// Evict every row and end every episode.
extern "C" __global__ void clear(Shared* shared) {
    State& s = shared->s;
    auto zero = [](Span<double> nodes) { each(nodes.count, [&](i64 i) { nodes[i] = 0.0; }); };
    zero(s.tree.sums);
    zero(s.tree.mins);
    zero(s.tree.maxes);
    zero(s.tree.priorities);
    each(s.heads.count, [&](i64 env) { s.heads[env].open = false; });
    if (thread_index() == 0) {
        set_oldest(s, s.count);
        s.pool.start = s.pool.end;
    }
}
