/* report_threads THREADING THREADS [CORE...]: runs `net`, and prints what its threads did as JSON.
 * Link with -Wl,--wrap=sched_setaffinity. */
#include "calls.h"

#include <sched.h>
#include <time.h>

static cpu_set_t caller_pins, worker_pins; /* the cores that threads were confined to, one at a time */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static cpu_set_t inherited;

int __real_sched_setaffinity(pid_t thread, size_t bytes, const cpu_set_t *cores);

int __wrap_sched_setaffinity(pid_t thread, size_t bytes, const cpu_set_t *cores) {
    cpu_set_t outside, *pins = gettid() == getpid() ? &caller_pins : &worker_pins;
    CPU_OR(&outside, cores, &inherited);
    CHECK(CPU_EQUAL(&outside, &inherited));
    pthread_mutex_lock(&lock);
    if (CPU_COUNT(cores) == 1) CPU_OR(pins, pins, cores);
    pthread_mutex_unlock(&lock);
    return __real_sched_setaffinity(thread, bytes, cores);
}

static void print_cores(const char *name, const cpu_set_t *cores) {
    printf("\"%s\": [", name);
    for (int core = 0, count = 0; core < CPU_SETSIZE; core++)
        if (CPU_ISSET(core, cores)) printf("%s%d", count++ ? ", " : "", core);
    printf("], ");
}

/* The share of a core that the process uses while this thread sleeps, once the others have had time to. */
static double idle_load(void) {
    usleep(50 * 1000);
    clock_t before = clock();
    usleep(200 * 1000);
    return (double)(clock() - before) / CLOCKS_PER_SEC / 0.2;
}

int main(int argc, char **argv) {
    int cores[8], loops = 0;
    tw_options options = {.threads = atoi(argv[2]), .context = &loops};
    for (int n = 3; n < argc; n++) cores[options.core_count++] = atoi(argv[n]), options.cores = cores;
    if (!strcmp(argv[1], "in_order")) options.parallel_for = in_order;
    if (!strcmp(argv[1], "in_reverse")) options.parallel_for = in_reverse;
    if (!strcmp(argv[1], "on_new_threads")) options.parallel_for = on_new_threads;
    options.threading = options.parallel_for ? TW_PARALLEL_FOR : strcmp(argv[1], "openmp") ? TW_THREAD_POOL : TW_OPENMP;

    cpu_set_t after;
    sched_getaffinity(0, sizeof inherited, &inherited);
    net_handle *model = create(&options);
    for (int n = 0; n < 5; n++) check_rows(model, MAX_ROWS - n, n);
    sched_getaffinity(0, sizeof after, &after);
    CHECK(options.threading == TW_OPENMP || CPU_EQUAL(&after, &inherited));
    printf("{\"threads\": %d, ", thread_count());
    if (getenv("WATCH_IDLE")) printf("\"idle_load\": %f, ", idle_load());
    check_rows(model, MAX_ROWS, 0);
    net_destroy(model);
    print_cores("caller", &caller_pins);
    print_cores("workers", &worker_pins);
    printf("\"loops\": %d}\n", loops);
}
