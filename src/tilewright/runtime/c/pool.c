/* A pool of threads that spin briefly between kernels, then sleep.
 *
 * Each thread starts on its own share of the tasks, so that the same rows stay on the same core from kernel to kernel,
 * and then takes what is left from the far end of the others' shares. A kernel ends when its tasks are done, not when
 * every thread has reported, so a thread that is asleep or descheduled holds nothing up.
 */
#include "runtime.h"

#include <stdatomic.h>
#include <string.h>

enum { CHUNKS_PER_THREAD = 64, CLAIMS_PER_REMAINDER = 4 };
enum { YIELD_NANOSECONDS = 20 * 1000, SLEEP_NANOSECONDS = 1000 * 1000 };

typedef struct {
    _Alignas(2 * TW_ALIGNMENT) _Atomic uint64_t share; /* the chunks left: from the low half up to the high half */
    tw_pool *pool;
    tw_thread *thread;
    int number, core;
    unsigned seen; /* the last kernel that this thread looked at */
} member;

struct tw_pool {
    int threads;
    int is_pinned;
    tw_core_set cores;
    tw_parallel_for *parallel_for;
    void *context;
    /* A forked child has the pool's memory but none of its threads, not even the one that may have held it. So these
     * say in which generation of forks the threads were started and the pool is held, or 0 for none. */
    int started_in;
    atomic_int held_in;
    tw_signal *wake;

    /* The kernel being run. A thread reads it only after claiming a chunk, which keeps it from changing. */
    _Alignas(TW_ALIGNMENT) atomic_uint epoch;
    atomic_int sleepers, is_closing;
    tw_kernel *kernel;
    const int64_t *arguments;
    int64_t tasks, chunk;
    char *scratch;
    int64_t scratch_stride;
    tw_run *run;

    _Alignas(TW_ALIGNMENT) _Atomic int64_t unfinished;
    member members[];
};

/* The cores that this thread may use, in the order to take them: one thread of each physical core first. */
int tw_allowed_cores(int cores[TW_MAX_CORES]) {
    tw_core_set allowed;
    int count = 0;
    for (int round = tw_get_affinity(&allowed) ? 0 : 2; round < 2; round++)
        for (int core = 0; core < TW_MAX_CORES; core++)
            if (allowed.bits[core / 64] >> core % 64 & 1 && (tw_first_sibling(core) != core) == round)
                cores[count++] = core;
    return count;
}

static void add_core(tw_core_set *cores, int core) { cores->bits[core / 64] |= (uint64_t)1 << core % 64; }

static int pin_to(int core) {
    tw_core_set cores = {{0}};
    add_core(&cores, core);
    return tw_set_affinity(&cores);
}

tw_pool *tw_pool_create(int threads, const int *cores, int core_count, tw_parallel_for *parallel_for, void *context) {
    size_t bytes = sizeof(tw_pool) + (size_t)threads * sizeof(member);
    tw_pool *pool = tw_allocate((int64_t)bytes);
    if (!pool) return 0;
    memset(pool, 0, bytes);
    pool->threads = threads;
    pool->is_pinned = core_count > 0;
    pool->parallel_for = parallel_for;
    pool->context = context;
    for (int n = 0; n < core_count; n++) add_core(&pool->cores, cores[n]);
    for (int n = 0; n < threads; n++)
        pool->members[n] = (member){.pool = pool, .number = n, .core = core_count ? cores[n % core_count] : -1};
    return pool;
}

void tw_pool_destroy(tw_pool *pool) {
    if (pool->wake && pool->started_in == tw_fork_count() + 1) {
        atomic_store(&pool->is_closing, 1);
        atomic_fetch_add(&pool->epoch, 1);
        tw_signal_raise(pool->wake);
        for (int number = 1; number < pool->threads; number++)
            if (pool->members[number].thread) tw_thread_join(pool->members[number].thread);
        tw_signal_destroy(pool->wake);
    }
    tw_free(pool);
}

int tw_pool_threads(const tw_pool *pool) { return pool->threads; }

int tw_pool_is_pinned(const tw_pool *pool) { return pool->is_pinned; }

/* The caller that holds the pool is its first thread. Any other works alone, on whichever of the cores is free. */
int tw_pool_pin_caller(const tw_pool *pool, int holds_pool) {
    return holds_pool ? pin_to(pool->members[0].core) : tw_set_affinity(&pool->cores);
}

/* Takes some of the chunks left in a share: many while there are many, as each claim costs time, and then fewer, so
 * that the threads finish together. Returns how many it took, and sets `first`. */
static int64_t claim(member *owner, int from_front, int64_t *first) {
    uint64_t share = atomic_load(&owner->share);
    for (;;) {
        uint32_t front = (uint32_t)share, back = (uint32_t)(share >> 32);
        if (front >= back) return 0;
        uint64_t count = (back - front - 1) / CLAIMS_PER_REMAINDER + 1;
        if (atomic_compare_exchange_weak(&owner->share, &share, from_front ? share + count : share - (count << 32))) {
            *first = from_front ? front : back - (int64_t)count;
            return (int64_t)count;
        }
    }
}

static void work(void *argument, int number) {
    tw_pool *pool = argument;
    int64_t finished = 0;
    for (int step = 0; step < pool->threads; step++) {
        member *owner = &pool->members[(number + step) % pool->threads];
        for (int64_t first, count; (count = claim(owner, step == 0, &first)); finished += count) {
            int64_t begin = first * pool->chunk, end = begin + count * pool->chunk;
            pool->kernel(pool->arguments, begin, end < pool->tasks ? end : pool->tasks,
                         pool->scratch + number * pool->scratch_stride, pool->run);
        }
    }
    if (finished) atomic_fetch_sub(&pool->unfinished, finished);
}

/* Spins until `ready`, giving way to other threads once that takes a while. Returns 0 if it takes too long. */
static int spin(int (*ready)(void *), void *argument) {
    for (int64_t start = 0;;) {
        for (int turn = 0; turn < 32; turn++) {
            if (ready(argument)) return 1;
            tw_pause();
        }
        int64_t now = tw_now();
        if (!start) start = now;
        if (now - start > SLEEP_NANOSECONDS) return 0;
        if (now - start > YIELD_NANOSECONDS) tw_yield();
    }
}

static int has_news(void *argument) {
    member *self = argument;
    return atomic_load(&self->pool->epoch) != self->seen;
}

static int is_finished(void *argument) { return !atomic_load(&((tw_pool *)argument)->unfinished); }

static void serve(void *argument) {
    member *self = argument;
    tw_pool *pool = self->pool;
    if (pool->is_pinned) pin_to(self->core);
    for (;;) {
        if (!spin(has_news, self)) {
            atomic_fetch_add(&pool->sleepers, 1);
            tw_signal_wait(pool->wake, has_news, self);
            atomic_fetch_sub(&pool->sleepers, 1);
        }
        self->seen = atomic_load(&pool->epoch);
        if (atomic_load(&pool->is_closing)) return;
        work(pool, self->number);
    }
}

int tw_pool_acquire(tw_pool *pool) {
    int generation = tw_fork_count() + 1;
    if (atomic_exchange(&pool->held_in, generation) == generation) return 0;
    if (pool->started_in == generation) return 1;
    if (pool->parallel_for && pool->started_in) return 0; /* for good: nothing here can start another's threads again */
    pool->started_in = generation;
    pool->sleepers = 0;
    pool->wake = pool->parallel_for ? 0 : tw_signal_create();
    for (int number = 0; number < pool->threads; number++) {
        atomic_store(&pool->members[number].share, 0);
        pool->members[number].seen = pool->epoch;
    }
    /* If a thread cannot start, the others take its share. */
    for (int number = 1; pool->wake && number < pool->threads; number++)
        pool->members[number].thread = tw_thread_start(serve, &pool->members[number]);
    return 1;
}

void tw_pool_release(tw_pool *pool) { atomic_store(&pool->held_in, 0); }

void tw_pool_run(tw_pool *pool, tw_kernel *kernel, const int64_t *arguments, int64_t tasks, char *scratch,
                 int64_t scratch_stride, tw_run *run) {
    int64_t threads = pool->threads;
    int64_t chunk = (tasks - 1) / (threads * CHUNKS_PER_THREAD) + 1, chunks = (tasks - 1) / chunk + 1;
    pool->kernel = kernel;
    pool->arguments = arguments;
    pool->tasks = tasks;
    pool->chunk = chunk;
    pool->scratch = scratch;
    pool->scratch_stride = scratch_stride;
    pool->run = run;
    atomic_store_explicit(&pool->unfinished, chunks, memory_order_relaxed);
    for (int64_t number = 0; number < threads; number++) {
        uint64_t front = (uint64_t)((chunks * number + threads - 1) / threads);
        uint64_t back = (uint64_t)((chunks * (number + 1) + threads - 1) / threads);
        atomic_store_explicit(&pool->members[number].share, back << 32 | front, memory_order_release);
    }
    if (pool->parallel_for) {
        pool->parallel_for(pool->context, pool->threads, work, pool);
    } else {
        atomic_fetch_add(&pool->epoch, 1);
        if (atomic_load(&pool->sleepers)) tw_signal_raise(pool->wake);
    }
    work(pool, 0);
    while (!spin(is_finished, pool)) tw_yield();
}
