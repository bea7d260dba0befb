/* The types that the headers of all exported models share. C99, and C++. */
#ifndef TILEWRIGHT_H
#define TILEWRIGHT_H

#include <stddef.h>
#include <stdint.h>

/* Tensors are DLPack's. If your copy of its header is not <dlpack/dlpack.h>, include it before this one. */
#if !defined(DLPACK_DLPACK_H_) && defined(__has_include)
#if __has_include(<dlpack/dlpack.h>)
#include <dlpack/dlpack.h>
#endif
#endif

#ifdef __cplusplus
extern "C" {
#endif

#ifndef DLPACK_DLPACK_H_ /* Without it, these declarations have the same layout. */
typedef enum { kDLCPU = 1, kDLCUDA = 2 } DLDeviceType;
typedef enum { kDLInt = 0, kDLUInt = 1, kDLFloat = 2, kDLBfloat = 4, kDLBool = 6 } DLDataTypeCode;

typedef struct {
    DLDeviceType device_type;
    int32_t device_id;
} DLDevice;

typedef struct {
    uint8_t code, bits;
    uint16_t lanes;
} DLDataType;

typedef struct {
    void *data;
    DLDevice device;
    int32_t ndim;
    DLDataType dtype;
    int64_t *shape;
    int64_t *strides; /* in elements; null for row-major */
    uint64_t byte_offset;
} DLTensor;

typedef struct DLManagedTensor {
    DLTensor dl_tensor;
    void *manager_ctx;
    void (*deleter)(struct DLManagedTensor *self);
} DLManagedTensor;
#endif

typedef enum {
    TW_SUCCESS = 0,
    TW_BAD_ARGUMENT = 1,  /* a wrong tensor or option, or data that the model cannot take */
    TW_BAD_WEIGHTS = 2,   /* the weights are unreadable, damaged or another model's */
    TW_BAD_PROCESSOR = 3, /* this processor lacks instructions that the model uses */
    TW_NO_MEMORY = 4
} tw_status;

/* Why a call failed, in UTF-8. Every function takes a null pointer in its place too. */
typedef struct {
    char message[1024];
} tw_error;

typedef enum {
    TW_THREAD_POOL = 0,  /* the model's own threads, which sleep when it is idle */
    TW_OPENMP = 1,       /* the program's OpenMP runtime; the library must be built with OpenMP */
    TW_PARALLEL_FOR = 2  /* the `parallel_for` of the options */
} tw_threading;

/* Must call task(argument, index) once for each index from 0 up to count, on any threads and in any order, and return
 * when all those calls have. They never wait for one another, and those that start first take the work of the rest. */
typedef void tw_parallel_for(void *context, int count, void (*task)(void *argument, int index), void *argument);

/* Zero in any field is its default, so start from `tw_options options = {0}`. */
typedef struct {
    int threads;      /* by default one for each of `cores`; else TILEWRIGHT_NUM_THREADS; else as many as the model was
                         compiled for, or as this process has cores (or OpenMP has threads) if those are fewer */
    const int *cores; /* to pin the pool's threads to, in turn. TILEWRIGHT_BIND_THREADS=1 chooses some. */
    int core_count;
    tw_threading threading;
    tw_parallel_for *parallel_for;
    void *context;       /* for `parallel_for` */
    const void *weights; /* the weights file's contents, in place of its path: aligned to 64 bytes, and not copied */
    size_t weight_bytes;
    const uint64_t *seed; /* makes the sequence of random draws repeat. By default it is the seed that the model was
                             compiled with, or else a new one for each model and each forked child. */
    void *reserved[3];
} tw_options;

typedef struct {
    const char *name;
    DLDataType dtype;
    int32_t ndim;
    const int64_t *shape; /* -1 for a size that each call decides */
} tw_port;

typedef struct {
    size_t input_count, output_count;
    const tw_port *inputs, *outputs;
} tw_signature;

#ifdef __cplusplus
}
#endif

#endif
