/* The memory of deleted outputs is reused, and is given back in the end. The model negates float[n]. */
#define _GNU_SOURCE
#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "net.h"

#define CHECK(condition) ((condition) ? (void)0 : (printf("%s:%d: %s\n", __FILE__, __LINE__, #condition), exit(1)))

enum { LARGE = 1 << 16, LARGE_BYTES = LARGE * sizeof(float), CALLERS = 4, CALLS = 20 };

static net_handle *model;
static float inputs[CALLERS][LARGE];

static DLManagedTensor *call(float *x, int64_t size) {
    DLTensor input = {x, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, &size, 0, 0};
    DLManagedTensor *output;
    CHECK(!net_run(model, &input, 1, &output, 1, 0));
    return output;
}

static void check_and_delete(DLManagedTensor *output, const float *x) {
    const float *y = output->dl_tensor.data;
    for (int64_t n = 0; n < output->dl_tensor.shape[0]; n++) CHECK(y[n] == -x[n]);
    output->deleter(output);
}

/* Returns one more output, for another thread to delete. */
static void *keep_calling(void *x) {
    for (int n = 0; n < CALLS; n++) check_and_delete(call(x, LARGE - 1000 * n), x);
    return call(x, LARGE);
}

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
static void check_faults_and_expiry(void) {} /* a sanitizer has a heap of its own */
#else
static long page_faults(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_minflt;
}

static void check_faults_and_expiry(void) {
    mallopt(M_MMAP_THRESHOLD, LARGE_BYTES / 2); /* which stops glibc from raising it */
    check_and_delete(call(inputs[0], LARGE), inputs[0]);
    long before = page_faults();
    check_and_delete(keep_calling(inputs[0]), inputs[0]);
    CHECK(page_faults() - before < CALLS);

    CHECK(mallinfo2().hblkhd >= LARGE_BYTES);
    usleep(1100 * 1000);
    check_and_delete(call(inputs[0], 10), inputs[0]);
    CHECK(mallinfo2().hblkhd == 0);
}
#endif

int main(void) {
    for (int caller = 0; caller < CALLERS; caller++)
        for (int n = 0; n < LARGE; n++) inputs[caller][n] = (float)(caller + n);
    CHECK(!net_create("net.weights", &(tw_options){.threads = 1}, &model, 0));
    check_faults_and_expiry();

    pthread_t callers[CALLERS];
    void *outputs[CALLERS];
    for (int n = 0; n < CALLERS; n++) CHECK(!pthread_create(&callers[n], 0, keep_calling, inputs[n]));
    for (int n = 0; n < CALLERS; n++) pthread_join(callers[n], &outputs[n]);
    check_and_delete(outputs[0], inputs[0]);
    net_destroy(model);
    for (int n = 1; n < CALLERS; n++) check_and_delete(outputs[n], inputs[n]);
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
    CHECK(mallinfo2().hblkhd == 0);
#endif
}
