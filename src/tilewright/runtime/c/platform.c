/* Everything that the runtime asks of the operating system. */
#define _GNU_SOURCE
#include "runtime.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>
#ifdef __APPLE__
#include <sys/sysctl.h>
#endif
#ifdef __x86_64__
#include <cpuid.h>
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

int64_t tw_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ll + now.tv_nsec;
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

/* The size of a core's first or second data cache, or 0 if unknown. */
int64_t tw_cache_bytes(int level) {
    int64_t bytes = 0;
#if defined(_SC_LEVEL2_CACHE_SIZE)
    bytes = sysconf(level == 1 ? _SC_LEVEL1_DCACHE_SIZE : _SC_LEVEL2_CACHE_SIZE);
#elif defined(__APPLE__)
    size_t width = sizeof bytes;
    sysctlbyname(level == 1 ? "hw.l1dcachesize" : "hw.l2cachesize", &bytes, &width, 0, 0);
#endif
    return bytes > 0 ? bytes : 0;
}

/* Drops some memory from every cache of every core. */
void tw_evict(const char *memory, int64_t bytes) {
#if defined(__x86_64__)
    static int overlaps = -1; /* whether there is clflushopt, which does not wait for each line */
    unsigned a, b, c, d;
    if (overlaps < 0) overlaps = __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b & bit_CLFLUSHOPT);
    for (int64_t at = 0; at < bytes; at += TW_ALIGNMENT) {
        if (overlaps) __asm__ volatile("clflushopt %0" : : "m"(memory[at]));
        else __asm__ volatile("clflush %0" : : "m"(memory[at]));
    }
    __asm__ volatile("mfence" : : : "memory");
#elif defined(__aarch64__)
    for (int64_t at = 0; at < bytes; at += TW_ALIGNMENT) __asm__ volatile("dc civac, %0" : : "r"(memory + at));
    __asm__ volatile("dsb sy" : : : "memory");
#endif
}

int tw_start_thread(void *(*function)(void *), void *argument) {
    /* Signals are for the program's own threads. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    int started = !pthread_create(&thread, 0, function, argument);
    pthread_sigmask(SIG_SETMASK, &before, 0);
    if (started) pthread_detach(thread);
    return started;
}

void tw_pause(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

void tw_yield(void) { sched_yield(); }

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
