/* Right calls of the model `net`: y is twice x with its columns reversed, and chosen is picks + 100. */
#define _GNU_SOURCE
#include <dirent.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "net.h"

#define CHECK(condition) ((condition) ? (void)0 : (printf("%s:%d: %s\n", __FILE__, __LINE__, #condition), exit(1)))

enum { WIDTH = 64, MAX_ROWS = 256 };

typedef struct {
    float x[MAX_ROWS * WIDTH], y[MAX_ROWS * WIDTH], chosen[MAX_ROWS];
    int64_t picks[MAX_ROWS], shapes[4][2];
    DLTensor in[2], out[2];
} call;

static inline void prepare(call *c, int rows, int seed) {
    for (int n = 0; n < rows * WIDTH; n++) c->x[n] = (float)(n + seed), c->y[n] = -1;
    for (int n = 0; n < rows; n++) c->picks[n] = (n + seed) % 10, c->chosen[n] = -1;
    for (int n = 0; n < 4; n++) c->shapes[n][0] = rows, c->shapes[n][1] = WIDTH;
    c->in[0] = (DLTensor){c->x, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, c->shapes[0], 0, 0};
    c->in[1] = (DLTensor){c->picks, {kDLCPU, 0}, 1, {kDLInt, 64, 1}, c->shapes[1], 0, 0};
    c->out[0] = (DLTensor){c->y, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, c->shapes[2], 0, 0};
    c->out[1] = (DLTensor){c->chosen, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, c->shapes[3], 0, 0};
}

static inline void check_results(const call *c, const DLTensor *y, const DLTensor *chosen) {
    int64_t rows = c->shapes[0][0];
    CHECK(y->ndim == 2 && y->shape[0] == rows && y->shape[1] == WIDTH && chosen->ndim == 1 && chosen->shape[0] == rows);
    for (int n = 0; n < rows * WIDTH; n++) CHECK(((float *)y->data)[n] == 2 * c->x[n ^ (WIDTH - 1)]);
    for (int n = 0; n < rows; n++) CHECK(((float *)chosen->data)[n] == (float)(c->picks[n] + 100));
}

/* Through both `run` and `run_into`. */
static inline void check_call(net_handle *model, call *c) {
    DLManagedTensor *made[2];
    CHECK(!net_run(model, c->in, 2, made, 2, 0));
    check_results(c, &made[0]->dl_tensor, &made[1]->dl_tensor);
    for (int n = 0; n < 2; n++) made[n]->deleter(made[n]);
    CHECK(!net_run_into(model, c->in, 2, c->out, 2, 0));
    check_results(c, &c->out[0], &c->out[1]);
}

static inline void check_rows(net_handle *model, int rows, int seed) {
    call c;
    prepare(&c, rows, seed);
    check_call(model, &c);
}

static inline net_handle *create(const tw_options *options) {
    net_handle *model;
    tw_error error;
    if (net_create("net.weights", options, &model, &error)) puts(error.message), exit(2);
    return model;
}

static inline int thread_count(void) {
    DIR *tasks = opendir("/proc/self/task");
    int count = 0;
    for (struct dirent *entry; (entry = readdir(tasks));) count += entry->d_name[0] != '.';
    closedir(tasks);
    return count;
}

/* An application's own kinds of `parallel_for`. Each counts its calls in an int at `context`. */

static inline void in_order(void *context, int count, void (*task)(void *, int), void *argument) {
    ++*(int *)context;
    for (int n = 0; n < count; n++) task(argument, n);
}

static inline void in_reverse(void *context, int count, void (*task)(void *, int), void *argument) {
    ++*(int *)context;
    while (count--) task(argument, count);
}

typedef struct {
    void (*task)(void *, int);
    void *argument;
    int index;
    pthread_t thread;
} job;

static inline void *do_job(void *argument) {
    job *self = argument;
    self->task(self->argument, self->index);
    return 0;
}

static inline void on_new_threads(void *context, int count, void (*task)(void *, int), void *argument) {
    ++*(int *)context;
    job jobs[count];
    for (int n = 0; n < count; n++) {
        jobs[n] = (job){.task = task, .argument = argument, .index = n};
        CHECK(!pthread_create(&jobs[n].thread, 0, do_job, &jobs[n]));
    }
    for (int n = 0; n < count; n++) pthread_join(jobs[n].thread, 0);
}
