// The part of CUDA C++ that g++ lacks. Like NVRTC, it offers no standard headers.
// `__global__`, `__launch_bounds__` and `__grid_constant__` are left for compiler.py to find.

#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__
#define __align__(bytes) __attribute__((aligned(bytes)))
// Blocks run one after another, so they can all use one copy. The runtime finds it in .bss.
#define __shared__ __attribute__((used)) static
#define __syncthreads() emulator_barrier(__COUNTER__)

using size_t = decltype(sizeof 0);

struct emulator_index {
    unsigned x;
};

#pragma GCC visibility push(default)
extern "C" {
// Constant as far as one thread can tell, which also keeps their reads away from the hooks.
extern const emulator_index threadIdx, blockIdx, blockDim, gridDim;
void emulator_barrier(int site);
void emulator_atomic(void* address, size_t size);
void emulator_arrive(void* counter, bool last);
void __threadfence();
void* memcpy(void* to, const void* from, size_t size);
void* memset(void* to, int value, size_t size);
}
#pragma GCC visibility pop

#define EMULATOR_ATOMIC(name, T, result)                                     \
    __attribute__((no_sanitize_thread)) inline T name(T* address, T value) { \
        emulator_atomic(address, sizeof(T));                                 \
        T old = *address;                                                    \
        *address = result;                                                   \
        return old;                                                          \
    }
#define EMULATOR_INTEGER_ATOMIC(name, result) \
    EMULATOR_ATOMIC(name, int, result)        \
    EMULATOR_ATOMIC(name, unsigned, result)   \
    EMULATOR_ATOMIC(name, unsigned long long, result)

EMULATOR_INTEGER_ATOMIC(atomicAdd, old + value)
EMULATOR_INTEGER_ATOMIC(atomicOr, old | value)
EMULATOR_INTEGER_ATOMIC(atomicExch, value)
EMULATOR_INTEGER_ATOMIC(atomicMax, old > value ? old : value)
EMULATOR_ATOMIC(atomicMax, long long, old > value ? old : value)
EMULATOR_ATOMIC(atomicMin, long long, old < value ? old : value)

__attribute__((no_sanitize_thread)) inline int atomicCAS(int* address, int expected, int value) {
    emulator_atomic(address, sizeof(int));
    int old = *address;
    if (old == expected) *address = value;
    return old;
}

// Kernels use this only to find the block that comes last, which the race detector must know of.
__attribute__((no_sanitize_thread)) inline unsigned atomicInc(unsigned* address, unsigned limit) {
    emulator_atomic(address, sizeof(unsigned));
    unsigned old = *address;
    *address = old >= limit ? 0 : old + 1;
    emulator_arrive(address, old >= limit);
    return old;
}

inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return (unsigned __int128)a * b >> 64;
}

// Overloads and not templates, so that a call which is ambiguous in CUDA is ambiguous here.
#define EMULATOR_MIN_MAX(T, A, B)                          \
    inline T min(A a, B b) { return (T)a < (T)b ? a : b; } \
    inline T max(A a, B b) { return (T)a > (T)b ? a : b; }
#define EMULATOR_INTEGER_MIN_MAX(T)             \
    EMULATOR_MIN_MAX(T, T, T)                   \
    EMULATOR_MIN_MAX(unsigned T, unsigned T, T) \
    EMULATOR_MIN_MAX(unsigned T, T, unsigned T) \
    EMULATOR_MIN_MAX(unsigned T, unsigned T, unsigned T)

EMULATOR_INTEGER_MIN_MAX(int)
EMULATOR_INTEGER_MIN_MAX(long)
EMULATOR_INTEGER_MIN_MAX(long long)

#define EMULATOR_MATH(T, suffix)                                                 \
    inline T min(T a, T b) { return __builtin_fmin##suffix(a, b); }              \
    inline T max(T a, T b) { return __builtin_fmax##suffix(a, b); }              \
    inline T pow(T x, T y) { return __builtin_pow##suffix(x, y); }               \
    inline T ldexp(T x, int power) { return __builtin_ldexp##suffix(x, power); } \
    inline T ceil(T x) { return __builtin_ceil##suffix(x); }                     \
    inline T exp(T x) { return __builtin_exp##suffix(x); }                       \
    inline T expm1(T x) { return __builtin_expm1##suffix(x); }                   \
    inline T log1p(T x) { return __builtin_log1p##suffix(x); }                   \
    inline T log(T x) { return __builtin_log##suffix(x); }                       \
    inline T fabs(T x) { return __builtin_fabs##suffix(x); }                     \
    inline T trunc(T x) { return __builtin_trunc##suffix(x); }                   \
    inline T rint(T x) { return __builtin_rint##suffix(x); }

EMULATOR_MATH(float, f)
EMULATOR_MATH(double, )
