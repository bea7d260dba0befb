// Runs the threads of each block as fibers, and stops at anything that a GPU would leave to chance.
//
// Kernels are compiled with -fsanitize=thread, which has them report each access. The hooks are those at the end of
// this file, and not the sanitizer's: they know of blocks, barriers and copies in the background.
#include <setjmp.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>

#include <vector>

#include "emulator.h"

constexpr int MAX_THREADS = 1024, MAX_SHARED = 256 << 10, STACK_BYTES = 512 << 10, WARP = 32;
constexpr u8 POISON = 0xff;  // NaN in every type of float
alignas(16) u8 shared[MAX_SHARED];

namespace {

// Time goes on at each barrier, and between blocks.
struct Access {
    u32 time;
    int thread;
};
constexpr int SEVERAL = -1, IN_FLIGHT = -2;

struct History {  // of a byte
    Access write, read;
};

struct Region {
    u8 *start;
    i64 size;
    History *history;
};

struct Transfer {
    u8 *target, contents[16];
    int size, group;
};

enum State { READY, AT_BARRIER, IN_WARP, DONE };

struct Thread {
    jmp_buf place;
    u8 *stack;
    State state;
    int line, groups, exchanges;
    bool has_inputs;
    std::vector<Transfer> transfers;
    u32 offered[2][6];  // to its warp, in turn, as the others may still be reading the last
} threads[MAX_THREADS];

History shared_history[MAX_SHARED];
std::vector<Region> regions;  // shared memory is the first
const i64 *arguments;
void (*kernel)();
int block, current, thread_count;
u32 now, block_start, launch_start;
jmp_buf scheduler, escape;
char report[200];

[[noreturn]] void fault(const char *what) {
    snprintf(report, sizeof report, "%s, in thread %d of block %d", what, current, block);
    _longjmp(escape, 1);
}

void suspend(State state, int line) {
    threads[current].state = state, threads[current].line = line;
    if (!_setjmp(threads[current].place)) _longjmp(scheduler, 1);
}

void run_forever() {
    for (;;) {
        suspend(DONE, 0);
        kernel();
        if (!threads[current].transfers.empty()) fault("a background copy is never awaited");
        if (!threads[current].has_inputs) fault("the kernel ends without awaiting its inputs");
    }
}

// Only the first entry takes a context, whose switches are system calls.
void create(Thread &thread) {
    static ucontext_t context;
    if (!thread.stack) thread.stack = new u8[STACK_BYTES];
    getcontext(&context);
    context.uc_stack.ss_sp = thread.stack, context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, run_forever, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
}

void resume(int number) {
    if (threads[current = number].state != READY) return;
    if (!_setjmp(scheduler)) _longjmp(threads[current].place, 1);
}

bool release(int first, int count, State state) {
    for (int n = first; n < first + count; n++)
        if (n >= thread_count || threads[n].state != state || threads[n].line != threads[first].line) return false;
    for (int n = first; n < first + count; n++) threads[n].state = READY;
    return true;
}

void run_block(bool has_inputs) {
    block_start = ++now;
    memset(shared, POISON, regions[0].size);
    for (int n = 0; n < thread_count; n++) {
        threads[n].state = READY, threads[n].groups = threads[n].exchanges = 0, threads[n].has_inputs = has_inputs;
        threads[n].transfers.clear();
    }
    for (;; now++) {
        for (int turn = 0, warps = (thread_count + WARP - 1) / WARP; turn < warps; turn++) {
            int first = (now % 2 ? warps - 1 - turn : turn) * WARP;
            do
                for (int n = 0; n < WARP; n++)
                    if (int number = first + (now % 2 ? WARP - 1 - n : n); number < thread_count) resume(number);
            while (release(first, WARP, IN_WARP));
        }
        if (release(0, thread_count, AT_BARRIER)) continue;
        for (current = 0; current < thread_count; current++)
            if (threads[current].state != DONE)
                fault(threads[current].state == IN_WARP ? "only part of a warp reaches an exchange"
                                                        : "only some threads reach a barrier");
        return;
    }
}

// Returns the history of the first byte, or null for a thread's own memory.
inline History *touch(const void *address, u64 size, bool is_write) {
    Thread &thread = threads[current];
    if (u64((u8 *)address - thread.stack) < STACK_BYTES) return nullptr;
    if ((u64)address % size) fault("an access is misaligned");
    for (Region &region : regions) {
        i64 offset = (u8 *)address - region.start;
        if (offset < 0 || offset + (i64)size > region.size) continue;
        bool is_global = region.start != shared;
        auto is_foreign = [&](Access a) { return is_global && a.time >= launch_start && a.time < block_start; };
        auto is_unordered = [&](Access a) { return is_foreign(a) || (a.time == now && a.thread != current); };
        for (History *byte = region.history + offset, *end = byte + size; byte < end; byte++) {
            if (byte->write.thread == IN_FLIGHT && byte->write.time >= block_start)
                fault("a race with a background copy");
            if (is_unordered(byte->write) || (is_write && is_unordered(byte->read)))
                fault(is_global ? "a race in global memory" : "a race in shared memory");
            if (is_global && !thread.has_inputs && (is_write || byte->write.time))
                fault("a race with the kernel before");
            if (is_write)
                byte->write = {now, current};
            else if (!is_foreign(byte->read))  // another block's read races with any later write
                byte->read = {now, is_unordered(byte->read) ? SEVERAL : current};
        }
        return region.history + offset;
    }
    fault(is_write ? "a write is out of range" : "a read is out of range");
}

// Returns which of their two offers the threads of the warp have made.
int meet_warp(const void *offer, int size, int line) {
    int turn = threads[current].exchanges++ % 2;
    memcpy(threads[current].offered[turn], offer, size);
    suspend(IN_WARP, line);
    return turn;
}

// mma.m16n8k16, with the fragments that the PTX manual gives for .f16 and .bf16. A lane is in group `lane / 4`.
void multiply(float *const (&sums)[4], const i32 (&words)[6], float (*widen)(u16), int line) {
    int turn = meet_warp(words, sizeof words, line), lane = current % WARP;
    float a[16][16], b[16][8];
    for (int other = 0; other < WARP; other++) {
        const u32 *offered = threads[current - lane + other].offered[turn];
        auto element = [&](int i) { return widen(offered[i / 2] >> i % 2 * 16); };
        int group = other >> 2, member = other % 4;
        for (int i = 0; i < 8 && group == lane >> 2; i++)
            a[i < 2 || (4 <= i && i < 6) ? group : group + 8][member * 2 + (i & 1) + (i < 4 ? 0 : 8)] = element(i);
        for (int i = 0; i < 4 && group / 2 == lane % 4; i++)
            b[member * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] = element(8 + i);
    }
    for (int i = 0; i < 4; i++)
        for (int k = 0; k < 16; k++) *sums[i] += a[(lane >> 2) + (i < 2 ? 0 : 8)][k] * b[k][lane % 4 * 2 + (i & 1)];
}

#ifdef __aarch64__
typedef __fp16 Half;
#else
typedef _Float16 Half;
#endif

}  // namespace

u32 block_number() { return block; }
u32 thread_number() { return current; }
i64 argument(int n) { return arguments[n]; }
float from_half(u16 bits) { return __builtin_bit_cast(Half, bits); }
u16 to_half(float x) { return __builtin_bit_cast(u16, (Half)x); }
void __syncthreads(int line) { suspend(AT_BARRIER, line); }
void commit() { threads[current].groups++; }
void await_inputs() { threads[current].has_inputs = true; }

int fail(int *failure, int site, int message) {
    if (!failure[0]) failure[0] = message, failure[1] = site;
    return 0;
}

void move(void *target, const void *source, int size, bool condition, bool in_background) {
    if (size > 16 || (u64)target % size || (condition && (u64)source % size)) fault("an access is misaligned");
    Transfer transfer = {(u8 *)target, {}, size, threads[current].groups};
    if (condition) touch(source, size, false), memcpy(transfer.contents, source, size);
    History *history = touch(target, size, true);
    if (!in_background) return (void)memcpy(target, transfer.contents, size);
    if (u64((u8 *)target - shared) >= MAX_SHARED || (condition && u64((u8 *)source - shared) < MAX_SHARED))
        fault("a background copy is not from global to shared memory");
    for (int n = 0; n < size; n++) history[n].write.thread = IN_FLIGHT;
    threads[current].transfers.push_back(transfer);
}

// A copy lands at the last moment that it may.
void await_groups(int unfinished) {
    std::vector<Transfer> &transfers = threads[current].transfers;
    auto next = transfers.begin();
    for (; next != transfers.end() && next->group < threads[current].groups - unfinished; next++) {
        memcpy(next->target, next->contents, next->size);
        for (int n = 0; n < next->size; n++) shared_history[next->target - shared + n].write = {now, current};
    }
    transfers.erase(transfers.begin(), next);
}

void exchange(void *value, int size, int distance, int line) {
    if (distance >= WARP) fault("a shuffle reaches beyond its warp");
    int turn = meet_warp(value, size, line);
    memcpy(value, threads[current ^ distance].offered[turn], size);
}

#define DEFINE_MULTIPLY(name, widen)                                                                                   \
    void name(float &c0, float &c1, float &c2, float &c3, i32 a0, i32 a1, i32 a2, i32 a3, i32 b0, i32 b1, int line) {  \
        multiply({&c0, &c1, &c2, &c3}, {a0, a1, a2, a3, b0, b1}, widen, line);                                         \
    }
DEFINE_MULTIPLY(multiply_float16, from_half)
DEFINE_MULTIPLY(multiply_bfloat16, [](u16 bits) { return as_float((u32)bits << 16); })

extern "C" {

// Returns the first fault, or null. `memory` is all that the kernel may touch.
const char *launch(void (*entry)(), const i64 *given, const Region *memory, int memory_count, int blocks, int count,
                   int shared_bytes, int overlaps_launches) {
    static int created;
    regions.assign(memory, memory + memory_count);
    regions.insert(regions.begin(), {shared, shared_bytes, shared_history});
    kernel = entry, arguments = given, thread_count = count, launch_start = ++now;
    if (_setjmp(escape)) return created = 0, report;  // the fibers are left in mid-kernel
    for (; created < count; created++) create(threads[current = created]);
    for (block = 0; block < blocks; block++) run_block(!overlaps_launches);
    return nullptr;
}

#define DEFINE_HOOKS(size)                                                                                             \
    void __tsan_read##size(void *address) { touch(address, size, false); }                                             \
    void __tsan_write##size(void *address) { touch(address, size, true); }
DEFINE_HOOKS(1) DEFINE_HOOKS(2) DEFINE_HOOKS(4) DEFINE_HOOKS(8)
void __tsan_init() {}
void __ubsan_handle_out_of_bounds() { fault("an index into registers is out of range"); }
}
