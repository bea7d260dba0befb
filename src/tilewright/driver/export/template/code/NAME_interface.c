/* The whole library but for the generated code: a private copy of the runtime, and the description of @NAME@. C11. */
#ifdef __GNUC__
#define TW_INTERNAL static __attribute__((unused))
#else
#define TW_INTERNAL static
#endif

#include "../runtime/platform.c" /* first, as it chooses the system's features */

#include "../include/@NAME@.h"
#include "../runtime/interface.c"
#include "../runtime/pool.c"
#include "../runtime/runtime.c"
#include "../runtime/state.c"
#include "../runtime/tensors.c"

tw_entry @NAME@_main;

static const tw_port input_ports[] = {
@INPUTS@
};

static const tw_port output_ports[] = {
@OUTPUTS@
};

static const char *const failure_messages[] = {
@MESSAGES@
};

static const tw_site failure_sites[] = {
@SITES@
};

static const tw_description this_model = {
    .entry = @NAME@_main,
    .signature = {@INPUT_COUNT@, @OUTPUT_COUNT@, input_ports, output_ports},
    .target = "@TARGET@",
    .processor_level = @PROCESSOR_LEVEL@,
    .processor_extensions = @PROCESSOR_EXTENSIONS@,
    .threads = @THREADS@,
    .block_count = @BLOCK_COUNT@,
    .state_count = @STATE_COUNT@,
    .draws = @DRAWS@,
    .is_seeded = @IS_SEEDED@,
    .seed = @SEED@u,
    .weight_bytes = @WEIGHT_BYTES@,
    .weight_checksum = @WEIGHT_CHECKSUM@u,
    .messages = failure_messages,
    .sites = failure_sites,
};

const tw_signature *@NAME@_signature(void) { return &this_model.signature; }

tw_status @NAME@_create(const char *weights_path, const tw_options *options, @NAME@_handle **model, tw_error *error) {
    tw_model *made = 0;
    tw_status status = tw_model_create(&this_model, weights_path, options, model ? &made : 0, error);
    if (model) *model = (@NAME@_handle *)made;
    return status;
}

void @NAME@_destroy(@NAME@_handle *model) { tw_model_destroy((tw_model *)model); }

tw_status @NAME@_run(@NAME@_handle *model, const DLTensor *inputs, size_t input_count,
    DLManagedTensor **outputs, size_t output_count, tw_error *error) {
    return tw_model_run((tw_model *)model, 0, inputs, input_count, outputs, output_count, error);
}

tw_status @NAME@_run_into(@NAME@_handle *model, const DLTensor *inputs, size_t input_count,
    const DLTensor *outputs, size_t output_count, tw_error *error) {
    return tw_model_run_into((tw_model *)model, 0, inputs, input_count, outputs, output_count, error);
}

tw_status @NAME@_state_create(@NAME@_state **state, tw_error *error) {
    tw_state *made = 0;
    tw_status status = tw_state_create(&this_model, state ? &made : 0, error);
    if (state) *state = (@NAME@_state *)made;
    return status;
}

void @NAME@_state_destroy(@NAME@_state *state) { tw_state_destroy((tw_state *)state); }

tw_status @NAME@_run_with_state(@NAME@_handle *model, @NAME@_state *state, const DLTensor *inputs,
    size_t input_count, DLManagedTensor **outputs, size_t output_count, tw_error *error) {
    return tw_model_run((tw_model *)model, (tw_state *)state, inputs, input_count, outputs, output_count, error);
}

tw_status @NAME@_run_into_with_state(@NAME@_handle *model, @NAME@_state *state, const DLTensor *inputs,
    size_t input_count, const DLTensor *outputs, size_t output_count, tw_error *error) {
    return tw_model_run_into((tw_model *)model, (tw_state *)state, inputs, input_count, outputs, output_count, error);
}
