/* Calls `net` and `other`, which triples where `net` doubles: two_models NET_WEIGHTS OTHER_WEIGHTS */
#include "calls.h"
#include "other.h"

int main(int argc, char **argv) {
    net_handle *first;
    other_handle *second;
    CHECK(argc == 3 && other_create(argv[1], 0, &second, 0) == TW_BAD_WEIGHTS);
    CHECK(!net_create(argv[1], 0, &first, 0) && !other_create(argv[2], 0, &second, 0));
    static call c;
    prepare(&c, MAX_ROWS, 0);
    CHECK(!other_run_into(second, c.in, 2, c.out, 2, 0));
    for (int n = 0; n < MAX_ROWS * WIDTH; n++) CHECK(c.y[n] == 3 * c.x[n ^ (WIDTH - 1)]);
    check_call(first, &c);
    other_destroy(second);
    check_call(first, &c);
    net_destroy(first);
}
