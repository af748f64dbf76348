/* A job with no library: forked ranks that meet in shared memory.
 * Each program here is run as `PROGRAM RANKS WAY OP BYTES:BATCHES:CALLS...`. */

#pragma once
#include "../loop.h"

#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

/* Two cache lines each, since neighbouring lines are fetched together. */
static struct seat {
    long meetings;
    double seconds;
    const float *offered;
    pid_t pid;
} __attribute__((aligned(128))) *seats;

static long meetings;
static int way;

static inline size_t least(size_t a, size_t b) { return a < b ? a : b; }

static void *share(size_t bytes) {
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) fail("cannot map shared memory");
    return memory;
}

static inline void barrier(void) {
    long goal = ++meetings;
    __atomic_store_n(&seats[rank].meetings, goal, __ATOMIC_RELEASE);
    for (int other = 0; other < ranks; other++) {
        const long *theirs = &seats[other].meetings;
        if (other == rank) continue;
        if (ranks > cores)
            while (__atomic_load_n(theirs, __ATOMIC_ACQUIRE) < goal) sched_yield();
        else
            while (__atomic_load_n(theirs, __ATOMIC_ACQUIRE) < goal) {}
    }
}

static double slowest(double seconds) {
    seats[rank].seconds = seconds;
    barrier();
    for (int other = 0; other < ranks; other++)
        if (seats[other].seconds > seconds) seconds = seats[other].seconds;
    barrier();
    return seconds;
}

/* `to` may be `a`. */
static inline void sum(float *to, const float *a, const float *b, size_t len) {
#pragma GCC ivdep
    for (size_t i = 0; i < len; i++) to[i] = a[i] + b[i];
}

/* Returns in each rank. The first process only waits, and its exit ends any that are left. */
static void start_ranks(int argc, char **argv, const char *const *ways, int most) {
    if (argc < 4) fail("expected RANKS WAY OP BYTES:BATCHES:CALLS...");
    ranks = atoi(argv[1]);
    if (ranks < 2 || ranks > most) fail("this loop cannot run on that many ranks");
    way = position(argv[2], ways);
    seats = (struct seat *)share(ranks * sizeof *seats);
    for (rank = 0; rank < ranks; rank++) {
        pid_t child = fork();
        if (child < 0) fail("cannot fork");
        if (child > 0) continue;
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        /* Under Yama, this lets the ranks read each other. */
        prctl(PR_SET_PTRACER, getppid());
        seats[rank].pid = getpid();
        pin();
        barrier();
        return;
    }
    for (int status; wait(&status) > 0;)
        if (status) fail("a rank failed");
    exit(0);
}
