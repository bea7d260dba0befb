#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

typedef char i8;
typedef uchar u8;
typedef short i16;
typedef ushort u16;
typedef int i32;
typedef uint u32;
typedef long i64;
typedef ulong u64;

#define GLOBAL __global
#define SHARED __local
#define STATIC_SHARED __local
#define ALIGNED __attribute__((aligned(16)))
#define BLOCK get_group_id(0)
#define THREAD get_local_id(0)

inline float from_half(u16 bits) { return vload_half(0, (const __private half *)&bits); }

inline u16 to_half(float x) {
    u16 bits;
    vstore_half_rte(x, 0, (__private half *)&bits);
    return bits;
}

inline int fail(__global int *failure, int site, int message) {
    if (atomic_cmpxchg(failure, 0, message) == 0) failure[1] = site;
    return 0;
}
