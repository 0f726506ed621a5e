// Read a call's inputs. Those on the device keep their own dtype, and are cast here as NumPy would.

// The size of an element, as a power of two.
__device__ int size_bits(int kind) {
    if (kind == BOOL || kind == UINT8 || kind == INT8) return 0;
    if (kind == UINT16 || kind == INT16 || kind == FLOAT16 || kind == BFLOAT16 || kind == ROUNDED_FLOAT16)
        return 1;
    return kind == UINT32 || kind == INT32 || kind == FLOAT32 ? 2 : 3;
}

__device__ int size_of(int kind) { return 1 << size_bits(kind); }

__device__ u64 load_bits(const u8* at, int size) {
    return size == 1   ? u64(*at)
           : size == 2 ? u64(*(const u16*)at)
           : size == 4 ? u64(*(const u32*)at)
                       : *(const u64*)at;
}

__device__ void store_bits(u8* at, int size, u64 bits) {
    if (size == 1) *at = u8(bits);
    else if (size == 2) *(u16*)at = u16(bits);
    else if (size == 4) *(u32*)at = u32(bits);
    else *(u64*)at = bits;
}

// CuPy always compiles with -ftz=true, under which a plain cast turns a subnormal float into 0.
#ifdef __CUDA_ARCH__
__device__ double widened(float value) {
    double result;
    asm("cvt.f64.f32 %0, %1;" : "=d"(result) : "f"(value));
    return result;
}

__device__ float narrowed(double value) {
    float result;
    asm("cvt.rn.f32.f64 %0, %1;" : "=f"(result) : "d"(value));
    return result;
}
#else
__device__ double widened(float value) { return value; }
__device__ float narrowed(double value) { return float(value); }
#endif

__device__ double half_to_double(u64 bits) {
    int exponent = int(bits >> 10 & 31);
    u64 fraction = bits & 1023;
    double size = exponent == 31  ? __longlong_as_double(i64(0x7FFULL << 52 | fraction << 42))
                  : exponent == 0 ? ldexp(double(fraction), -24)
                                  : ldexp(double(fraction + 1024), exponent - 25);
    return bits >> 15 ? -size : size;
}

__device__ u64 double_to_half(double value) {
    u64 bits = u64(__double_as_longlong(value)), sign = bits >> 63 << 15;
    if (value != value) return sign | 0x7E00;
    if (fabs(value) >= 65520.0) return sign | 0x7C00;
    int exponent = max(int(bits >> 52 & 0x7FF) - 1023, -14);
    // A fraction that rounds up to 2 carries into the exponent, as it should.
    return sign | ((u64(exponent + 14) << 10) + u64(rint(ldexp(fabs(value), 10 - exponent))));
}

// As `narrow` and `widen` on the CPU, without the doubles that many GPUs are slow at.
__device__ u32 single_to_half(u32 bits) {
    u32 size = bits & 0x7FFFFFFF, sign = bits >> 16 & 0x8000;
    if (size >= 0x477FF000) return sign | (size > 0x7F800000 ? 0x7E00 : 0x7C00);
    if (size < 0x38800000) return sign | (__float_as_uint(__uint_as_float(size) + 0.5f) - 0x3F000000);
    return sign | (size - 0x38000000 + 0xFFF + (size >> 13 & 1)) >> 13;
}

__device__ u32 half_to_single(u32 bits) {
    u32 size = bits & 0x7FFF, sign = bits >> 15 << 31;
    if (size < 0x400) return sign | __float_as_uint(__uint_as_float(0x3F000000 + size) - 0.5f);
    return sign | ((size << 13) + (size < 0x7C00 ? 0x38000000 : 0x70000000));
}

// An element in the bits of its target kind, and whether the cast kept its value: exactly for an integer or
// bool, and for a float at least finite.
struct Cast {
    u64 bits;
    bool kept;
};

// To FLOAT32, BFLOAT16 or ROUNDED_FLOAT16.
__device__ Cast from_single(u32 bits, int target) {
    if (target == FLOAT32) return {bits, true};
    u32 size = bits & 0x7FFFFFFF;
    if (target == ROUNDED_FLOAT16) return {single_to_half(bits), size < 0x477FF000 || size >= 0x7F800000};
    u32 half = size > 0x7F800000 ? (bits >> 16 & 0x8000) | 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    return {half, size < 0x7F7F8000 || size >= 0x7F800000};
}

__device__ Cast cast(u64 bits, int kind, int target) {
    if (kind == FLOAT32 && (target == BFLOAT16 || target == ROUNDED_FLOAT16))
        return from_single(u32(bits), target);
    bool is_float = kind >= FLOAT16, is_signed = kind >= INT8 && kind <= INT64;
    if (kind == BOOL) bits = bits != 0;
    if (is_signed) bits = u64(i64(bits << (64 - 8 * size_of(kind))) >> (64 - 8 * size_of(kind)));
    double real = kind == FLOAT64    ? __longlong_as_double(i64(bits))
                  : kind == FLOAT32  ? widened(__uint_as_float(u32(bits)))
                  : kind == BFLOAT16 ? widened(__uint_as_float(u32(bits << 16)))
                  : kind == FLOAT16  ? half_to_double(bits)
                  : is_signed        ? double(i64(bits))
                                     : double(bits);
    if (target == FLOAT64) return {u64(__double_as_longlong(real)), true};
    bool finite = fabs(real) <= 0x1.fffffffffffffp1023;
    if (target == FLOAT16) return {double_to_half(real), !finite || fabs(real) < 65520.0};
    if (target == FLOAT32 || target == BFLOAT16 || target == ROUNDED_FLOAT16) {
        // Not through `real`, which would round a large integer twice.
        u32 single = __float_as_uint(is_float ? narrowed(real) : is_signed ? float(i64(bits)) : float(bits));
        Cast result = from_single(single, target);
        return {result.bits, result.kept && (!finite || single << 1 != 0xFF000000u)};
    }

    bool negative = real < 0.0;
    if (is_float) {
        if (!(real == trunc(real) && real >= -0x1p63 && real < 0x1p64)) return {0, false};
        bits = negative ? u64(i64(real)) : u64(real);
    }
    bool to_signed = target >= INT8;
    i64 value_bits = target == BOOL ? 1 : 8 * size_of(target) - to_signed;
    bool fits = value_bits == 64 || (negative ? ~bits : bits) >> value_bits == 0;
    bool kept = fits && (to_signed || !negative);
    return {kept ? bits & (~0ULL >> (64 - 8 * size_of(target))) : 0, kept};
}

// Not inlined, which would multiply the time to compile.
__device__ __noinline__ Cast read_element(const u8* data, u32 index, int kind, int target) {
    u64 bits = load_bits(data + (i64(index) << size_bits(kind)), size_of(kind));
    return kind == target ? Cast{bits, true} : cast(bits, kind, target);
}

// Elements of one kind, seen as bytes of the target kind.
struct Value {
    const u8* data;
    int kind, target;

    __device__ Cast element(u32 index) const { return read_element(data, index, kind, target); }
};

__device__ Input input_of(const Inputs& in, i64 column) {
    if (column < DIRECT_INPUTS) return in.direct[column];
    return in.further[column - DIRECT_INPUTS];
}

// Put descriptions where `Inputs::further` will point. Unlike a copy from the host, a graph can hold this.
extern "C" __global__ void put_inputs(Input* target, const __grid_constant__ Inputs in) {
    each(in.columns, [&](i64 column) { target[column] = in.direct[column]; });
}

__device__ bool given(const Inputs& in, i64 column) {
    return column < in.columns && input_of(in, column).kind != ABSENT;
}

// What an input gives for its row i.
__device__ Value value_of(const Inputs& in, i64 column, i64 i) {
    Input input = input_of(in, column);
    return {(const u8*)input.address + i * input.stride, input.kind, input.target};
}

__device__ u64 scalar_of(const Inputs& in, i64 column, i64 i) {
    const Value value = value_of(in, column, i);
    return value.kind == value.target ? load_bits(value.data, size_of(value.kind)) : value.element(0).bits;
}
__device__ bool flag_of(const Inputs& in, i64 column, i64 i) { return scalar_of(in, column, i) != 0; }
__device__ float reward_of(const Inputs& in, i64 i) { return __uint_as_float(u32(scalar_of(in, REWARD, i))); }
__device__ double priority_of(const Inputs& in, i64 i) {
    return fabs(__longlong_as_double(i64(scalar_of(in, PRIORITY, i))));
}

// A kernel must never trap, which would take torch's context with it. It counts a fault, which the host
// polls.
__device__ void report(Shared& shared, i64 fault) { add_to(shared.faults[fault], 1); }

// Whether float32 moves an element by less than a float64 space allows. For an infinity, the error is NaN.
__device__ bool stays_close(const Value& value, u32 index) {
    double exact = __longlong_as_double(i64(read_element(value.data, index, value.kind, FLOAT64).bits));
    return !(fabs(exact - widened(__uint_as_float(u32(value.element(index).bits)))) >= 0.5);
}

// Whether this lane's share of row i has a valid priority and survives its casts. Reports it if not.
__device__ bool check_values(Shared& shared, const Inputs& in, i64 i, Lane lane) {
    bool valid = true;
    if (lane.index == 0 && given(in, PRIORITY) && !(priority_of(in, i) <= shared.s.priority_limit)) {
        report(shared, BAD_VALUE + PRIORITY);
        valid = false;
    }
    for (i64 column = 0; column < in.columns; column++) {
        Input input = input_of(in, column);
        if (!input.lossy) continue;
        const Value value = value_of(in, column, i);
        bool kept = true;
        for (i64 item = lane.index; item < input.items; item += lane.count)
            kept &= input.from_float64 ? stays_close(value, item) : value.element(item).kept;
        if (!kept) report(shared, BAD_VALUE + column);
        valid &= kept;
    }
    return valid;
}
