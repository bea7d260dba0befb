/* Memory and threads stay as they are over 100,000 calls and 1,000 models. */
#include "calls.h"

#include <malloc.h>

enum { SLACK_BYTES = 8 << 10, RESIDENT_SLACK_BYTES = 2 << 20 };

static long heap_bytes(void) {
    struct mallinfo2 heap = mallinfo2();
    return (long)(heap.uordblks + heap.hblkhd);
}

static long resident_bytes(void) {
    long size, resident;
    FILE *file = fopen("/proc/self/statm", "r");
    CHECK(fscanf(file, "%ld %ld", &size, &resident) == 2 && !fclose(file));
    return resident * sysconf(_SC_PAGESIZE);
}

static net_handle *shared;

static void two_calls(int n) { check_rows(shared, n % 100 ? n % 3 : MAX_ROWS, n); }

static void one_model(int n) {
    net_handle *model = create(&(tw_options){.threads = 2});
    check_rows(model, 64, n);
    CHECK(n || thread_count() >= 2);
    net_destroy(model);
}

static void check_flat(void (*step)(int), int count, int threads) {
    for (int n = 0; n < count / 10; n++) step(n);
    resident_bytes();
    long heap = heap_bytes(), resident = resident_bytes();
    for (int n = 0; n < count; n++) step(n);
    CHECK(heap_bytes() - heap < SLACK_BYTES && resident_bytes() - resident < RESIDENT_SLACK_BYTES);
    for (int n = 0; n < 1000 && thread_count() != threads; n++) usleep(1000); /* a joined thread is listed a while */
    CHECK(thread_count() == threads);
}

int main(void) {
    shared = create(&(tw_options){.threads = 2});
    check_flat(two_calls, 50000, 2);
    net_destroy(shared);
    check_flat(one_model, 1000, 1);
}
