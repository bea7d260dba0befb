/* The model @NAME@, compiled by tilewright for @TARGET@ on @TRIPLE@.
 *
 * Inputs, in order:
@INPUT_LIST@
 * Outputs, in order:
@OUTPUT_LIST@
 * State, which is kept between calls:
@STATE_LIST@
 *
 * A size with a name is bound at each call. Tensors are on the CPU, dense, row-major and aligned to their elements.
 * Every argument is checked: a function that fails returns a status other than TW_SUCCESS, says why in `error`, and
 * leaves the model usable. Nothing aborts or prints.
 */
#ifndef TILEWRIGHT_MODEL_@NAME@_H
#define TILEWRIGHT_MODEL_@NAME@_H

#include "tilewright.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct @NAME@_handle @NAME@_handle;
typedef struct @NAME@_state @NAME@_state;

/* The names, types and shapes above, as data. */
const tw_signature *@NAME@_signature(void);

/* Checks the processor, and reads and checks the weights, which are the file @NAME@.weights. `options` may be null. */
tw_status @NAME@_create(const char *weights_path, const tw_options *options, @NAME@_handle **model, tw_error *error);

/* Ends the model's threads and frees its memory. No call may be running. Outputs stay valid, and null is ignored. */
void @NAME@_destroy(@NAME@_handle *model);

/* Runs the model, and sets each of `outputs` to a new tensor, which the caller frees with `output->deleter(output)`.
 * A call that fails leaves nothing to free. Several threads may call one model: while one call has its threads, any
 * other runs on the caller's alone. */
tw_status @NAME@_run(@NAME@_handle *model, const DLTensor *inputs, size_t input_count,
    DLManagedTensor **outputs, size_t output_count, tw_error *error);

/* The same, but writes into the caller's tensors, which must have the results' shapes and overlap no other tensor. */
tw_status @NAME@_run_into(@NAME@_handle *model, const DLTensor *inputs, size_t input_count,
    const DLTensor *outputs, size_t output_count, tw_error *error);

/* Makes a new state: of zeros or the model's stored values, and with each growing axis empty. */
tw_status @NAME@_state_create(@NAME@_state **state, tw_error *error);

/* Frees a state that no call is using. Null is ignored. */
void @NAME@_state_destroy(@NAME@_state *state);

/* The two runs, for a model that keeps state. A call that succeeds updates it, and one that fails leaves it as it was.
 * One state serves one call at a time. */
tw_status @NAME@_run_with_state(@NAME@_handle *model, @NAME@_state *state, const DLTensor *inputs,
    size_t input_count, DLManagedTensor **outputs, size_t output_count, tw_error *error);
tw_status @NAME@_run_into_with_state(@NAME@_handle *model, @NAME@_state *state, const DLTensor *inputs,
    size_t input_count, const DLTensor *outputs, size_t output_count, tw_error *error);

#ifdef __cplusplus
}
#endif

#endif
