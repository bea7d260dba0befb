/* Several threads call one model, rightly and wrongly, and make others of their own, with each kind of threading. */
#include "calls.h"

#include <sched.h>

enum { CALLERS = 4, CALLS = 12 };

static void *keep_calling(void *model) {
    for (int n = 0; n < CALLS; n++) {
        check_rows(model, n * 37 % MAX_ROWS, n);
        call c;
        DLManagedTensor *made[2];
        tw_error error;
        prepare(&c, 50, n);
        c.picks[n] = 10;
        CHECK(net_run(model, c.in, 2, made, 2, &error) == TW_BAD_ARGUMENT && strstr(error.message, "'lookup'"));
        if (n % 4) continue;
        net_handle *own = create(&(tw_options){.threads = 2});
        if (n) check_rows(own, 100, n);
        net_destroy(own);
    }
    return 0;
}

int main(void) {
    int core = sched_getcpu(), loops = 0;
    tw_options choices[] = {
        {.threads = 1},
        {.threads = 3},
        {.cores = (int[]){core, core}, .core_count = 2},
        {.threads = 3, .threading = TW_PARALLEL_FOR, .parallel_for = on_new_threads, .context = &loops},
    };
    for (size_t choice = 0; choice < sizeof choices / sizeof *choices; choice++) {
        net_handle *model = create(&choices[choice]);
        pthread_t callers[CALLERS];
        for (int n = 0; n < CALLERS; n++) CHECK(!pthread_create(&callers[n], 0, keep_calling, model));
        for (int n = 0; n < CALLERS; n++) pthread_join(callers[n], 0);
        net_destroy(model);
    }
    CHECK(loops > 0);
}
