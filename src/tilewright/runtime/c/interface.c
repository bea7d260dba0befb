/* The life of an exported model: its weights, its threads and its calls. Nothing here aborts or prints. */
#include "interface.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef _OPENMP
#include <omp.h>
#endif

enum { MAX_IDLE_SESSIONS = 64 };

/* A session is spare if it is idle and another would be taken first, or if it is far larger than its last call needed.
 * It is freed by the first call to end after TW_SPARE_NANOSECONDS. All are freed sooner if one stays spare for a number
 * of calls. That number grows each time, so a load that keeps needing the memory soon stops paying to allocate it. */
enum { FIRST_SPARE_CALLS = 16, SPARE_CALLS_GROWTH = 4 };

typedef struct {
    int64_t nanoseconds, calls;
} moment;

/* The memory for one call at a time. */
typedef struct {
    tw_run *run;
    moment oversized_since;   /* zero if it is not */
    uint64_t random_state[2]; /* the model's seed, and the number of this run */
    tw_tensor tensors[];      /* the inputs, the random state if the model draws, and then the outputs */
} session;

/* A place for an idle session. When it was filled is kept here, where any thread may read it without the session. */
typedef struct {
    _Atomic(session *) call;
    _Atomic int64_t nanoseconds, calls;
} idle_slot;

struct tw_model {
    const tw_description *description;
    const void *weights;
    void *own_weights;
    tw_pool *pool;
    idle_slot idle[MAX_IDLE_SESSIONS]; /* calls take from the first that is full, and fill the first that is empty */
    atomic_int session_count;
    _Atomic int64_t calls; /* that ended while some session could be spare */
    _Atomic int64_t spare_calls;
    _Atomic uint64_t seed, runs;
    int is_seeded;        /* by the user, so that a forked child keeps the seed */
    atomic_int seeded_in; /* the generation of forks that the seed belongs to */
};

struct tw_state {
    const tw_description *description;
    atomic_int is_in_use;
    tw_state_tensor tensors[];
};

/* Threads */

#ifdef _OPENMP
static void with_openmp(void *context, int count, void (*task)(void *, int), void *argument) {
    (void)context;
#pragma omp parallel num_threads(count)
    task(argument, omp_get_thread_num()); /* a smaller team is fine, as each task takes what the others leave */
}
#else
static tw_parallel_for *const with_openmp = 0;
#endif

static int available_threads(tw_threading threading) {
#ifdef _OPENMP
    if (threading == TW_OPENMP) return omp_get_max_threads(); /* OMP_PROC_BIND leaves the caller a mask of one core */
#endif
    return (void)threading, tw_usable_cores();
}

/* A whole number from the environment: 0 if it is unset, and -1 if it is anything else or too large. */
static int setting(const char *name, int most) {
    const char *text = getenv(name);
    if (!text || !text[strspn(text, " \t\r\n")]) return 0;
    char *end;
    long number = strtol(text, &end, 10);
    return end == text || end[strspn(end, " \t\r\n")] || number < (most > 1) || number > most ? -1 : (int)number;
}

static tw_status check_cores(const tw_options *options, const int *allowed, int allowed_count, tw_error *error) {
    if (options->core_count < 0 || options->core_count > TW_MAX_CORES || !options->cores != !options->core_count)
        return tw_fail(error, TW_BAD_ARGUMENT, "cores must point to core_count numbers, and that is %d",
                       options->core_count);
    if (options->cores && options->threading != TW_THREAD_POOL)
        return tw_fail(error, TW_BAD_ARGUMENT, "cores is for the model's own pool: pin other threads yourself");
    for (int n = 0; n < options->core_count; n++) {
        int at = 0;
        while (at < allowed_count && allowed[at] != options->cores[n]) at++;
        if (at == allowed_count)
            return tw_fail(error, TW_BAD_ARGUMENT, "this thread may not be pinned to core %d", options->cores[n]);
    }
    return TW_SUCCESS;
}

static tw_status make_pool(tw_model *model, const tw_options *options, tw_error *error) {
    int allowed[TW_MAX_CORES], allowed_count = tw_allowed_cores(allowed);
    tw_status status = check_cores(options, allowed, allowed_count, error);
    if (status) return status;
    if (options->threads < 0 || options->threads > TW_MAX_CORES)
        return tw_fail(error, TW_BAD_ARGUMENT, "threads must be from 0 to %d, not %d", TW_MAX_CORES, options->threads);
    int threads = options->threads ? options->threads : options->core_count;
    if (!threads && (threads = setting("TILEWRIGHT_NUM_THREADS", TW_MAX_CORES)) < 0)
        return tw_fail(error, TW_BAD_ARGUMENT, "TILEWRIGHT_NUM_THREADS must be a whole number from 1 to %d",
                       TW_MAX_CORES);
    if (!threads && (threads = available_threads(options->threading)) > model->description->threads)
        threads = model->description->threads;

    int binds = setting("TILEWRIGHT_BIND_THREADS", 1);
    if (binds < 0) return tw_fail(error, TW_BAD_ARGUMENT, "TILEWRIGHT_BIND_THREADS must be 0 or 1");
    const int *cores = options->cores;
    int core_count = options->core_count;
    if (binds && !cores && options->threading == TW_THREAD_POOL)
        cores = allowed, core_count = threads < allowed_count ? threads : allowed_count;

    tw_parallel_for *parallel_for = options->threading == TW_OPENMP ? with_openmp : options->parallel_for;
    if (options->threading == TW_OPENMP && !parallel_for)
        return tw_fail(error, TW_BAD_ARGUMENT, "this library was built without OpenMP");
    if ((unsigned)options->threading > TW_PARALLEL_FOR)
        return tw_fail(error, TW_BAD_ARGUMENT, "threading has the unknown value %d", (int)options->threading);
    if ((options->threading == TW_PARALLEL_FOR) != (options->parallel_for != 0))
        return tw_fail(error, TW_BAD_ARGUMENT, "parallel_for must be set exactly when threading is TW_PARALLEL_FOR");
    model->pool = tw_pool_create(threads, cores, core_count, parallel_for, options->context);
    return model->pool ? TW_SUCCESS : tw_fail(error, TW_NO_MEMORY, "cannot allocate a pool of %d threads", threads);
}

/* Weights */

static tw_status read_weights(tw_model *model, const char *path, tw_error *error) {
    size_t bytes = (size_t)model->description->weight_bytes;
    if (!(model->weights = model->own_weights = tw_allocate((int64_t)bytes)))
        return tw_fail(error, TW_NO_MEMORY, "cannot allocate %llu bytes for the weights", (unsigned long long)bytes);
    FILE *file = tw_open_to_read(path);
    if (!file) return tw_fail(error, TW_BAD_WEIGHTS, "cannot read %.800s: %s", path, strerror(errno));
    int fits = fread(model->own_weights, 1, bytes, file) == bytes && fgetc(file) == EOF;
    int problem = ferror(file) ? errno : 0;
    fclose(file);
    if (problem) return tw_fail(error, TW_BAD_WEIGHTS, "cannot read %.800s: %s", path, strerror(problem));
    return fits ? TW_SUCCESS
                : tw_fail(error, TW_BAD_WEIGHTS, "%.800s is not this model's weights, which take %llu bytes", path,
                          (unsigned long long)bytes);
}

static tw_status find_weights(tw_model *model, const char *path, const tw_options *options, tw_error *error) {
    const tw_description *description = model->description;
    if (!path == !options->weights)
        return tw_fail(error, TW_BAD_ARGUMENT, "give either the path of the weights, or the weights in the options");
    if (path) {
        tw_status status = read_weights(model, path, error);
        if (status) return status;
    } else if ((uintptr_t)(model->weights = options->weights) % TW_ALIGNMENT) {
        return tw_fail(error, TW_BAD_ARGUMENT, "the weights must be aligned to %d bytes", TW_ALIGNMENT);
    } else if (options->weight_bytes != (size_t)description->weight_bytes) {
        return tw_fail(error, TW_BAD_WEIGHTS, "this model's weights take %lld bytes, not %llu",
                       (long long)description->weight_bytes, (unsigned long long)options->weight_bytes);
    }
    if (tw_checksum(model->weights, description->weight_bytes) == description->weight_checksum) return TW_SUCCESS;
    return tw_fail(error, TW_BAD_WEIGHTS, "%.800s is damaged, or from another export",
                   path ? path : "the block of weights");
}

/* Random draws */

static void choose_seed(tw_model *model, const tw_options *options) {
    const tw_description *description = model->description;
    if (!description->draws) return;
    model->is_seeded = options->seed || description->is_seeded;
    model->seed = options->seed ? *options->seed : description->is_seeded ? description->seed : tw_new_seed();
    model->seeded_in = tw_fork_count();
}

/* Threads that race to seed a forked child each set a new seed, and any of those will do. */
static void supply_random_state(tw_model *model, session *call) {
    if (!model->is_seeded && model->seeded_in != tw_fork_count()) {
        model->seed = tw_new_seed();
        model->seeded_in = tw_fork_count();
    }
    call->random_state[0] = model->seed;
    call->random_state[1] = model->runs++;
    call->tensors[model->description->signature.input_count] =
        (tw_tensor){.data = call->random_state, .bytes = sizeof call->random_state, .shape = {2}};
}

/* The model */

tw_status tw_model_create(const tw_description *description, const char *weights_path, const tw_options *options,
                          tw_model **result, tw_error *error) {
    static const tw_options defaults;
    if (!result) return tw_fail(error, TW_BAD_ARGUMENT, "the place for the model's handle is null");
    *result = 0;
    if (tw_processor_level() < description->processor_level ||
        description->processor_extensions & ~tw_processor_extensions(description->processor_extensions))
        return tw_fail(error, TW_BAD_PROCESSOR, "the model is compiled for %s, which this processor lacks",
                       description->target);
    tw_model *model = calloc(1, sizeof *model);
    if (!model) return tw_fail(error, TW_NO_MEMORY, "cannot allocate the model");
    tw_begin_recycling();
    model->description = description;
    model->spare_calls = FIRST_SPARE_CALLS;
    if (!options) options = &defaults;
    choose_seed(model, options);
    tw_status status = make_pool(model, options, error);
    if (!status) status = find_weights(model, weights_path, options, error);
    if (status) tw_model_destroy(model);
    else *result = model;
    return status;
}

static void destroy_session(tw_model *model, session *call) {
    if (!call) return;
    tw_run_destroy(call->run);
    free(call);
    model->session_count--;
}

void tw_model_destroy(tw_model *model) {
    if (!model) return;
    for (int n = 0; n < MAX_IDLE_SESSIONS; n++) destroy_session(model, model->idle[n].call);
    if (model->pool) tw_pool_destroy(model->pool);
    tw_free(model->own_weights);
    free(model);
    tw_end_recycling();
}

/* State */

tw_status tw_state_create(const tw_description *description, tw_state **result, tw_error *error) {
    if (!result) return tw_fail(error, TW_BAD_ARGUMENT, "the place for the state's handle is null");
    *result = calloc(1, sizeof(tw_state) + (size_t)description->state_count * sizeof(tw_state_tensor));
    if (!*result) return tw_fail(error, TW_NO_MEMORY, "cannot allocate the state");
    (*result)->description = description;
    return TW_SUCCESS;
}

void tw_state_destroy(tw_state *state) {
    for (int64_t n = 0; state && n < state->description->state_count; n++)
        tw_free_to_system(state->tensors[n].block.data, state->tensors[n].block.bytes);
    free(state);
}

static tw_status take_state(const tw_description *description, tw_state *state, tw_run *run, tw_error *error) {
    if (!state && !description->state_count) return TW_SUCCESS;
    if (!state) return tw_fail(error, TW_BAD_ARGUMENT, "this model keeps state: create one, and run the model with it");
    if (state->description != description) return tw_fail(error, TW_BAD_ARGUMENT, "the state is another model's");
    if (atomic_exchange(&state->is_in_use, 1))
        return tw_fail(error, TW_BAD_ARGUMENT, "the state is in use: give each thread a state of its own");
    tw_lend_state(run, state->tensors, description->state_count);
    return TW_SUCCESS;
}

/* Calls */

static size_t first_output(const tw_model *model) {
    return model->description->signature.input_count + (size_t)model->description->draws;
}

static session *take_session(tw_model *model) {
    session *call = 0;
    for (int n = 0; n < MAX_IDLE_SESSIONS; n++)
        if ((call = atomic_exchange(&model->idle[n].call, 0))) return call;
    size_t tensor_count = first_output(model) + model->description->signature.output_count;
    call = calloc(1, sizeof *call + tensor_count * sizeof(tw_tensor));
    if (call && (call->run = tw_run_create(model->description->block_count))) {
        call->run->pool = model->pool;
        model->session_count++;
        return call;
    }
    free(call);
    return 0;
}

static void note_filled(idle_slot *slot, moment now) {
    atomic_store_explicit(&slot->nanoseconds, now.nanoseconds, memory_order_relaxed);
    atomic_store_explicit(&slot->calls, now.calls, memory_order_relaxed);
}

static void keep_session(tw_model *model, session *call, moment now) {
    for (idle_slot *slot = model->idle; slot < model->idle + MAX_IDLE_SESSIONS; slot++) {
        if (slot->call) continue;
        note_filled(slot, now);
        session *vacant = 0;
        if (atomic_compare_exchange_strong(&slot->call, &vacant, call)) return;
    }
    destroy_session(model, call);
}

/* Frees the idle sessions that have been spare for too long. That of the call that is ending is not idle yet. */
static void free_spare_sessions(tw_model *model, moment now) {
    int frees_all = 0;
    for (idle_slot *slot = model->idle; slot < model->idle + MAX_IDLE_SESSIONS; slot++) {
        if (!slot->call) continue;
        if (!slot->nanoseconds) note_filled(slot, now);
        frees_all |= now.calls - slot->calls >= model->spare_calls;
        if (now.nanoseconds - slot->nanoseconds >= TW_SPARE_NANOSECONDS)
            destroy_session(model, atomic_exchange(&slot->call, 0));
    }
    if (!frees_all) return;
    model->spare_calls *= SPARE_CALLS_GROWTH;
    for (int n = 0; n < MAX_IDLE_SESSIONS; n++) destroy_session(model, atomic_exchange(&model->idle[n].call, 0));
}

static int has_been_oversized_too_long(tw_model *model, session *call, moment now) {
    if (!call->oversized_since.calls) call->oversized_since = now;
    if (now.calls - call->oversized_since.calls < model->spare_calls)
        return now.nanoseconds - call->oversized_since.nanoseconds >= TW_SPARE_NANOSECONDS;
    model->spare_calls *= SPARE_CALLS_GROWTH;
    return 1;
}

static void return_session(tw_model *model, session *call) {
    tw_free_expired_results();
    int is_oversized = tw_run_is_oversized(call->run);
    if (!is_oversized) call->oversized_since = (moment){0};
    if (!is_oversized && model->session_count == 1) {
        keep_session(model, call, (moment){0}); /* nothing is spare, so the clock is not read */
        return;
    }
    moment now = {tw_now(), ++model->calls};
    free_spare_sessions(model, now);
    if (is_oversized && has_been_oversized_too_long(model, call, now)) destroy_session(model, call);
    else keep_session(model, call, now);
}

static tw_status explain(const tw_description *description, const tw_run *run, tw_error *error) {
    const char *where = description->sites[run->site].where;
    long long bytes = run->details[0];
    if (run->failure == TW_OUT_OF_MEMORY)
        return tw_fail(error, TW_NO_MEMORY, "%.600scannot allocate %lld bytes", where, bytes);
    if (run->failure == TW_WRONG_OUTPUT)
        return tw_fail(error, TW_BAD_ARGUMENT, "%.600san output has the wrong size: it takes %lld bytes", where, bytes);
    char text[sizeof error->message];
    size_t length = 0;
    const char *message = description->messages[description->sites[run->site].first_message + run->failure];
    for (const char *at = message; *at && length + 24 < sizeof text; at++) {
        if (*at == '%' && *++at != '%')
            length += (size_t)snprintf(text + length, 24, "%lld", (long long)run->details[*at - '0']);
        else text[length++] = *at;
    }
    text[length] = 0;
    return tw_fail(error, TW_BAD_ARGUMENT, "%.600s%s", where, text);
}

static tw_status execute(tw_model *model, session *call, tw_error *error) {
    const tw_description *description = model->description;
    if (description->draws) supply_random_state(model, call);
    tw_tensor *outputs = call->tensors + first_output(model);
    int64_t failure = tw_call(description->entry, call->run, model->weights, call->tensors, outputs);
    return failure ? explain(description, call->run, error) : TW_SUCCESS;
}

static int overlap(const tw_tensor *a, const tw_tensor *b) {
    uintptr_t first = (uintptr_t)a->data, second = (uintptr_t)b->data;
    return a->bytes && b->bytes && first < second + (uintptr_t)b->bytes && second < first + (uintptr_t)a->bytes;
}

static tw_status write_outputs(tw_model *model, session *call, const DLTensor *outputs, size_t count, tw_error *error) {
    const tw_signature *signature = &model->description->signature;
    tw_tensor *results = call->tensors + first_output(model);
    tw_status status = tw_borrow("output", signature->outputs, signature->output_count, outputs, count, results, error);
    for (size_t n = 0; !status && n < count; n++)
        for (tw_tensor *other = call->tensors; other < &results[n]; other++)
            if (overlap(other, &results[n]))
                return tw_fail(error, TW_BAD_ARGUMENT, "the output '%.400s' overlaps an input or another output",
                               signature->outputs[n].name);
    if (!status) status = execute(model, call, error);
    for (size_t n = 0; !status && n < count; n++)
        status = tw_check_shape("output", &signature->outputs[n], results[n].shape, outputs[n].shape, error);
    return status;
}

static tw_status make_outputs(tw_model *model, session *call, DLManagedTensor **outputs, size_t count,
                              tw_error *error) {
    const tw_signature *signature = &model->description->signature;
    if (count != signature->output_count || (count && !outputs))
        return tw_borrow("output", 0, signature->output_count, 0, count, 0, error); /* which says what is wrong */
    tw_tensor *results = call->tensors + first_output(model);
    for (size_t n = 0; n < count; n++) results[n].data = 0;
    tw_status status = execute(model, call, error);
    for (size_t n = 0; !status && n < count; n++)
        if (!(outputs[n] = tw_hand_over(&signature->outputs[n], &results[n])))
            status = tw_fail(error, TW_NO_MEMORY, "cannot allocate an output");
    for (size_t n = 0; status && n < count; n++) {
        tw_drop_result(results[n].data);
        free(outputs[n]);
        outputs[n] = 0;
    }
    return status;
}

static tw_status begin_call(tw_model *model, tw_state *state, const DLTensor *inputs, size_t count, session **call,
                            tw_error *error) {
    if (!model) return tw_fail(error, TW_BAD_ARGUMENT, "the model's handle is null");
    if (!(*call = take_session(model))) return tw_fail(error, TW_NO_MEMORY, "cannot allocate a call");
    const tw_signature *signature = &model->description->signature;
    tw_status status =
        tw_borrow("input", signature->inputs, signature->input_count, inputs, count, (*call)->tensors, error);
    return status ? status : take_state(model->description, state, (*call)->run, error);
}

static tw_status end_call(tw_model *model, tw_state *state, session *call, tw_status status) {
    if (!call) return status;
    if (call->run->state) {
        tw_return_state(call->run, status == TW_SUCCESS);
        state->is_in_use = 0;
    }
    return_session(model, call);
    return status;
}

tw_status tw_model_run(tw_model *model, tw_state *state, const DLTensor *inputs, size_t input_count,
                       DLManagedTensor **outputs, size_t output_count, tw_error *error) {
    if (model && outputs && output_count == model->description->signature.output_count)
        for (size_t n = 0; n < output_count; n++) outputs[n] = 0;
    session *call = 0;
    tw_status status = begin_call(model, state, inputs, input_count, &call, error);
    if (!status) status = make_outputs(model, call, outputs, output_count, error);
    return end_call(model, state, call, status);
}

tw_status tw_model_run_into(tw_model *model, tw_state *state, const DLTensor *inputs, size_t input_count,
                            const DLTensor *outputs, size_t output_count, tw_error *error) {
    session *call = 0;
    tw_status status = begin_call(model, state, inputs, input_count, &call, error);
    if (!status) status = write_outputs(model, call, outputs, output_count, error);
    return end_call(model, state, call, status);
}
