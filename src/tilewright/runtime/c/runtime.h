/* What compiled models need at run time: memory, threads and a way to report failure. */
#ifndef TILEWRIGHT_RUNTIME_H
#define TILEWRIGHT_RUNTIME_H

#include <stdint.h>

enum { TW_MAX_RANK = 32, TW_MAX_DETAILS = 6, TW_ALIGNMENT = 64 };

/* A positive failure is the number of one of the model's messages. */
enum { TW_OK = 0, TW_OUT_OF_MEMORY = -1, TW_INTERRUPTED = -2, TW_WRONG_OUTPUT = -3 };

typedef struct tw_pool tw_pool;
typedef struct tw_run tw_run;

typedef struct {
    void *data;
    int64_t bytes;
} tw_block;

/* A dense row-major array. An output whose data is null gets memory from tw_allocate, which its caller then owns. */
typedef struct {
    void *data;
    int64_t bytes;
    int64_t shape[TW_MAX_RANK];
} tw_tensor;

typedef struct {
    int64_t nanoseconds, flops, traffic_bytes;
} tw_tally;

/* Runs the tasks from `begin` up to `end`. */
typedef void tw_kernel(const int64_t *arguments, int64_t begin, int64_t end, void *scratch, tw_run *run);

typedef void tw_entry(tw_run *run, const void *weights, const tw_tensor *inputs, tw_tensor *outputs);

/* The state of one call, kept between calls for its memory. Generated code knows the fields up to `blocks`. */
struct tw_run {
    int64_t failure;
    int64_t site; /* the step of the model that failed */
    int64_t details[TW_MAX_DETAILS];
    tw_block *blocks;

    int64_t block_count;
    tw_block scratch;
    tw_pool *pool;
    int holds_pool;
    tw_tally *tallies;                           /* if set, one for each site */
    int (*interrupted)(void *context);           /* if set, asked now and then during a loop */
    int (*host)(int64_t call, int64_t *frame);   /* for work on text */
    void *context;
    int64_t next_poll;
};

tw_pool *tw_pool_create(int threads);
tw_run *tw_run_create(int64_t block_count);
void tw_run_destroy(tw_run *run);
int64_t tw_call(tw_entry *entry, tw_run *run, const void *weights, const tw_tensor *inputs, tw_tensor *outputs);

/* Called by generated code. Each returns the run's failure. */
int64_t tw_launch(tw_run *run, int64_t site, tw_kernel *kernel, const int64_t *arguments, int64_t tasks,
                  int64_t scratch_bytes, int64_t flops, int64_t traffic_bytes);
int64_t tw_reserve(tw_run *run, int64_t site, int64_t block, int64_t bytes, int64_t kept_bytes);
int64_t tw_reserve_output(tw_run *run, int64_t site, tw_tensor *output, int64_t bytes);
int64_t tw_poll(tw_run *run, int64_t site);
int64_t tw_call_host(tw_run *run, int64_t site, int64_t call, int64_t *frame);

/* pool.c */
int tw_pool_threads(const tw_pool *pool);
int tw_pool_acquire(tw_pool *pool);
void tw_pool_release(tw_pool *pool);
void tw_pool_run(tw_pool *pool, tw_kernel *kernel, const int64_t *arguments, int64_t tasks, char *scratch,
                 int64_t scratch_stride, tw_run *run);

/* platform.c */
typedef struct tw_signal tw_signal;
void *tw_allocate(int64_t bytes);
void tw_free(void *memory);
int64_t tw_now(void);
int tw_usable_cores(void);
int64_t tw_cache_bytes(int level);
void tw_evict(const char *memory, int64_t bytes);
int tw_start_thread(void *(*function)(void *), void *argument);
void tw_pause(void);
void tw_yield(void);
int tw_fork_count(void);
tw_signal *tw_signal_create(void);
void tw_signal_wait(tw_signal *signal, int (*ready)(void *), void *argument);
void tw_signal_raise(tw_signal *signal);

#endif
