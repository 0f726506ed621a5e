// Copy the rows of a batch out of the ring, following links for next_obs and frames.

// Copy a leaf of a row's obs, or of the observation `after` it.
//
// A stack is the row's own frame followed by the first frames of its next_obs. So the walk takes a frame from
// each row until it has them all, or meets a whole observation in a head or in the pool.
__device__ __noinline__ void copy_obs(
    const State& s, const Leaf& leaf, i64 row, bool after, u8* target, Lane lane
) {
    if (row < 0) return copy(target, nullptr, leaf.size, lane);
    const u8* whole = nullptr;
    i64 done = 0;
    for (; done < leaf.size; done += leaf.frame, after = true) {
        const Header* header = &header_of(s, row);
        if (after) {
            if (header->next == 0) {
                whole = head_obs(s, header->env);
                break;
            }
            row = row_after(s, row, header->next);
            header = &header_of(s, row);
            if (header->broke) {
                whole = pool_entry(s, header->pool);
                break;
            }
        }
        if (header->unshifted) {
            whole = pool_entry(s, header->pool + header->broke);
            break;
        }
        copy(target + done, row_bytes(s, row) + leaf.offset, leaf.frame, lane);
    }
    if (whole) copy(target + done, whole + leaf.obs_offset, leaf.size - done, lane);
}

// Copy the rows that were chosen, and count the draws that chose them, which used this many random numbers.
extern "C" __global__ void gather(
    Shared* shared, Outputs out, i64 rows, i64 draws, i64 numbers, i64 lane_bits
) {
    State& s = shared->s;
    if (thread_index() == 0 && out.column<i64>(IDS)[0] >= 0) {
        s.sampled += draws, s.draws += numbers;
        if (draws) s.beta = min(s.beta + s.beta_increment, 1.0);
    }
    each_row(rows, lane_bits, [&](i64 i, Lane lane) {
        i64 id = out.column<i64>(IDS)[i], row = id < 0 ? -1 : row_of(s, id);
        for (i64 k = 0; k < s.plain.count; k++) {
            const Leaf leaf = s.plain[k];
            const u8* value = row < 0 ? nullptr : row_bytes(s, row) + leaf.offset;
            if (out.wanted(leaf.column))
                copy(out.column<u8>(leaf.column) + i * leaf.size, value, leaf.size, lane);
        }
        for (i64 k = 0; k < 2 * s.obs.count; k++) {
            const Leaf leaf = s.obs[k / 2];
            bool after = k % 2;
            i64 column = after ? leaf.next_column : leaf.column;
            if (out.wanted(column))
                copy_obs(
                    s, leaf, after ? out.last_rows()[i] : row, after, out.column<u8>(column) + i * leaf.size,
                    lane
                );
        }
    });
}
