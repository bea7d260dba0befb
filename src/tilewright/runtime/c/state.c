/* State between calls: its memory is lent to a run, which leaves either the new values or, if it fails, the old. */
#include "runtime.h"

#include <string.h>

/* The journal holds what a call has overwritten in place: for each range its old bytes, and then one of these. */
typedef struct {
    int64_t block, start, bytes;
} journal_entry;

static void exchange(tw_block *a, tw_block *b) {
    tw_block first = *a;
    *a = *b;
    *b = first;
}

int tw_preserve(tw_run *run, int64_t block, int64_t start, int64_t bytes) {
    journal_entry entry = {block, start, bytes};
    int64_t end = run->journal_bytes + bytes + (int64_t)sizeof entry;
    if (!tw_grow(&run->journal, end, run->journal_bytes)) return 0;
    char *saved = (char *)run->journal.data + run->journal_bytes;
    memcpy(saved, (char *)run->blocks[block].data + start, (size_t)bytes);
    memcpy(saved + bytes, &entry, sizeof entry);
    run->journal_bytes = end;
    return 1;
}

/* Goes backwards, so that a range that was overwritten twice ends with its oldest bytes. */
static void roll_back(tw_run *run) {
    for (int64_t end = run->journal_bytes; end > 0;) {
        journal_entry entry;
        end -= (int64_t)sizeof entry;
        memcpy(&entry, (char *)run->journal.data + end, sizeof entry);
        end -= entry.bytes;
        memcpy((char *)run->blocks[entry.block].data + entry.start, (char *)run->journal.data + end,
               (size_t)entry.bytes);
    }
}

void tw_lend_state(tw_run *run, tw_state_tensor *state, int64_t count) {
    run->state = state;
    run->state_count = count;
    run->journal_bytes = 0;
    for (int64_t n = 0; n < count; n++) exchange(&state[n].block, &run->blocks[TW_FIRST_STATE_BLOCK + n]);
}

void tw_return_state(tw_run *run, int commits) {
    if (!run->state) return;
    if (!commits) roll_back(run);
    for (int64_t n = 0; n < run->state_count; n++) {
        tw_state_tensor *tensor = &run->state[n];
        exchange(&tensor->block, &run->blocks[commits ? tensor->next_block : TW_FIRST_STATE_BLOCK + n]);
        if (!commits) continue;
        /* The run keeps the old value's memory, for the next call to write into. */
        exchange(&run->blocks[tensor->next_block], &run->blocks[TW_FIRST_STATE_BLOCK + n]);
        memcpy(tensor->shape, tensor->next_shape, sizeof tensor->shape);
        tensor->is_set = 1;
    }
    run->state = 0;
}
