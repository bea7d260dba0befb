/* One call of a model: its memory, its results, its kernel launches and its failures. */
#include "runtime.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* Asking whether to stop may mean waiting for Python's lock. The longer that takes, the less often it is done. */
enum { POLL_NANOSECONDS = 50 * 1000 * 1000, MAX_POLL_NANOSECONDS = 500 * 1000 * 1000, POLL_COST_RATIO = 50 };

/* The clock is read only after this many operations and bytes. A kernel counts for some whatever it claims. */
enum { WORK_BETWEEN_CLOCKS = 1 << 20, MIN_KERNEL_WORK = WORK_BETWEEN_CLOCKS / 16 };

/* A run is oversized if it holds this many times what its last call needed, and this many bytes besides. */
enum { OVERSIZE_RATIO = 4, OVERSIZE_BYTES = 1 << 20 };

static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

static int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

/* Results
 *
 * The C library maps a large block anew each time, and the page faults of filling it can take longer than the model.
 * So the block of a result that its owner drops becomes a *spare*, which a later result of about that size takes.
 *
 * The spares belong to no model, as a result may outlive its own. They lie in slots that need no lock: a thread owns a
 * slot from when it marks it busy. A fork at that moment costs the child the use of that slot, and nothing worse. */

enum { MAX_SPARES = 128, MAX_SPARE_BYTES = 256 << 20 };

/* A spare serves a result that is up to this many times smaller. */
enum { MAX_SPARE_RATIO = 2 };

/* A new block has room for a result that is larger by one part in this many, as sizes often grow from call to call. */
enum { HEADROOM_DIVISOR = 8 };

/* A block starts with its capacity, which is its size in bytes with this header. The result's data follows. */
enum { RESULT_HEADER_BYTES = 2 * TW_ALIGNMENT };

enum { SLOT_EMPTY = 0, SLOT_BUSY = -1 };

typedef struct {
    _Atomic int64_t capacity; /* of the block, or else SLOT_EMPTY or SLOT_BUSY */
    _Atomic int64_t dropped_at;
    char *block;
} spare_slot;

static spare_slot spare_slots[MAX_SPARES];
static _Atomic int64_t spare_bytes; /* a block counts from before it enters a slot until after it leaves */
static atomic_int recycling_users;

/* Returns null if the slot no longer holds a block of this capacity. */
static char *take_from_slot(spare_slot *slot, int64_t capacity) {
    if (capacity <= 0 || !atomic_compare_exchange_strong(&slot->capacity, &capacity, SLOT_BUSY)) return 0;
    char *block = slot->block;
    slot->capacity = SLOT_EMPTY;
    spare_bytes -= capacity;
    return block;
}

static void free_slot(spare_slot *slot) {
    int64_t capacity = slot->capacity;
    char *block = take_from_slot(slot, capacity);
    if (block) tw_free_to_system(block, capacity);
}

static void free_spares_dropped_by(int64_t time) {
    for (spare_slot *slot = spare_slots; slot < spare_slots + MAX_SPARES; slot++)
        if (slot->capacity > 0 && slot->dropped_at <= time) free_slot(slot);
}

/* Returns whether there was one. */
static int free_oldest_spare(void) {
    spare_slot *oldest = 0;
    for (spare_slot *slot = spare_slots; slot < spare_slots + MAX_SPARES; slot++)
        if (slot->capacity > 0 && (!oldest || slot->dropped_at < oldest->dropped_at)) oldest = slot;
    if (oldest) free_slot(oldest);
    return oldest != 0;
}

/* The smallest spare that suits a block of this size, or null. */
static char *take_spare(int64_t bytes) {
    for (;;) {
        spare_slot *best = 0;
        int64_t best_capacity = MAX_SPARE_RATIO * bytes + 1;
        for (spare_slot *slot = spare_slots; slot < spare_slots + MAX_SPARES; slot++) {
            int64_t capacity = slot->capacity;
            if (capacity < bytes || capacity >= best_capacity) continue;
            best = slot;
            best_capacity = capacity;
        }
        if (!best) return 0;
        char *block = take_from_slot(best, best_capacity);
        if (block) return block; /* or else another thread was first */
    }
}

/* Makes a block a spare, if there is a slot for it and it stays within the bound. */
static int keep_spare(char *block, int64_t capacity) {
    if (atomic_fetch_add(&spare_bytes, capacity) + capacity <= MAX_SPARE_BYTES) {
        for (spare_slot *slot = spare_slots; slot < spare_slots + MAX_SPARES; slot++) {
            int64_t empty = SLOT_EMPTY;
            if (slot->capacity || !atomic_compare_exchange_strong(&slot->capacity, &empty, SLOT_BUSY)) continue;
            slot->block = block;
            slot->dropped_at = tw_now();
            slot->capacity = capacity;
            return 1;
        }
    }
    spare_bytes -= capacity;
    return 0;
}

static int is_recyclable(int64_t capacity) { return TW_MIN_RECYCLED_BYTES <= capacity && capacity <= MAX_SPARE_BYTES; }

/* Spares must never be why a call runs out of memory. */
static void *allocate_or_reclaim(int64_t bytes) {
    void *memory = tw_allocate(bytes);
    if (memory || !spare_bytes) return memory;
    tw_free_spare_results();
    return tw_allocate(bytes);
}

void *tw_allocate_result(int64_t bytes) {
    if (bytes < 0 || bytes > INT64_MAX - RESULT_HEADER_BYTES) return 0;
    int64_t capacity = RESULT_HEADER_BYTES + bytes;
    if (is_recyclable(capacity)) {
        char *spare = take_spare(capacity);
        if (spare) return spare + RESULT_HEADER_BYTES;
        capacity = smaller(capacity + capacity / HEADROOM_DIVISOR, MAX_SPARE_BYTES);
    }
    char *block = allocate_or_reclaim(capacity);
    if (!block) return 0;
    *(int64_t *)block = capacity;
    return block + RESULT_HEADER_BYTES;
}

int tw_drop_result(void *data) {
    if (!data) return 0;
    char *block = (char *)data - RESULT_HEADER_BYTES;
    int64_t capacity = *(int64_t *)block;
    int is_kept = 0;
    if (is_recyclable(capacity) && recycling_users) {
        do is_kept = keep_spare(block, capacity);
        while (!is_kept && free_oldest_spare());
    }
    if (!is_kept) tw_free(block);
    else if (!recycling_users) tw_free_spare_results(); /* the last user has just left, and may have missed this one */
    return is_kept;
}

void tw_begin_recycling(void) { recycling_users++; }

void tw_end_recycling(void) {
    if (--recycling_users == 0) tw_free_spare_results();
}

int64_t tw_spare_result_bytes(void) { return spare_bytes; }

void tw_free_expired_results(void) {
    if (spare_bytes) free_spares_dropped_by(tw_now() - TW_SPARE_NANOSECONDS);
}

void tw_free_spare_results(void) { free_spares_dropped_by(INT64_MAX); }

/* Calls */

static int64_t fail(tw_run *run, int64_t site, int64_t failure, int64_t detail) {
    run->site = site;
    run->details[0] = detail;
    return run->failure = failure;
}

/* A block that keeps its contents grows by doubling, so that appending to it stays linear. */
int tw_grow(tw_block *block, int64_t bytes, int64_t kept_bytes) {
    if (block->data && bytes <= block->bytes) return 1;
    if (!kept_bytes) {
        tw_free(block->data);
        *block = (tw_block){0};
    } else if (bytes < 2 * block->bytes) {
        bytes = 2 * block->bytes;
    }
    void *data = allocate_or_reclaim(bytes);
    if (!data) return 0;
    if (kept_bytes) memcpy(data, block->data, (size_t)kept_bytes);
    tw_free(block->data);
    *block = (tw_block){data, bytes};
    return 1;
}

static int64_t reserve(tw_run *run, int64_t site, int64_t block, int64_t bytes, int64_t kept_bytes) {
    if (!tw_grow(&run->blocks[block], bytes, kept_bytes)) return fail(run, site, TW_OUT_OF_MEMORY, bytes);
    run->needed[block] = larger(run->needed[block], bytes);
    return TW_OK;
}

static int64_t reserve_output(tw_run *run, int64_t site, tw_tensor *output, int64_t bytes) {
    if (output->data) return output->bytes == bytes ? TW_OK : fail(run, site, TW_WRONG_OUTPUT, bytes);
    output->data = tw_allocate_result(bytes);
    output->bytes = bytes;
    return output->data ? TW_OK : fail(run, site, TW_OUT_OF_MEMORY, bytes);
}

static int64_t poll_for_interrupt(tw_run *run, int64_t site) {
    if (!run->interrupted) return TW_OK;
    int64_t before = tw_now();
    run->unpolled_work = 0;
    if (!run->next_poll) run->next_poll = before + POLL_NANOSECONDS;
    if (before < run->next_poll) return TW_OK;
    if (run->interrupted(run->context)) return fail(run, site, TW_INTERRUPTED, 0);
    int64_t after = tw_now();
    int64_t interval = larger(POLL_NANOSECONDS, POLL_COST_RATIO * (after - before));
    run->next_poll = after + smaller(interval, MAX_POLL_NANOSECONDS);
    return TW_OK;
}

static int64_t poll_before_kernel(tw_run *run, int64_t site, int64_t flops, int64_t traffic_bytes) {
    if (!run->interrupted) return TW_OK;
    run->unpolled_work += smaller(larger(larger(flops, traffic_bytes), MIN_KERNEL_WORK), WORK_BETWEEN_CLOCKS);
    return run->unpolled_work < WORK_BETWEEN_CLOCKS ? TW_OK : poll_for_interrupt(run, site);
}

static int64_t launch(tw_run *run, int64_t site, tw_kernel *kernel, const int64_t *arguments, int64_t tasks,
                      int64_t scratch_bytes, int64_t flops, int64_t traffic_bytes) {
    if (tasks <= 0) return TW_OK;
    if (poll_before_kernel(run, site, flops, traffic_bytes)) return run->failure;
    int64_t start = run->tallies ? tw_now() : 0;
    /* While another call holds the pool, this one works alone rather than wait. */
    if (tasks > 1 && run->pool && !run->holds_pool) run->holds_pool = tw_pool_acquire(run->pool);
    int threads = tasks > 1 && run->holds_pool ? tw_pool_threads(run->pool) : 1;
    if (scratch_bytes > INT64_MAX / threads || !tw_grow(&run->scratch, scratch_bytes * threads, 0))
        return fail(run, site, TW_OUT_OF_MEMORY, scratch_bytes);
    run->needed[run->block_count] = larger(run->needed[run->block_count], scratch_bytes * threads);
    if (threads > 1) {
        /* A fixed share keeps each thread's scratch in its own cache from one kernel to the next. */
        int64_t share = run->scratch.bytes / threads / TW_ALIGNMENT * TW_ALIGNMENT;
        tw_pool_run(run->pool, kernel, arguments, tasks, run->scratch.data, share, run);
    } else {
        kernel(arguments, 0, tasks, run->scratch.data, run);
    }
    if (run->tallies) {
        run->tallies[site].nanoseconds += tw_now() - start;
        run->tallies[site].flops += flops;
        run->tallies[site].traffic_bytes += traffic_bytes;
    }
    if (run->failure) run->site = site;
    return run->failure;
}

static int64_t call_host(tw_run *run, int64_t site, int64_t call, int64_t *frame) {
    return run->host && !run->host(run->context, call, frame) ? TW_OK : fail(run, site, TW_INTERRUPTED, 0);
}

static int64_t preserve(tw_run *run, int64_t site, int64_t block, const int64_t *starts, int64_t count, int64_t bytes) {
    for (int64_t n = 0; bytes > 0 && n < count; n++)
        if (starts[n] >= 0 && !tw_preserve(run, block, starts[n], bytes))
            return fail(run, site, TW_OUT_OF_MEMORY, run->journal_bytes + bytes);
    return TW_OK;
}

tw_run *tw_run_create(int64_t block_count) {
    static const tw_services services = {launch, reserve, reserve_output, poll_for_interrupt, call_host, preserve};
    size_t count = (size_t)block_count;
    tw_run *run = calloc(1, sizeof(tw_run) + count * sizeof(tw_block) + (count + 1) * sizeof(int64_t));
    if (run) {
        run->blocks = (tw_block *)(run + 1);
        run->needed = (int64_t *)(run->blocks + count);
        run->services = &services;
        run->block_count = block_count;
    }
    return run;
}

void tw_run_destroy(tw_run *run) {
    for (int64_t block = 0; block < run->block_count; block++)
        tw_free_to_system(run->blocks[block].data, run->blocks[block].bytes);
    tw_free_to_system(run->scratch.data, run->scratch.bytes);
    tw_free_to_system(run->journal.data, run->journal.bytes);
    free(run);
}

int tw_run_is_oversized(const tw_run *run) {
    int64_t held = run->scratch.bytes + run->journal.bytes;
    int64_t needed = run->needed[run->block_count] + run->journal_bytes;
    for (int64_t block = 0; block < run->block_count; block++) {
        held += run->blocks[block].bytes;
        needed += run->needed[block];
    }
    return held > OVERSIZE_RATIO * needed + OVERSIZE_BYTES;
}

int64_t tw_call(tw_entry *entry, tw_run *run, const void *weights, const tw_tensor *inputs, tw_tensor *outputs) {
    run->failure = TW_OK;
    run->next_poll = run->unpolled_work = 0;
    memset(run->needed, 0, (size_t)(run->block_count + 1) * sizeof(int64_t));
    tw_core_set before; /* the caller is pinned only for as long as it works for the model */
    int is_pinned = run->pool && tw_pool_is_pinned(run->pool) && tw_get_affinity(&before);
    if (is_pinned) is_pinned = tw_pool_pin_caller(run->pool, run->holds_pool = tw_pool_acquire(run->pool));
    entry(run, weights, inputs, outputs);
    if (is_pinned) tw_set_affinity(&before);
    if (run->holds_pool) tw_pool_release(run->pool);
    run->holds_pool = 0;
    return run->failure;
}

/* Each step is invertible, so damage to any one word always shows. Four chains keep it at the speed of memory. */
uint64_t tw_checksum(const void *memory, int64_t bytes) {
    enum { CHAINS = 4 };
    const uint64_t odd = 0x9e3779b97f4a7c15;
    uint64_t chains[CHAINS] = {1, 2, 3, 4}, words[CHAINS], sum = (uint64_t)bytes;
    for (int64_t at = 0; at < bytes; at += (int64_t)sizeof words) {
        if (bytes - at >= (int64_t)sizeof words) memcpy(words, (const char *)memory + at, sizeof words);
        else memcpy(memset(words, 0, sizeof words), (const char *)memory + at, (size_t)(bytes - at));
        for (int n = 0; n < CHAINS; n++) {
            uint64_t mixed = (chains[n] ^ words[n]) * odd;
            chains[n] = mixed ^ mixed >> 29;
        }
    }
    for (int n = 0; n < CHAINS; n++) sum = (sum ^ chains[n]) * odd;
    return sum;
}
