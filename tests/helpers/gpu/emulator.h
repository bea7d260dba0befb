// Stands in for the CUDA prelude, so that printed kernels compile for the CPU. emulator.cpp does the work.
typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef unsigned short u16;
typedef int i32;
typedef unsigned u32;
typedef long long i64;
typedef unsigned long long u64;

#define __global__
#define __launch_bounds__(threads)
#define GLOBAL
#define SHARED
#define ALIGNED __attribute__((aligned(16)))
#define BLOCK block_number()
#define THREAD thread_number()
#define HERE int line = __builtin_LINE()  // threads that meet must do so at the same call

extern u8 shared[];
u32 block_number();
u32 thread_number();
i64 argument(int n);
void __syncthreads(HERE);
void move(void *target, const void *source, int size, bool condition, bool in_background);
void exchange(void *value, int size, int distance, int line);
void multiply_float16(float &, float &, float &, float &, i32, i32, i32, i32, i32, i32, HERE);
void multiply_bfloat16(float &, float &, float &, float &, i32, i32, i32, i32, i32, i32, HERE);
void commit();
void await_groups(int unfinished);
void await_inputs();
int fail(int *failure, int site, int message);
float from_half(u16 bits);
u16 to_half(float x);

// Passes for a pointer or a number, whichever a kernel takes.
struct Argument {
    i64 bits;
    template <typename T> operator T() const { return (T)bits; }
};

template <int N, typename T> void copy(T *target, const T *source, bool condition) {
    move(target, source, N * sizeof(T), condition, false);
}

template <int N, typename T> void background_copy(T *target, const T *source, bool condition) {
    static_assert(N * sizeof(T) >= 4, "cp.async moves 4, 8 or 16 bytes");
    move(target, source, N * sizeof(T), condition, true);
}

template <int N> void await_copies() { await_groups(N); }

template <typename T> T shuffle(T x, int distance, HERE) {
    exchange(&x, sizeof x, distance, line);
    return x;
}

inline float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 as_uint(float x) { return __builtin_bit_cast(u32, x); }
inline double as_double(i64 bits) { return __builtin_bit_cast(double, bits); }
inline i64 as_ulong(double x) { return __builtin_bit_cast(i64, x); }

// <cmath> would take longer to compile than a kernel does.
#define OVERLOAD(name)                                                                                                 \
    template <typename... T> float name(float x, T... rest) { return __builtin_##name##f(x, rest...); }                \
    template <typename... T> double name(double x, T... rest) { return __builtin_##name(x, rest...); }
OVERLOAD(fma) OVERLOAD(fabs) OVERLOAD(fmod) OVERLOAD(sqrt) OVERLOAD(pow) OVERLOAD(floor) OVERLOAD(ceil) OVERLOAD(trunc)
OVERLOAD(rint) OVERLOAD(exp) OVERLOAD(expm1) OVERLOAD(log) OVERLOAD(log1p) OVERLOAD(erf) OVERLOAD(sin) OVERLOAD(cos)
OVERLOAD(tan) OVERLOAD(asin) OVERLOAD(acos) OVERLOAD(atan) OVERLOAD(atan2) OVERLOAD(sinh) OVERLOAD(cosh) OVERLOAD(tanh)
OVERLOAD(asinh) OVERLOAD(acosh) OVERLOAD(atanh)
