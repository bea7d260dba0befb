/* Intel's AMX in plain C, from the Software Developer's Manual. Where the processor would raise an exception, the
 * instruction does nothing, and the first such fault is kept for the test to take. */
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>

enum { REGISTERS = 8, NAMES = 16, MAX_ROWS = 16, MAX_BYTES = 64, BYTES_AT = 16, ROWS_AT = 48 };

typedef struct {
    int rows, bytes;
    uint8_t data[MAX_ROWS][MAX_BYTES];
} tile;

static _Thread_local tile tiles[REGISTERS];
static _Thread_local int is_configured;
static atomic_int has_permission, configured_threads, multiplications;
static const char *_Atomic first_fault;

void set_permission(int is_granted) { has_permission = is_granted; }
const char *take_fault(void) { return atomic_exchange(&first_fault, 0); }
int take_multiplications(void) { return atomic_exchange(&multiplications, 0); }
int threads_with_tiles(void) { return configured_threads; }

static int fails(int condition, const char *fault) {
    const char *none = 0;
    if (condition) atomic_compare_exchange_strong(&first_fault, &none, fault);
    return condition;
}

void tilerelease(void) {
    configured_threads -= is_configured;
    is_configured = 0;
    memset(tiles, 0, sizeof tiles);
}

void ldtilecfg(const uint8_t *configuration) {
    tilerelease();
    if (fails(configuration[0] > 1, "unknown palette") || !configuration[0]) return;
    for (int n = 1; n < BYTES_AT; n++)
        if (fails(configuration[n], "a reserved byte or the start row is set")) return;
    for (int n = 0; n < NAMES; n++) {
        int bytes = configuration[BYTES_AT + 2 * n] | configuration[BYTES_AT + 2 * n + 1] << 8;
        int rows = configuration[ROWS_AT + n], exists = n < REGISTERS;
        if (fails(rows > MAX_ROWS * exists || bytes > MAX_BYTES * exists || !rows != !bytes, "invalid shape")) return;
        if (exists) tiles[n].rows = rows, tiles[n].bytes = bytes;
    }
    is_configured = 1;
    configured_threads++;
}

/* A caller sets only the low byte of a register's number. */
static tile *usable(unsigned number) {
    number &= 0xff;
    if (fails(!has_permission, "no permission")) return 0;
    if (fails(!is_configured || number >= REGISTERS || !tiles[number].rows, "unconfigured tile")) return 0;
    return fails(tiles[number].bytes % 4, "a row is not whole words") ? 0 : &tiles[number];
}

void tilezero(unsigned number) {
    tile *t = usable(number);
    if (t) memset(t->data, 0, sizeof t->data);
}

void tileloadd64(unsigned number, const uint8_t *first, int64_t stride) {
    tile *t = usable(number);
    for (int row = 0; t && row < t->rows; row++) memcpy(t->data[row], first + row * stride, (size_t)t->bytes);
}

void tilestored64(unsigned number, uint8_t *first, int64_t stride) {
    tile *t = usable(number);
    for (int row = 0; t && row < t->rows; row++) memcpy(first + row * stride, t->data[row], (size_t)t->bytes);
}

typedef uint32_t word_product(uint32_t total, uint32_t left, uint32_t right);

static uint32_t word_at(const tile *t, int row, int column) {
    uint32_t word;
    memcpy(&word, &t->data[row][4 * column], sizeof word);
    return word;
}

static inline void multiply(unsigned sums, unsigned left, unsigned right, word_product *add) {
    tile *c = usable(sums), *a = usable(left), *b = usable(right);
    if (!c || !a || !b || fails(c == a || c == b || a == b, "a tile is named twice")) return;
    if (fails(c->rows != a->rows || c->bytes != b->bytes || a->bytes != 4 * b->rows, "mismatched shapes")) return;
    multiplications++;
    for (int m = 0; m < c->rows; m++)
        for (int n = 0; n < c->bytes / 4; n++) {
            uint32_t total = word_at(c, m, n);
            for (int k = 0; k < b->rows; k++) total = add(total, word_at(a, m, k), word_at(b, k, n));
            memcpy(&c->data[m][4 * n], &total, sizeof total);
        }
}

static uint32_t unsigned_by_signed(uint32_t total, uint32_t left, uint32_t right) {
    for (int at = 0; at < 32; at += 8) total += (uint32_t)((uint8_t)(left >> at) * (int8_t)(right >> at));
    return total;
}

static uint32_t signed_by_signed(uint32_t total, uint32_t left, uint32_t right) {
    for (int at = 0; at < 32; at += 8) total += (uint32_t)((int8_t)(left >> at) * (int8_t)(right >> at));
    return total;
}

/* Subnormal numbers count as zero. */
static float as_float(uint32_t bits) {
    float x;
    bits = bits & 0x7f800000 ? bits : bits & 0x80000000;
    memcpy(&x, &bits, sizeof x);
    return x;
}

static uint32_t bfloat_by_bfloat(uint32_t total, uint32_t left, uint32_t right) {
    float sum = as_float(total) + as_float(left << 16) * as_float(right << 16);
    sum += as_float(left & 0xffff0000) * as_float(right & 0xffff0000);
    memcpy(&total, &sum, sizeof total);
    return total;
}

void tdpbusd(unsigned sums, unsigned left, unsigned right) { multiply(sums, left, right, unsigned_by_signed); }
void tdpbssd(unsigned sums, unsigned left, unsigned right) { multiply(sums, left, right, signed_by_signed); }
void tdpbf16ps(unsigned sums, unsigned left, unsigned right) { multiply(sums, left, right, bfloat_by_bfloat); }
