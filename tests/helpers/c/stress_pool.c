/* Several callers share a pool, whose threads now spin and now sleep. Each task must run once, in its own scratch. */
#include <pthread.h>
#include <unistd.h>

#include "runtime.h"

enum { CALLERS = 3, CALLS = 300, LAUNCHES = 4, MAX_TASKS = 700 };

static tw_pool *pool;

static void count_tasks(const int64_t *arguments, int64_t begin, int64_t end, void *scratch, tw_run *run) {
    int64_t *counts = (int64_t *)arguments[0];
    volatile int64_t *own = scratch;
    for (*own = begin; *own < end; ++*own) counts[*own]++;
    if (begin % 16 == 0) tw_yield(); /* so that the others get a turn, even on one core */
}

static void model(tw_run *run, const void *weights, const tw_tensor *inputs, tw_tensor *outputs) {
    int64_t arguments[] = {(int64_t)outputs->data};
    for (int n = 0; n < LAUNCHES; n++)
        run->services->launch(run, 0, count_tasks, arguments, inputs->shape[0], TW_ALIGNMENT, 0, 0);
}

static void *call_often(void *wrong) {
    tw_run *run = tw_run_create(0);
    run->pool = pool;
    for (int call = 0; call < CALLS; call++) {
        int64_t counts[MAX_TASKS] = {0}, tasks = call % 2 ? call % 9 : call * 37 % MAX_TASKS;
        *(int *)wrong |= tw_call(model, run, 0, &(tw_tensor){.shape = {tasks}}, &(tw_tensor){.data = counts}) != TW_OK;
        for (int task = 0; task < MAX_TASKS; task++) *(int *)wrong |= counts[task] != (task < tasks ? LAUNCHES : 0);
        if (call % 20 == 0) usleep(3000);
    }
    tw_run_destroy(run);
    return 0;
}

int main(void) {
    pool = tw_pool_create(4, 0, 0, 0, 0);
    pthread_t callers[CALLERS];
    int wrong[CALLERS] = {0}, any = 0;
    for (int n = 0; n < CALLERS; n++) pthread_create(&callers[n], 0, call_often, &wrong[n]);
    for (int n = 0; n < CALLERS; n++) any |= pthread_join(callers[n], 0) | wrong[n];
    tw_pool_destroy(pool);
    return any;
}
