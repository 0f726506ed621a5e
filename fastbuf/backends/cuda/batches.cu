// Find things in the memory of a batch.

// Where a step of a draw lies. In a column with n positions, that is at `outer * n + within`.
struct Place {
    i64 outer, within;
};

// Where a leaf's value goes, if anywhere. If it takes two bytes as float32, `half` is AS_BFLOAT16 or
// AS_FLOAT16.
struct Target {
    u8* data;
    u8 half;
};

struct Outputs : BatchMemory {
    template <class T> __device__ T* column(i64 index) const {
        return (T*)(address + padded * columns[index].offset);
    }
    template <class T> __device__ T* extra(i64 index) const { return column<T>(EXTRA + index); }
    __device__ i64* chosen() const { return (i64*)(address + chosen_offset); }
    __device__ float* chosen_weights() const { return (float*)(chosen() + draws); }

    // Which of the batch's draws this one is. That differs only for a part of a mix.
    __device__ i64 slot(i64 draw) const {
        if (!share.order.count) return draw;
        i64 call = draw / share.count, first = call * share.group;
        return first + share.order[first + share.first + draw - call * share.count];
    }
    __device__ Place place(i64 slot, i64 position) const {
        i64 beside = inner == 1 ? 0 : slot % inner;
        return {slot - beside, position * inner + beside};
    }
    // In a column that has all positions.
    __device__ i64 index(Place place) const { return place.outer * grid.width + place.within; }

    // Null if the column does not have that position.
    __device__ u8* target(const BatchColumn& column, Place place, i64 size) const {
        if (column.list) {
            i64 t = place.within / inner;
            place.within += (grid.slots[column.list + t] - t) * inner;
        }
        if (place.within < 0 || place.within >= column.positions * inner) return nullptr;
        return (u8*)(address + padded * column.offset +
                     (place.outer * column.positions + place.within) * size);
    }
    __device__ Target target(const Copy& copy, Place place) const {
        u8 half = copy.leaf.bfloat16 && grid.widens ? AS_BFLOAT16 : copy.leaf.store_as;
        if (copy.last && place.within < (grid.width - 1) * inner) return {nullptr, half};
        i64 size = copy.leaf.size << (half > 0);
        return {target(copy.column, {place.outer, place.within + copy.last * inner}, size), half};
    }
    template <class T> __device__ void put(i64 index, Place place, T value) const {
        if (u8* at = target(columns[index], place, sizeof(T))) *(T*)at = value;
    }

    // An id as the caller sees it.
    __device__ i64 shown(i64 id) const {
        return id < 0 || !share.parts ? id : id * share.parts + share.source;
    }
    __device__ void put_draw(i64 slot, float weight) const {
        column<float>(WEIGHT)[slot] = weight;
        if (!share.parts) return;
        extra<i64>(PART)[slot] = share.source;
        put(EXTRA + RELABELED, {slot, 0}, false); // `relabel` comes later, and only for some parts
    }
};
