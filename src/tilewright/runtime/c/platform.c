/* Everything that the runtime asks of the processor and the operating system: Windows, or else POSIX. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#ifndef _CRT_RAND_S
#define _CRT_RAND_S /* for Windows' rand_s */
#endif
#include "runtime.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The processor */

#if defined(__x86_64__) || defined(_M_X64)

#ifdef _MSC_VER
#include <intrin.h>
static void ask_processor(int leaf, int part, int words[4]) { __cpuidex(words, leaf, part); }
static uint64_t saved_registers(void) { return _xgetbv(0); }
static void flush_line(const char *line, int overlaps) { overlaps ? _mm_clflushopt((void *)line) : _mm_clflush(line); }
#else
#include <emmintrin.h>
static void ask_processor(int leaf, int part, int words[4]) {
    __asm__ volatile("cpuid" : "=a"(words[0]), "=b"(words[1]), "=c"(words[2]), "=d"(words[3]) : "a"(leaf), "c"(part));
}
static uint64_t saved_registers(void) {
    uint32_t low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}
static void flush_line(const char *line, int overlaps) {
    if (overlaps) __asm__ volatile("clflushopt %0" : : "m"(*line));
    else _mm_clflush(line);
}
#endif

/* Whether a word of one of CPUID's leaves has all these bits. */
static int has_bits(uint32_t leaf, int word, uint32_t bits) {
    int words[4];
    ask_processor((int)(leaf & 0x80000000), 0, words);
    if ((uint32_t)words[0] < leaf) return 0;
    ask_processor((int)leaf, 0, words);
    return ((uint32_t)words[word] & bits) == bits;
}

int tw_processor_level(void) {
    enum { EBX = 1, ECX = 2, AVX_STATE = 0x06, AVX512_STATE = 0xe6 };
    /* SSE3, SSSE3, CMPXCHG16B, SSE4.1, SSE4.2, POPCNT */
    if (!has_bits(1, ECX, 1u | 1u << 9 | 1u << 13 | 1u << 19 | 1u << 20 | 1u << 23)) return 1;
    /* FMA, MOVBE, OSXSAVE, AVX, F16C; BMI, AVX2, BMI2; LZCNT. The system must also save the wider registers. */
    if (!has_bits(1, ECX, 1u << 12 | 1u << 22 | 1u << 27 | 1u << 28 | 1u << 29) ||
        !has_bits(7, EBX, 1u << 3 | 1u << 5 | 1u << 8) || !has_bits(0x80000001, ECX, 1u << 5) ||
        (saved_registers() & AVX_STATE) != AVX_STATE)
        return 2;
    /* AVX-512 F, DQ, CD, BW, VL */
    if (!has_bits(7, EBX, 1u << 16 | 1u << 17 | 1u << 28 | 1u << 30 | 1u << 31)) return 3;
#ifdef __APPLE__
    return 4; /* macOS starts to save these registers when a thread first uses them */
#else
    return (saved_registers() & AVX512_STATE) == AVX512_STATE ? 4 : 3;
#endif
}

#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
/* The permission is for all the threads of the process. It is refused if one has too small a stack for signals. */
static int may_use_tiles(void) {
    enum { ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18 };
    return !syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA);
}
#elif defined(_WIN32)
static int may_use_tiles(void) { return 1; } /* Windows makes room for them when a thread first uses them */
#else
static int may_use_tiles(void) { return 0; }
#endif

static int tile_extensions(int wanted) {
    enum { EDX = 3, TILE_STATE = 0x60000 };
    wanted &= has_bits(7, EDX, 1u << 24 | 1u << 25) * TW_AMX_INT8 | has_bits(7, EDX, 1u << 24 | 1u << 22) * TW_AMX_BF16;
    return wanted && (saved_registers() & TILE_STATE) == TILE_STATE && may_use_tiles() ? wanted : 0;
}

int tw_processor_extensions(int wanted) {
    int first[4], second[4] = {0};
    if (tw_processor_level() < 3) return 0;
    ask_processor(7, 0, first);
    if (first[0] >= 1) ask_processor(7, 1, second);
    int wide = (first[2] >> 11 & 1) * TW_AVX512_VNNI | (second[0] >> 5 & 1) * TW_AVX512_BF16;
    int found = (second[0] >> 4 & 1) * TW_AVX_VNNI | (tw_processor_level() == 4 ? wide | tile_extensions(wanted) : 0);
    return found & wanted;
}

void tw_evict(const char *memory, int64_t bytes) {
    static int overlaps = -1; /* whether there is CLFLUSHOPT, which does not wait for each line */
    if (overlaps < 0) overlaps = has_bits(7, 1, 1u << 23);
    for (int64_t at = 0; at < bytes; at += TW_ALIGNMENT) flush_line(memory + at, overlaps);
    _mm_mfence();
}

void tw_pause(void) { _mm_pause(); }

#elif defined(__aarch64__)

int tw_processor_level(void) { return 1; }

#if defined(__linux__)
#include <sys/auxv.h>
int tw_processor_extensions(int wanted) {
    int first = (int)getauxval(AT_HWCAP), second = (int)getauxval(AT_HWCAP2);
    int matrices = (second >> 13 & 1) * TW_ARM_I8MM | (second >> 14 & 1) * TW_ARM_BF16;
    return ((first >> 20 & 1) * TW_ARM_DOT | matrices) & wanted;
}
#elif defined(__APPLE__)
#include <sys/sysctl.h>
static int has_feature(const char *name) {
    int value = 0;
    size_t width = sizeof value;
    return !sysctlbyname(name, &value, &width, 0, 0) && value;
}
int tw_processor_extensions(int wanted) {
    int matrices = has_feature("hw.optional.arm.FEAT_I8MM") * TW_ARM_I8MM |
                   has_feature("hw.optional.arm.FEAT_BF16") * TW_ARM_BF16;
    return (TW_ARM_DOT | matrices) & wanted;
}
#elif defined(__ARM_FEATURE_DOTPROD)
int tw_processor_extensions(int wanted) { return TW_ARM_DOT & wanted; }
#else
int tw_processor_extensions(int wanted) { return (void)wanted, 0; }
#endif

void tw_evict(const char *memory, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += TW_ALIGNMENT) __asm__ volatile("dc civac, %0" : : "r"(memory + at));
    __asm__ volatile("dsb sy" : : : "memory");
}

void tw_pause(void) { __asm__ volatile("yield"); }

#else
#error "tilewright runs on x86-64 and AArch64"
#endif

/* The operating system */

#ifdef _WIN32

#define WIN32_LEAN_AND_MEAN
#include <malloc.h>
#include <process.h>
#include <windows.h>

void *tw_allocate(int64_t bytes) { return bytes < 0 ? 0 : _aligned_malloc((size_t)bytes + 1, 2 * TW_ALIGNMENT); }

void tw_free(void *memory) { _aligned_free(memory); }

void tw_free_to_system(void *memory, int64_t bytes) { (void)bytes, tw_free(memory); } /* it keeps no large block */

void *tw_open_to_read(const char *path) {
    int length = MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path, -1, 0, 0);
    wchar_t *wide = length ? malloc((size_t)length * sizeof *wide) : 0;
    int is_converted = wide && MultiByteToWideChar(CP_UTF8, 0, path, -1, wide, length);
    FILE *file = is_converted ? _wfopen(wide, L"rb") : fopen(path, "rb");
    free(wide);
    return file;
}

int64_t tw_now(void) {
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&rate);
    return ticks.QuadPart / rate.QuadPart * 1000000000 + ticks.QuadPart % rate.QuadPart * 1000000000 / rate.QuadPart;
}

uint64_t tw_new_seed(void) {
    unsigned low = 0, high = 0;
    int failed = rand_s(&low) || rand_s(&high);
    return failed ? (uint64_t)tw_now() ^ (uint64_t)GetCurrentProcessId() << 32 : (uint64_t)high << 32 | low;
}

/* Cores are numbered within the thread's group of up to 64. */
int tw_get_affinity(tw_core_set *cores) {
    GROUP_AFFINITY affinity;
    DWORD_PTR allowed, all;
    if (!GetThreadGroupAffinity(GetCurrentThread(), &affinity)) return 0;
    *cores = (tw_core_set){{affinity.Mask}};
    if (GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all) && allowed) cores->bits[0] &= allowed;
    return 1;
}

int tw_set_affinity(const tw_core_set *cores) { return SetThreadAffinityMask(GetCurrentThread(), cores->bits[0]) != 0; }

int tw_usable_cores(void) {
    tw_core_set cores;
    int count = 0;
    for (uint64_t bits = tw_get_affinity(&cores) ? cores.bits[0] : 0; bits; bits &= bits - 1) count++;
    return count ? count : 1;
}

/* The first of the system's records that describes a core's data cache of some level, or with level 0 the core. */
static int describe_core(int core, int level, SYSTEM_LOGICAL_PROCESSOR_INFORMATION *found) {
    DWORD bytes = 0;
    GetLogicalProcessorInformation(0, &bytes);
    SYSTEM_LOGICAL_PROCESSOR_INFORMATION *records = malloc(bytes);
    size_t count = records && GetLogicalProcessorInformation(records, &bytes) ? bytes / sizeof *records : 0, n = 0;
    for (; n < count; n++) {
        *found = records[n];
        int is_cache = found->Relationship == RelationCache && found->Cache.Type != CacheInstruction;
        if (found->ProcessorMask >> core & 1 &&
            (level ? is_cache && found->Cache.Level == level : found->Relationship == RelationProcessorCore))
            break;
    }
    free(records);
    return n < count;
}

int64_t tw_cache_bytes(int level) {
    SYSTEM_LOGICAL_PROCESSOR_INFORMATION found;
    return describe_core(0, level, &found) ? found.Cache.Size : 0;
}

int tw_first_sibling(int core) {
    SYSTEM_LOGICAL_PROCESSOR_INFORMATION found;
    if (!describe_core(core, 0, &found)) return core;
    int first = 0;
    while (!(found.ProcessorMask >> first & 1)) first++;
    return first;
}

struct tw_thread {
    void (*function)(void *);
    void *argument;
    HANDLE handle;
};

static unsigned __stdcall thread_main(void *thread) {
    ((tw_thread *)thread)->function(((tw_thread *)thread)->argument);
    return 0;
}

tw_thread *tw_thread_start(void (*function)(void *), void *argument) {
    tw_thread *thread = malloc(sizeof *thread);
    if (!thread) return 0;
    *thread = (tw_thread){function, argument, 0};
    if ((thread->handle = (HANDLE)_beginthreadex(0, 0, thread_main, thread, 0, 0))) return thread;
    free(thread);
    return 0;
}

void tw_thread_join(tw_thread *thread) {
    WaitForSingleObject(thread->handle, INFINITE);
    CloseHandle(thread->handle);
    free(thread);
}

void tw_yield(void) { SwitchToThread(); }

void tw_sleep(int64_t nanoseconds) { Sleep((DWORD)(nanoseconds / 1000000)); }

int tw_fork_count(void) { return 0; }

struct tw_signal {
    SRWLOCK lock;
    CONDITION_VARIABLE condition;
};

tw_signal *tw_signal_create(void) {
    tw_signal *signal = malloc(sizeof *signal);
    if (signal) *signal = (tw_signal){SRWLOCK_INIT, CONDITION_VARIABLE_INIT};
    return signal;
}

void tw_signal_destroy(tw_signal *signal) { free(signal); }

void tw_signal_wait(tw_signal *signal, int (*ready)(void *), void *argument) {
    AcquireSRWLockExclusive(&signal->lock);
    while (!ready(argument)) SleepConditionVariableSRW(&signal->condition, &signal->lock, INFINITE, 0);
    ReleaseSRWLockExclusive(&signal->lock);
}

void tw_signal_raise(tw_signal *signal) {
    AcquireSRWLockExclusive(&signal->lock);
    WakeAllConditionVariable(&signal->condition);
    ReleaseSRWLockExclusive(&signal->lock);
}

#else

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>
#ifdef __APPLE__
#include <sys/sysctl.h>
#endif

enum { HUGE_PAGE = 2 << 20, PATH_BYTES = 4096 };

void *tw_allocate(int64_t bytes) {
    void *memory;
    if (bytes < 0 || posix_memalign(&memory, bytes >= HUGE_PAGE ? HUGE_PAGE : 2 * TW_ALIGNMENT, (size_t)bytes + 1))
        return 0;
#ifdef MADV_HUGEPAGE
    if (bytes >= HUGE_PAGE) madvise(memory, (size_t)bytes, MADV_HUGEPAGE);
#endif
    return memory;
}

void tw_free(void *memory) { free(memory); }

/* glibc may keep blocks of up to 32 MB resident after they are freed, in a heap for each thread. */
void tw_free_to_system(void *memory, int64_t bytes) {
    enum { WORTH_A_SYSTEM_CALL = 256 << 10 };
    if (bytes >= WORTH_A_SYSTEM_CALL) {
        uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE);
        uintptr_t first = ((uintptr_t)memory + page - 1) / page, end = ((uintptr_t)memory + (uintptr_t)bytes) / page;
        madvise((void *)(first * page), (end - first) * page, MADV_DONTNEED);
    }
    free(memory);
}

void *tw_open_to_read(const char *path) { return fopen(path, "rb"); }

int64_t tw_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ll + now.tv_nsec;
}

/* The clock and the process stand in where the system's generator is out of reach, as in some sandboxes. */
uint64_t tw_new_seed(void) {
    uint64_t seed;
    FILE *file = fopen("/dev/urandom", "rb");
    int is_read = file && !setvbuf(file, 0, _IONBF, 0) && fread(&seed, sizeof seed, 1, file) == 1;
    if (file) fclose(file);
    return is_read ? seed : (uint64_t)tw_now() ^ (uint64_t)getpid() << 40;
}

#ifdef __linux__
/* Reads up to two numbers from a file, and returns how many it found. */
static int read_numbers(const char *folder, const char *name, long long *first, long long *second) {
    char path[PATH_BYTES + 64];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "r");
    if (!file) return 0;
    int count = fscanf(file, "%lld %lld", first, second);
    fclose(file);
    return count;
}

static int within_quota(int cores, const char *folder) {
    long long quota, period, unused;
    int found = read_numbers(folder, "cpu.max", &quota, &period) == 2 ||
                (read_numbers(folder, "cpu.cfs_quota_us", &quota, &unused) == 1 &&
                 read_numbers(folder, "cpu.cfs_period_us", &period, &unused) == 1);
    return found && quota > 0 && period > 0 && quota / period < cores ? (int)((quota + period - 1) / period) : cores;
}

/* The tightest quota of this process's control groups and their parents, in either version of cgroups. */
static int within_quotas(int cores) {
    FILE *groups = fopen("/proc/self/cgroup", "r");
    if (!groups) return cores;
    for (char line[PATH_BYTES - 64], folder[PATH_BYTES]; fgets(line, sizeof line, groups);) {
        line[strcspn(line, "\n")] = 0;
        char *controllers = strchr(line, ':'), *path = controllers ? strchr(++controllers, ':') : 0;
        if (!path || (path != controllers && !strstr(controllers, "cpu:") && !strstr(controllers, "cpu,"))) continue;
        const char *root = path == controllers ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu";
        path++;
        for (char *end = path + strlen(path); end; end = strrchr(path, '/')) {
            *end = 0;
            snprintf(folder, sizeof folder, "%s%s", root, path);
            cores = within_quota(cores, folder);
        }
    }
    fclose(groups);
    return cores;
}

int tw_get_affinity(tw_core_set *cores) { return !sched_getaffinity(0, sizeof *cores, (cpu_set_t *)cores); }

int tw_set_affinity(const tw_core_set *cores) { return !sched_setaffinity(0, sizeof *cores, (const cpu_set_t *)cores); }

int tw_first_sibling(int core) {
    char folder[64];
    long long first, unused;
    snprintf(folder, sizeof folder, "/sys/devices/system/cpu/cpu%d/topology", core);
    return read_numbers(folder, "thread_siblings_list", &first, &unused) > 0 ? (int)first : core;
}
#else
int tw_get_affinity(tw_core_set *cores) { return (void)cores, 0; }

int tw_set_affinity(const tw_core_set *cores) { return (void)cores, 0; }

int tw_first_sibling(int core) { return core; }
#endif

int tw_usable_cores(void) {
    int cores = (int)sysconf(_SC_NPROCESSORS_ONLN);
#ifdef __linux__
    cpu_set_t allowed;
    if (!sched_getaffinity(0, sizeof allowed, &allowed)) cores = CPU_COUNT(&allowed);
    cores = within_quotas(cores);
#endif
    return cores > 0 ? cores : 1;
}

int64_t tw_cache_bytes(int level) {
    int64_t bytes = 0;
#if defined(_SC_LEVEL2_CACHE_SIZE)
    bytes = sysconf(level == 1 ? _SC_LEVEL1_DCACHE_SIZE : _SC_LEVEL2_CACHE_SIZE);
#elif defined(__APPLE__)
    size_t width = sizeof bytes;
    sysctlbyname(level == 1 ? "hw.l1dcachesize" : "hw.l2cachesize", &bytes, &width, 0, 0);
#else
    (void)level;
#endif
    return bytes > 0 ? bytes : 0;
}

struct tw_thread {
    void (*function)(void *);
    void *argument;
    pthread_t handle;
};

static void *thread_main(void *thread) {
    ((tw_thread *)thread)->function(((tw_thread *)thread)->argument);
    return 0;
}

tw_thread *tw_thread_start(void (*function)(void *), void *argument) {
    tw_thread *thread = malloc(sizeof *thread);
    if (!thread) return 0;
    *thread = (tw_thread){.function = function, .argument = argument};
    /* Signals are for the program's own threads. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failed = pthread_create(&thread->handle, 0, thread_main, thread);
    pthread_sigmask(SIG_SETMASK, &before, 0);
    if (failed) free(thread);
    return failed ? 0 : thread;
}

void tw_thread_join(tw_thread *thread) {
    pthread_join(thread->handle, 0);
    free(thread);
}

void tw_yield(void) { sched_yield(); }

void tw_sleep(int64_t nanoseconds) {
    nanosleep(&(struct timespec){.tv_sec = nanoseconds / 1000000000, .tv_nsec = nanoseconds % 1000000000}, 0);
}

static int forks;
static void count_fork(void) { forks++; }
static void watch_forks(void) { pthread_atfork(0, 0, count_fork); }

int tw_fork_count(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    return forks;
}

struct tw_signal {
    pthread_mutex_t mutex;
    pthread_cond_t condition;
};

tw_signal *tw_signal_create(void) {
    tw_signal *signal = malloc(sizeof *signal);
    if (signal) *signal = (tw_signal){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};
    return signal;
}

void tw_signal_destroy(tw_signal *signal) {
    pthread_cond_destroy(&signal->condition);
    pthread_mutex_destroy(&signal->mutex);
    free(signal);
}

void tw_signal_wait(tw_signal *signal, int (*ready)(void *), void *argument) {
    pthread_mutex_lock(&signal->mutex);
    while (!ready(argument)) pthread_cond_wait(&signal->condition, &signal->mutex);
    pthread_mutex_unlock(&signal->mutex);
}

void tw_signal_raise(tw_signal *signal) {
    pthread_mutex_lock(&signal->mutex);
    pthread_cond_broadcast(&signal->condition);
    pthread_mutex_unlock(&signal->mutex);
}

#endif
