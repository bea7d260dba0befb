/* What compiled models need at run time: memory, threads and a way to report failure. */
#ifndef TILEWRIGHT_RUNTIME_H
#define TILEWRIGHT_RUNTIME_H

#include "tilewright.h"

/* An exported library includes these sources with this set to `static`, so that two models never share a symbol. */
#ifndef TW_INTERNAL
#define TW_INTERNAL
#endif

enum { TW_MAX_RANK = 32, TW_MAX_DETAILS = 6, TW_ALIGNMENT = 64, TW_MAX_CORES = 1024 };

/* A positive failure is the number of a message, counted from the first of the site that failed. */
enum { TW_OK = 0, TW_OUT_OF_MEMORY = -1, TW_INTERRUPTED = -2, TW_WRONG_OUTPUT = -3 };

/* Memory that is kept in case a later call needs it goes back to the system after this long. */
enum { TW_SPARE_NANOSECONDS = 1000 * 1000 * 1000 };

/* The memory of a smaller result is not recycled, as the C library serves it from pages that are mapped already. */
enum { TW_MIN_RECYCLED_BYTES = 120 << 10 };

typedef struct tw_pool tw_pool;
typedef struct tw_run tw_run;

/* Saved models hold code that was generated for everything from here down to `state` in tw_run. It cannot change,
 * except that tw_services may grow at its end. */

typedef struct {
    void *data;
    int64_t bytes;
} tw_block;

/* A dense row-major array. An output whose data is null gets it from tw_allocate_result, and its caller owns it. */
typedef struct {
    void *data;
    int64_t bytes;
    int64_t shape[TW_MAX_RANK];
} tw_tensor;

/* A tensor that is kept between calls. Its block is lent to each run, as that run's block TW_FIRST_STATE_BLOCK + n. */
typedef struct {
    tw_block block;
    int64_t is_set;     /* if not, generated code gives it its first sizes and values */
    int64_t next_block; /* of the run, in which generated code has left the new value */
    int64_t shape[TW_MAX_RANK], next_shape[TW_MAX_RANK];
} tw_state_tensor;

enum { TW_FIRST_STATE_BLOCK = 2 };

/* Runs the tasks from `begin` up to `end`. */
typedef void tw_kernel(const int64_t *arguments, int64_t begin, int64_t end, void *scratch, tw_run *run);

typedef void tw_entry(tw_run *run, const void *weights, const tw_tensor *inputs, tw_tensor *outputs);

/* What generated code calls. Each returns the run's failure. */
typedef struct {
    int64_t (*launch)(tw_run *run, int64_t site, tw_kernel *kernel, const int64_t *arguments, int64_t tasks,
                      int64_t scratch_bytes, int64_t flops, int64_t traffic_bytes);
    int64_t (*reserve)(tw_run *run, int64_t site, int64_t block, int64_t bytes, int64_t kept_bytes);
    int64_t (*reserve_output)(tw_run *run, int64_t site, tw_tensor *output, int64_t bytes);
    int64_t (*poll)(tw_run *run, int64_t site);
    int64_t (*call_host)(tw_run *run, int64_t site, int64_t call, int64_t *frame);
    /* Saves ranges of a state's block, which are about to be overwritten. A negative start stands for no range. */
    int64_t (*preserve)(tw_run *run, int64_t site, int64_t block, const int64_t *starts, int64_t count, int64_t bytes);
} tw_services;

typedef struct {
    int64_t nanoseconds, flops, traffic_bytes;
} tw_tally;

/* The workspace of one call, kept between calls for its memory. */
struct tw_run {
    int64_t failure;
    int64_t site; /* the step of the model that failed */
    int64_t details[TW_MAX_DETAILS];
    tw_block *blocks;
    const tw_services *services;
    tw_state_tensor *state;

    int64_t state_count;
    tw_block journal; /* what this call has overwritten of its state */
    int64_t journal_bytes;
    int64_t block_count;
    int64_t *needed; /* the most bytes that the last call asked of each block, and then of the scratch memory */
    tw_block scratch;
    tw_pool *pool;
    int holds_pool;
    tw_tally *tallies;                                        /* if set, one for each site */
    int (*interrupted)(void *context);                        /* if set, asked now and then between kernels */
    int (*host)(void *context, int64_t call, int64_t *frame); /* for work on text, or on a GPU */
    void *context;
    int64_t next_poll;
    int64_t unpolled_work; /* since the clock was last read */
};

/* runtime.c */
TW_INTERNAL tw_run *tw_run_create(int64_t block_count);
TW_INTERNAL void tw_run_destroy(tw_run *run);
TW_INTERNAL int tw_run_is_oversized(const tw_run *run);
TW_INTERNAL int64_t tw_call(tw_entry *entry, tw_run *run, const void *weights, const tw_tensor *inputs,
                            tw_tensor *outputs);
TW_INTERNAL uint64_t tw_checksum(const void *memory, int64_t bytes);
TW_INTERNAL int tw_grow(tw_block *block, int64_t bytes, int64_t kept_bytes); /* returns 0 if there is no memory */

/* state.c. A call that has state goes between tw_lend_state and tw_return_state. */
TW_INTERNAL void tw_lend_state(tw_run *run, tw_state_tensor *state, int64_t count);
TW_INTERNAL void tw_return_state(tw_run *run, int commits);
TW_INTERNAL int tw_preserve(tw_run *run, int64_t block, int64_t start, int64_t bytes); /* 0 if there is no memory */

/* runtime.c: the memory of results. Any thread may call these at any time. */
TW_INTERNAL void *tw_allocate_result(int64_t bytes);
TW_INTERNAL int tw_drop_result(void *data);  /* returns whether its memory is kept as a spare */
TW_INTERNAL void tw_begin_recycling(void);   /* spares are kept until each call of this is matched... */
TW_INTERNAL void tw_end_recycling(void);     /* ...by a call of this */
TW_INTERNAL int64_t tw_spare_result_bytes(void);
TW_INTERNAL void tw_free_expired_results(void); /* those that have been spare for TW_SPARE_NANOSECONDS */
TW_INTERNAL void tw_free_spare_results(void);   /* all of them */

/* platform.c */
typedef struct tw_signal tw_signal;
typedef struct tw_thread tw_thread;
typedef struct {
    uint64_t bits[TW_MAX_CORES / 64];
} tw_core_set;

TW_INTERNAL void *tw_allocate(int64_t bytes);
TW_INTERNAL void tw_free(void *memory);
TW_INTERNAL void tw_free_to_system(void *memory, int64_t bytes); /* rather than to the C library's heap */
TW_INTERNAL void *tw_open_to_read(const char *utf8_path); /* a FILE */
TW_INTERNAL int64_t tw_now(void);
TW_INTERNAL uint64_t tw_new_seed(void); /* which differs from call to call and from process to process */
TW_INTERNAL int tw_usable_cores(void);
TW_INTERNAL int64_t tw_cache_bytes(int level); /* of a core's first or second data cache, or 0 if unknown */
TW_INTERNAL int tw_processor_level(void);      /* of x86-64, from 1 to 4; any other processor has level 1 */
enum {
    TW_AVX512_VNNI = 1,
    TW_AVX_VNNI = 2,
    TW_AVX512_BF16 = 4,
    TW_ARM_DOT = 8,
    TW_AMX_INT8 = 16,
    TW_AMX_BF16 = 32,
    TW_ARM_I8MM = 64,
    TW_ARM_BF16 = 128
};
/* Those of the `wanted` extensions that this process may use. For AMX, it asks the system's permission. */
TW_INTERNAL int tw_processor_extensions(int wanted);
TW_INTERNAL void tw_evict(const char *memory, int64_t bytes); /* from every cache of every core */
TW_INTERNAL int tw_get_affinity(tw_core_set *cores);          /* of this thread. Both return 0 if they cannot. */
TW_INTERNAL int tw_set_affinity(const tw_core_set *cores);
TW_INTERNAL int tw_first_sibling(int core); /* among the hardware threads of one physical core */
TW_INTERNAL tw_thread *tw_thread_start(void (*function)(void *), void *argument);
TW_INTERNAL void tw_thread_join(tw_thread *thread);
TW_INTERNAL void tw_pause(void);
TW_INTERNAL void tw_yield(void);
TW_INTERNAL void tw_sleep(int64_t nanoseconds);
TW_INTERNAL int tw_fork_count(void);
TW_INTERNAL tw_signal *tw_signal_create(void);
TW_INTERNAL void tw_signal_destroy(tw_signal *signal);
TW_INTERNAL void tw_signal_wait(tw_signal *signal, int (*ready)(void *), void *argument);
TW_INTERNAL void tw_signal_raise(tw_signal *signal);

/* pool.c. With `parallel_for`, a pool has no threads of its own, and only shares out the tasks. */
TW_INTERNAL int tw_allowed_cores(int cores[TW_MAX_CORES]);
TW_INTERNAL tw_pool *tw_pool_create(int threads, const int *cores, int core_count, tw_parallel_for *parallel_for,
                                    void *context);
TW_INTERNAL void tw_pool_destroy(tw_pool *pool);
TW_INTERNAL int tw_pool_threads(const tw_pool *pool);
TW_INTERNAL int tw_pool_is_pinned(const tw_pool *pool);
TW_INTERNAL int tw_pool_pin_caller(const tw_pool *pool, int holds_pool);
TW_INTERNAL int tw_pool_acquire(tw_pool *pool);
TW_INTERNAL void tw_pool_release(tw_pool *pool);
TW_INTERNAL void tw_pool_run(tw_pool *pool, tw_kernel *kernel, const int64_t *arguments, int64_t tasks, char *scratch,
                             int64_t scratch_stride, tw_run *run);

#endif
