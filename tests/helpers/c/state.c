/* The model appends x to its state, and gives element `pick` of the result. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "net.h"

#define CHECK(condition) ((condition) ? (void)0 : (printf("%s:%d: %s\n", __FILE__, __LINE__, #condition), exit(1)))

enum { STEPS = 1000 };

static net_handle *model;
static tw_error error;

static tw_status step(net_state *state, float x, int64_t pick, float *y) {
    int64_t one = 1;
    DLTensor inputs[] = {{&x, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, &one, 0, 0},
                         {&pick, {kDLCPU, 0}, 0, {kDLInt, 64, 1}, 0, 0, 0}};
    DLTensor output = {y, {kDLCPU, 0}, 0, {kDLFloat, 32, 1}, 0, 0, 0};
    return net_run_into_with_state(model, state, inputs, 2, &output, 1, &error);
}

int main(void) {
    net_state *first, *second;
    float y;
    CHECK(!net_create("net.weights", 0, &model, 0));
    CHECK(!net_state_create(&first, 0) && !net_state_create(&second, 0));
    CHECK(step(0, 1, 0, &y) == TW_BAD_ARGUMENT && strstr(error.message, "keeps state"));
    for (int n = 0; n < STEPS; n++) {
        CHECK(step(first, -1, n + 1, &y) == TW_BAD_ARGUMENT); /* which must append nothing */
        CHECK(!step(first, (float)n, n / 2, &y) && y == (float)(n / 2));
        CHECK(!step(second, (float)-n, n, &y) && y == (float)-n);
    }
    net_state_destroy(first);
    net_destroy(model);
    net_state_destroy(second);
    net_state_destroy(0);
    return 0;
}
