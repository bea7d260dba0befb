/* Runs a compiled model of one input and one output: run_model BLOCKS WEIGHTS INPUT OUTPUT_BYTES SIZE... > OUTPUT */
#include <stdio.h>
#include <stdlib.h>

#include "runtime.h"

tw_entry tw_main;

static tw_tensor read_file(const char *path) {
    FILE *file = fopen(path, "rb");
    if (!file || fseek(file, 0, SEEK_END)) exit(2);
    int64_t bytes = ftell(file);
    void *data = tw_allocate(bytes);
    rewind(file);
    if (!data || (int64_t)fread(data, 1, (size_t)bytes, file) != bytes) exit(2);
    fclose(file);
    return (tw_tensor){.data = data, .bytes = bytes};
}

int main(int count, char **arguments) {
    tw_run *run = tw_run_create(atoll(arguments[1]));
    run->pool = tw_pool_create(2);
    tw_tensor weights = read_file(arguments[2]), input = read_file(arguments[3]), output;
    output = (tw_tensor){.bytes = atoll(arguments[4])};
    output.data = tw_allocate(output.bytes);
    for (int n = 5; n < count; n++) input.shape[n - 5] = atoll(arguments[n]);
    if (tw_call(tw_main, run, weights.data, &input, &output)) return 1;
    return (int64_t)fwrite(output.data, 1, (size_t)output.bytes, stdout) != output.bytes;
}
