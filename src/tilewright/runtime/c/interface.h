/* What an exported model's generated source tells interface.c, and the functions that it wraps under its own name. */
#ifndef TILEWRIGHT_INTERFACE_H
#define TILEWRIGHT_INTERFACE_H

#include "runtime.h"

/* A step of the host program. */
typedef struct {
    const char *where;     /* its nodes, to start a message with */
    int64_t first_message; /* failure n here has message first_message + n */
} tw_site;

typedef struct {
    tw_entry *entry;
    tw_signature signature;
    const char *target;
    int processor_level, processor_extensions;
    int threads;
    int64_t block_count;
    int64_t state_count;
    int draws;     /* whether the entry takes the random state, after the inputs of the signature */
    int is_seeded; /* whether it was compiled with a seed */
    uint64_t seed;
    int64_t weight_bytes;
    uint64_t weight_checksum;
    const char *const *messages; /* "%0" to "%5" stand for a failure's details, and "%%" for a per cent sign. */
    const tw_site *sites;
} tw_description;

typedef struct tw_model tw_model;
typedef struct tw_state tw_state;

TW_INTERNAL tw_status tw_model_create(const tw_description *description, const char *weights_path,
                                      const tw_options *options, tw_model **model, tw_error *error);
TW_INTERNAL void tw_model_destroy(tw_model *model);
TW_INTERNAL tw_status tw_model_run(tw_model *model, tw_state *state, const DLTensor *inputs, size_t input_count,
                                   DLManagedTensor **outputs, size_t output_count, tw_error *error);
TW_INTERNAL tw_status tw_model_run_into(tw_model *model, tw_state *state, const DLTensor *inputs, size_t input_count,
                                        const DLTensor *outputs, size_t output_count, tw_error *error);
TW_INTERNAL tw_status tw_state_create(const tw_description *description, tw_state **state, tw_error *error);
TW_INTERNAL void tw_state_destroy(tw_state *state);

/* tensors.c */
TW_INTERNAL tw_status tw_fail(tw_error *error, tw_status status, const char *format, ...);
TW_INTERNAL tw_status tw_borrow(const char *role, const tw_port *ports, size_t expected, const DLTensor *given,
                                size_t count, tw_tensor *tensors, tw_error *error);
TW_INTERNAL tw_status tw_check_shape(const char *role, const tw_port *port, const int64_t *expected,
                                     const int64_t *found, tw_error *error);
TW_INTERNAL DLManagedTensor *tw_hand_over(const tw_port *port, const tw_tensor *tensor);

#endif
