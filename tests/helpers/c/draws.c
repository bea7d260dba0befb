/* Prints the first two elements that `net` draws from float[4]: twice, and then in a forked child and in its parent. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "net.h"

static void print_draw(net_handle *model) {
    float x[4] = {0}, y[4];
    int64_t size = 4;
    DLTensor input = {x, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, &size, 0, 0}, output = input;
    output.data = y;
    if (net_signature()->input_count != 1 || net_run_into(model, &input, 1, &output, 1, 0)) exit(1);
    printf("%a %a\n", y[0], y[1]);
    fflush(stdout);
}

/* The argument, if there is one, is the seed. */
int main(int count, char **arguments) {
    uint64_t seed = count > 1 ? strtoull(arguments[1], 0, 10) : 0;
    net_handle *model;
    if (net_create("net.weights", &(tw_options){.seed = count > 1 ? &seed : 0}, &model, 0)) return 1;
    print_draw(model);
    print_draw(model);
    if (fork()) wait(0);
    print_draw(model);
    net_destroy(model);
}
