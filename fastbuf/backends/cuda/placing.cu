// Follow the links from each chosen id to the other steps of its window, a thread for each window.

// `tracks` is needed for earlier steps.
extern "C" __global__ void place_windows(
    Shared* shared, const __grid_constant__ Outputs out, const Index* tracks
) {
    const State& s = shared->s;
    const Grid& grid = out.grid;
    each(out.draws, [&](i64 w) {
        i64 start = row_or_none(s, out.chosen()[w]), nearest = start, length = 0, slot = out.slot(w);
        i64 first = out.index(out.place(slot, 0));
        auto put = [&](i64 t, i64 row) {
            i64 at = first + t * out.inner;
            if (row >= 0) nearest = row;
            out.column<i64>(IDS)[at] = row < 0 ? -1 : out.shown(id_of(s, row));
            out.extra<i64>(COPIED)[at] = nearest < 0 ? -1 : id_of(s, nearest);
            out.extra<bool>(VALID)[at] = row >= 0;
            out.extra<bool>(IS_FIRST)[at] = row >= 0 && header_of(s, row).step == 0;
        };
        for (i64 t = grid.before, row = start; t < grid.width; t++) {
            put(t, row);
            if (row >= 0) length++, row = following(s, row, grid.across);
        }
        nearest = start;
        for (i64 t = grid.before - 1, row = start; t >= 0; t--) {
            bool more = row >= 0 && steps_before(*tracks, row) && (grid.across || header_of(s, row).step);
            put(t, row = more ? hop(s, *tracks, row, -1) : -1);
        }
        out.put_draw(slot, out.chosen_weights()[w]);
        if (out.columns[EXTRA + LENGTHS].positions) out.extra<i64>(LENGTHS)[slot] = length;
    });
}
