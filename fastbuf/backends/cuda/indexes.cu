// Bring an index up to date with the ring. The cost is in proportion to the rows added since last time.

__device__ void set_start(const State& s, const Index& index, i64 row, bool valid) {
    index.valid[row] = valid;
    masses(index.tree)[row] = !valid ? 0.0 : index.weighted ? masses(s.tree)[row] : 1.0;
}

// Steps of a buffer's only env have consecutive ids. So each finds the earlier ones without `index.recent`,
// and can have a thread of its own.
__device__ bool single_env(const Index& index) { return index.firsts.count == 1; }

__device__ bool absorbs(const State& s, const Index& index, i64 row) {
    return index.kind == ABSORBED && header_of(s, row).terminated && following(s, row, false) < 0;
}

// Each new step completes one window, and an absorbing one all that lead to it. Their starts are then valid
// until they are evicted. Returns the row of the earliest, or -1.
__device__ i64 enable_starts(const State& s, const Index& index, i64 id) {
    i64 last = row_of(s, id), length = index.width, seen = id, earliest = -1, *recent = nullptr;
    const Header& header = header_of(s, last);
    if (!single_env(index)) {
        recent = &index.recent[header.env * length], seen = index.seen[header.env]++;
        recent[seen % length] = id + 1;
    }
    auto row_before = [&](i64 back) {
        i64 start = back > seen ? -1 : recent ? recent[(seen - back) % length] - 1 : id - back;
        return start < s.oldest ? -1 : row_of(s, start);
    };
    i64 most = index.kind == ACROSS ? length - 1 : min(length - 1, header.step);
    for (i64 back = absorbs(s, index, last) ? 0 : length - 1; back <= most; back++) {
        i64 row = row_before(back);
        if (row < 0) break;
        if (index.stride == 1 || header_of(s, row).step % index.stride == 0)
            set_start(s, index, earliest = row, true);
    }
    if (index.tally.count) {
        i64 row = row_before(length - 1);
        index.tally[last] = int(index.completed[header.env] += row >= 0 && index.valid[row]);
    }
    return earliest;
}

// Take in `most` new rows at a time: once, or in a single block `until_done`. `enabled` has room for a number
// for each.
extern "C" __global__ void __launch_bounds__(PHASED_BLOCK) catch_up(
    Shared* shared, Index* address, i64* enabled, i64 most, i64 until_done, i64 first_phase, i64 stop_phase
) {
    const State& s = shared->s;
    Index& index = *address;
    Piece& piece = shared->piece;
    bool windows = index.kind != TRACKS;
    auto take_step = [&](i64 id) {
        if (windows) enabled[id - piece.first] = enable_starts(s, index, id);
        else add_track(s, index, id);
    };
    // The steps of one of several envs depend on each other, so one thread takes all its new ones.
    auto take_env = [&](i64 env) {
        for (i64 id = piece.stop - index.firsts[env]; id < piece.stop;) {
            take_step(id);
            i64 next = header_of(s, row_of(s, id)).next;
            id = next ? id + next : piece.stop;
        }
        index.firsts[env] = 0;
    };
    auto take_piece = [&](i64 phase) {
        if (phase == SURVEY) {
            i64 first = max(index.count, s.oldest);
            const Piece now = {index.oldest, min(s.oldest, index.count), first, min(first + most, s.count)};
            if (thread_index() == 0) piece = now;
            each(windows || !single_env(index) ? now.evicted_stop - now.evicted : 0, [&](i64 i) {
                if (windows) set_start(s, index, (now.evicted + i) % s.capacity, false);
                else forget_track(index, (now.evicted + i) % s.capacity);
            });
            each(single_env(index) ? 0 : now.stop - first, [&](i64 i) {
                atomicMax(&index.firsts[header_of(s, row_of(s, first + i)).env], now.stop - first - i);
            });
        } else if (phase == FOLLOW) {
            if (single_env(index)) each(piece.stop - piece.first, [&](i64 i) { take_step(piece.first + i); });
            else each(index.firsts.count, take_env);
            if (thread_index() == 0) {
                index.count = piece.stop, index.oldest = s.oldest;
                if (single_env(index)) index.seen[0] = piece.stop, index.gone[0] = s.oldest;
            }
        } else {
            i64 height = phase - FOLLOW, rows = piece.stop - piece.first;
            // Near the root, each node would be done many times.
            if (i64 nodes = level_width(index.tree, height); nodes <= rows)
                return each(nodes, [&](i64 node) { refresh(index.tree, height, node); });
            refresh_ids(index.tree, height, s.capacity, piece.evicted, piece.evicted_stop, in_grid());
            each(rows, [&](i64 i) {
                bool several = absorbs(s, index, row_of(s, piece.first + i));
                for (i64 row = enabled[i]; row >= 0; row = several ? following(s, row, false) : -1)
                    refresh(index.tree, height, ancestor(row, height));
            });
        }
    };
    while (!until_done || index.count < s.count || index.oldest < s.oldest) {
        each_phase(first_phase, stop_phase, take_piece);
        if (!until_done) return;
        __syncthreads();
    }
}
