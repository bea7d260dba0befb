/* Gives `net` every kind of wrong tensor, option and weights file, and then the unusual right ones. */
#include "calls.h"

static net_handle *model;
static call c;
static tw_error error;
static int refusals;

static void expect(int line, tw_status found, tw_status status, const char *words) {
    if (found != status || !strstr(error.message, words))
        printf("line %d: status %d, \"%s\"\n", line, (int)found, error.message), exit(1);
    error.message[0] = 0;
    refusals++;
    check_rows(model, 5, line);
}

#define REFUSED(result, words) expect(__LINE__, result, TW_BAD_ARGUMENT, words)
#define WRONG_OUTPUT(change, words) \
    (prepare(&c, 4, 0), change, REFUSED(net_run_into(model, c.in, 2, c.out, 2, &error), words))
#define WRONG_INPUT(change, words) (WRONG_OUTPUT(change, words), REFUSED(failed_run(), words))

static tw_status failed_run(void) {
    DLManagedTensor stale, *made[2] = {&stale, &stale};
    CHECK(net_run(model, c.in, 2, made, 2, 0) && !made[0] && !made[1]);
    return net_run(model, c.in, 2, made, 2, &error);
}

static void wrong_arrays(void) {
    DLManagedTensor *made[3];
    prepare(&c, 4, 0);
    REFUSED(net_run(0, c.in, 2, made, 2, &error), "handle is null");
    REFUSED(net_run(model, 0, 2, made, 2, &error), "array of inputs is null");
    REFUSED(net_run(model, c.in, 2, 0, 2, &error), "array of outputs is null");
    REFUSED(net_run(model, c.in, 1, made, 2, &error), "count of inputs is 2, not 1");
    REFUSED(net_run(model, c.in, SIZE_MAX, made, 2, &error), "count of inputs is 2");
    REFUSED(net_run(model, c.in, 2, made, 3, &error), "count of outputs is 2, not 3");
    REFUSED(net_run(model, c.in, 2, made, 0, &error), "count of outputs is 2, not 0");
    REFUSED(net_run_into(0, c.in, 2, c.out, 2, &error), "handle is null");
    REFUSED(net_run_into(model, 0, 2, c.out, 2, &error), "array of inputs is null");
    REFUSED(net_run_into(model, c.in, 2, 0, 2, &error), "array of outputs is null");
    REFUSED(net_run_into(model, c.in, 3, c.out, 2, &error), "count of inputs is 2, not 3");
    REFUSED(net_run_into(model, c.in, 2, c.out, 1, &error), "count of outputs is 2, not 1");
}

static void wrong_inputs(void) {
    int64_t transposed[] = {1, 4}, padded[] = {WIDTH + 1, 1}, repeated[] = {0}, backwards[] = {-1};
    WRONG_INPUT(memset(c.in, 0, sizeof c.in), "input 'x' must be on the CPU");
    WRONG_INPUT(memset(c.in, 0xff, sizeof c.in), "device of type -1");
    WRONG_INPUT(c.in[1].device.device_type = kDLCUDA, "input 'picks' must be on the CPU");
    WRONG_INPUT(c.in[0].data = 0, "'x' has null data");
    WRONG_INPUT(c.in[0].shape = 0, "'x' has a null shape");
    WRONG_INPUT(c.in[0].dtype.bits = 64, "must be float32, but is float64");
    WRONG_INPUT(c.in[1].dtype.code = kDLUInt, "must be int64, but is uint64");
    WRONG_INPUT(c.in[0].dtype.code = 200, "code 200");
    WRONG_INPUT(c.in[0].dtype.lanes = 4, "lanes 4");
    WRONG_INPUT(c.in[0].ndim = 1, "must have rank 2, but has rank 1");
    WRONG_INPUT(c.in[0].ndim = -1, "has rank -1");
    WRONG_INPUT(c.in[0].ndim = INT32_MAX, "must have rank 2");
    WRONG_INPUT(c.shapes[0][1] = 63, "size of 64 on axis 1, but has 63");
    WRONG_INPUT(c.shapes[0][1] = 0, "size of 64 on axis 1, but has 0");
    WRONG_INPUT(c.shapes[0][0] = -4, "negative size on axis 0: -4");
    WRONG_INPUT(c.shapes[0][0] = INT64_MIN, "negative size");
    WRONG_INPUT(c.shapes[0][0] = INT64_MAX, "too large");
    WRONG_INPUT(c.shapes[0][0] = (int64_t)1 << 55, "too large");
    WRONG_INPUT(c.shapes[1][0] = 3, "'picks' has a size of 3 on axis 0, where 4 is expected to match axis 0 of 'x'");
    WRONG_INPUT(c.in[0].strides = transposed, "stride of 1 on axis 1, but has 4");
    WRONG_INPUT(c.in[0].strides = padded, "stride of 64 on axis 0, but has 65");
    WRONG_INPUT(c.in[1].strides = repeated, "must be dense");
    WRONG_INPUT(c.in[1].strides = backwards, "must be dense");
    WRONG_INPUT(c.in[0].data = (char *)c.x + 1, "aligned to its elements of 4 bytes");
    WRONG_INPUT(c.in[1].byte_offset = 4, "aligned to its elements of 8 bytes");
    WRONG_INPUT(c.in[0].byte_offset = (uint64_t)-4, "past the end of memory");
    WRONG_INPUT(c.in[0].data = (void *)(UINTPTR_MAX - 63), "past the end of memory");
    WRONG_INPUT(c.picks[3] = 10, "Gather node 'lookup': an index is out of range");
    WRONG_INPUT(c.picks[0] = INT64_MIN, "Gather node 'lookup': an index is out of range");

    prepare(&c, 4, 0);
    c.shapes[0][0] = c.shapes[1][0] = (int64_t)1 << 45; /* the outputs are allocated before an input is read */
    expect(__LINE__, failed_run(), TW_NO_MEMORY, "cannot allocate");
}

static void wrong_outputs(void) {
    int64_t transposed[] = {1, 4};
    WRONG_OUTPUT(c.out[0].data = 0, "output 'y' has null data");
    WRONG_OUTPUT(c.out[1].shape = 0, "output 'chosen' has a null shape");
    WRONG_OUTPUT(c.out[0].device.device_type = kDLCUDA, "output 'y' must be on the CPU");
    WRONG_OUTPUT(c.out[1].dtype.code = kDLInt, "must be float32, but is int32");
    WRONG_OUTPUT(c.out[1].ndim = 2, "must have rank 1");
    WRONG_OUTPUT(c.shapes[2][1] = 32, "size of 64 on axis 1");
    WRONG_OUTPUT(c.shapes[2][0] = 3, "wrong size: it takes 1024 bytes");
    WRONG_OUTPUT(c.shapes[2][0] = 0, "wrong size");
    WRONG_OUTPUT(c.shapes[3][0] = 5, "wrong size: it takes 16 bytes");
    WRONG_OUTPUT(c.out[0].strides = transposed, "must be dense");
    WRONG_OUTPUT(c.out[0].byte_offset = 2, "must be aligned");
    WRONG_OUTPUT(c.out[0].data = c.x, "'y' overlaps");
    WRONG_OUTPUT(c.out[1].data = &c.x[4 * WIDTH - 1], "'chosen' overlaps");
    WRONG_OUTPUT(c.out[1].data = &c.y[WIDTH], "'chosen' overlaps");
}

static tw_status failed_create(const char *path, tw_options options) {
    net_handle *made = model;
    tw_status status = net_create(path, &options, &made, &error);
    CHECK(!made && net_create(path, &options, &made, 0) == status);
    return status;
}

#define WRONG_OPTIONS(words, ...) REFUSED(failed_create("net.weights", (tw_options){__VA_ARGS__}), words)

static void wrong_setting(const char *name, const char *value) {
    setenv(name, value, 1);
    WRONG_OPTIONS(name, 0);
    unsetenv(name);
}

static void wrong_options(void) {
    REFUSED(net_create("net.weights", 0, 0, &error), "handle is null");
    WRONG_OPTIONS("threads must be from 0 to 1024, not -1", .threads = -1);
    WRONG_OPTIONS("threads must be", .threads = 1025);
    WRONG_OPTIONS("core_count", .core_count = 1);
    WRONG_OPTIONS("core_count", .cores = (int[]){0});
    WRONG_OPTIONS("core_count", .cores = (int[]){0}, .core_count = -1);
    WRONG_OPTIONS("core -1", .cores = (int[]){-1}, .core_count = 1);
    WRONG_OPTIONS("core 5000", .cores = (int[]){5000}, .core_count = 1);
    WRONG_OPTIONS("own pool", .cores = (int[]){0}, .core_count = 1, .threading = TW_OPENMP);
    WRONG_OPTIONS("without OpenMP", .threading = TW_OPENMP);
    WRONG_OPTIONS("unknown value 3", .threading = (tw_threading)3);
    WRONG_OPTIONS("parallel_for must be set", .threading = TW_PARALLEL_FOR);
    WRONG_OPTIONS("parallel_for must be set", .parallel_for = in_order);
    const char *counts[] = {"0", "-2", "many", "2x", "1.5", "1025", "99999999999999999999"};
    for (size_t n = 0; n < sizeof counts / sizeof *counts; n++) wrong_setting("TILEWRIGHT_NUM_THREADS", counts[n]);
    wrong_setting("TILEWRIGHT_BIND_THREADS", "2");
    wrong_setting("TILEWRIGHT_BIND_THREADS", "yes");
}

#define WRONG_WEIGHTS(path, words, ...) \
    expect(__LINE__, failed_create(path, (tw_options){__VA_ARGS__}), TW_BAD_WEIGHTS, words)

static const char *written(const char *data, size_t bytes) {
    FILE *file = fopen("wrong.weights", "wb");
    CHECK(fwrite(data, 1, bytes, file) == bytes && !fclose(file));
    return "wrong.weights";
}

static void weights_in_files_and_memory(void) {
    static _Alignas(64) char data[1 << 16];
    FILE *file = fopen("net.weights", "rb");
    size_t bytes = fread(data, 1, sizeof data, file);
    CHECK(bytes < sizeof data && !fclose(file));
    REFUSED(failed_create(0, (tw_options){0}), "give either");
    WRONG_OPTIONS("give either", .weights = data, .weight_bytes = bytes);
    REFUSED(failed_create(0, (tw_options){.weights = data + 4, .weight_bytes = bytes}), "aligned to 64");
    WRONG_WEIGHTS("absent.weights", "cannot read absent.weights: No such file", 0);
    WRONG_WEIGHTS(".", "Is a directory", 0);
    WRONG_WEIGHTS(written(data, 0), "not this model's weights", 0);
    WRONG_WEIGHTS(written(data, bytes - 1), "not this model's weights", 0);
    WRONG_WEIGHTS(written(data, bytes + 1), "not this model's weights", 0);
    WRONG_WEIGHTS(0, "weights take", .weights = data, .weight_bytes = bytes - 1);
    for (size_t at = 0; at < bytes; at += bytes - 1) {
        data[at] ^= 1;
        WRONG_WEIGHTS(written(data, bytes), "wrong.weights is damaged", 0);
        WRONG_WEIGHTS(0, "is damaged", .weights = data, .weight_bytes = bytes);
        data[at] ^= 1;
    }
    net_handle *from_memory;
    CHECK(!net_create(0, &(tw_options){.weights = data, .weight_bytes = bytes}, &from_memory, 0));
    check_rows(from_memory, 7, 0);
    net_destroy(from_memory);
}

static void unusual_but_right(void) {
    prepare(&c, 0, 0);
    c.in[0].data = c.in[1].data = c.out[0].data = c.out[1].data = 0;
    check_call(model, &c);

    prepare(&c, 9, 0);
    c.in[0].strides = c.out[0].strides = (int64_t[]){WIDTH, 1};
    c.in[1].data = (char *)c.picks - 3, c.in[1].byte_offset = 3;
    c.out[1].data = &c.y[9 * WIDTH]; /* touching is not overlapping */
    check_call(model, &c);

    prepare(&c, 1, 0);
    c.in[0].strides = (int64_t[]){-7, 1}, c.in[1].strides = (int64_t[]){0};
    check_call(model, &c);

    const tw_signature *signature = net_signature();
    CHECK(signature->input_count == 2 && signature->output_count == 2 && !strcmp(signature->outputs[1].name, "chosen"));
    CHECK(signature->inputs[0].shape[0] == -1 && signature->inputs[0].shape[1] == WIDTH);
}

static void outputs_outlive_the_model(void) {
    DLManagedTensor *made[2];
    prepare(&c, 3, 0);
    CHECK(!net_run(model, c.in, 2, made, 2, 0));
    net_destroy(model);
    net_destroy(0);
    check_results(&c, &made[0]->dl_tensor, &made[1]->dl_tensor);
    CHECK(made[0]->dl_tensor.strides[0] == WIDTH && made[0]->dl_tensor.strides[1] == 1);
    for (int n = 0; n < 2; n++) made[n]->deleter(made[n]);
}

int main(void) {
    model = create(0);
    wrong_arrays();
    wrong_inputs();
    wrong_outputs();
    wrong_options();
    weights_in_files_and_memory();
    unusual_but_right();
    outputs_outlive_the_model();
    printf("%d refusals\n", refusals);
}
