/* The memory of concurrent and of unusually large calls is given back. The model maps float[n] to float[n]. */
#define _GNU_SOURCE
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>

#include "net.h"

#define CHECK(condition) ((condition) ? (void)0 : (printf("%s:%d: %s\n", __FILE__, __LINE__, #condition), exit(1)))

enum { LARGE = 1 << 19, SESSION_BYTES = LARGE * sizeof(float), AT_ONCE = 2, MANY_CALLS = 100 };

static net_handle *model;
static float x[LARGE], y[AT_ONCE][LARGE];
static int depth, wanted_depth;

static long heap_bytes(void) {
    struct mallinfo2 heap = mallinfo2();
    return (long)(heap.uordblks + heap.hblkhd);
}

static void call(int64_t size) {
    DLTensor input = {x, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, &size, 0, 0}, output = input;
    output.data = y[depth++];
    CHECK(!net_run_into(model, &input, 1, &output, 1, 0));
    depth--;
}

/* A call from inside another overlaps with it, as one from another thread would. */
static void overlapping(void *context, int count, void (*task)(void *, int), void *argument) {
    (void)context;
    if (depth < wanted_depth) call(LARGE);
    for (int n = 0; n < count; n++) task(argument, n);
}

int main(void) {
    tw_options options = {.threads = 2, .threading = TW_PARALLEL_FOR, .parallel_for = overlapping};
    CHECK(!net_create("net.weights", &options, &model, 0));
    long empty = heap_bytes();
    call(LARGE);
    long one_session = heap_bytes() - empty;
    CHECK(one_session >= SESSION_BYTES);

    wanted_depth = 2;
    for (int n = 0; n < MANY_CALLS / 4; n++) {
        call(LARGE);
        CHECK(heap_bytes() - empty > one_session * 3 / 2); /* a steady load keeps both */
    }
    wanted_depth = 0;
    for (int n = 0; n < MANY_CALLS / 4; n++) call(LARGE);
    CHECK(heap_bytes() - empty < one_session * 3 / 2);

    for (int n = 0; n < MANY_CALLS; n++) call(10);
    CHECK(heap_bytes() - empty < one_session / 4);
    net_destroy(model);
}
