typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef unsigned short u16;
typedef int i32;
typedef unsigned u32;
typedef long long i64;
typedef unsigned long long u64;

#define GLOBAL
#define SHARED
#define STATIC_SHARED __shared__
#define ALIGNED __align__(16)
#define BLOCK blockIdx.x
#define THREAD threadIdx.x
#define HELPER __device__ __forceinline__

#define as_float __uint_as_float
#define as_uint __float_as_uint
#define as_double __longlong_as_double
#define as_ulong __double_as_longlong

HELPER float from_half(u16 bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}

HELPER u16 to_half(float x) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}

HELPER int fail(int *failure, int site, int message) {
    if (atomicCAS(failure, 0, message) == 0) failure[1] = site;
    return 0;
}

template <typename T, int N> struct __align__(sizeof(T) * N) Pack { T elements[N]; };

template <int N, typename T> HELPER void copy(T *target, const T *source, bool condition) {
    Pack<T, N> pack = {};
    if (condition) pack = *(const Pack<T, N> *)source;
    *(Pack<T, N> *)target = pack;
}

template <typename T> HELPER T shuffle(T x, int distance) { return __shfl_xor_sync(~0u, x, distance); }

#if __CUDA_ARCH__ >= 800
template <int N, typename T> HELPER void background_copy(T *target, const T *source, bool condition) {
    constexpr int bytes = N * sizeof(T);
    u32 to = (u32)__cvta_generic_to_shared(target), read = condition ? bytes : 0;
    if (bytes == 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(source), "r"(read));
    else asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(to), "l"(source), "r"(read), "n"(bytes));
}

HELPER void commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int N> HELPER void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(N) : "memory"); }

#define DEFINE_MULTIPLY(name, type)                                                                                    \
    HELPER void name(float &c0, float &c1, float &c2, float &c3, i32 a0, i32 a1, i32 a2, i32 a3, i32 b0, i32 b1) {     \
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                                    \
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                 \
                     : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)                                                          \
                     : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));                                          \
    }
DEFINE_MULTIPLY(multiply_float16, "f16")
DEFINE_MULTIPLY(multiply_bfloat16, "bf16")
#endif

// Waits for the kernels before this one, and then lets the next one get ready.
HELPER void await_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;\n\tgriddepcontrol.launch_dependents;" ::: "memory");
#endif
}
