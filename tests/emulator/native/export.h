// Tells Python a kernel's parameter types, and calls the kernel with arguments that Python packed.

namespace emulator {

struct Parameter {
    long kind;  // NumPy's letter for a number, 'P' for a pointer and 'V' for a struct
    long size;
    long offset;
};

template <class T> struct Bare { using type = T; };
template <class T> struct Bare<const T&> { using type = T; };  // a __grid_constant__
template <class T> using bare = typename Bare<T>::type;

template <class T> constexpr bool is_pointer = false;
template <class T> constexpr bool is_pointer<T*> = true;

template <class T> constexpr char kind() {
    if constexpr (is_pointer<T>) return 'P';
    else if constexpr (__is_class(T) || __is_union(T)) return 'V';
    else if constexpr (__is_enum(T)) return kind<__underlying_type(T)>();
    else if constexpr (__is_same(T, bool)) return 'b';
    else if constexpr (T(0.5) != 0) return 'f';
    else return T(-1) < 0 ? 'i' : 'u';
}

struct Kernel {
    void (*run)(const char* arguments);
    long max_threads;
    long count;
    Parameter parameters[64];
};

template <class... P> constexpr Kernel layout() {
    Kernel kernel{};
    long end = 0;
    [[maybe_unused]] auto append = [&](char kind, long size, long align) {
        long offset = (end + align - 1) / align * align;
        kernel.parameters[kernel.count++] = {kind, size, offset};
        end = offset + size;
    };
    (append(kind<bare<P>>(), sizeof(P), alignof(P)), ...);
    return kernel;
}

template <auto function, class... P> struct Caller {
    static constexpr Kernel kernel = layout<P...>();

    template <int... I> static void run(const char* arguments) {
        function(*(const bare<P>*)(arguments + kernel.parameters[I].offset)...);
    }
};

template <auto function, class... P>
constexpr Kernel describe(void (*)(P...), long max_threads = 1024, long /* blocks on one SM */ = 1) {
    Kernel kernel = layout<P...>();
    kernel.run = Caller<function, P...>::template run<__integer_pack(int(sizeof...(P)))...>;
    kernel.max_threads = max_threads;
    return kernel;
}

}  // namespace emulator

// The linker's names for the ends of this library, where kernels find their constants, and for the start
// of its last part, which is their shared memory.
extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start[], _end[], __bss_start[];
extern "C" __attribute__((visibility("default"))) const char* const emulator_image[] = {
    __ehdr_start, _end, __bss_start};
