/* What the programs that time MPI share. */

#define _GNU_SOURCE
#include <mpi.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD
enum { BATCHES = 7 };

static int rank, ranks;

static _Noreturn void fail(const char *why) {
    fprintf(stderr, "%s\n", why);
    MPI_Abort(WORLD, 1);
    exit(1);
}

static void pin(void) {
    cpu_set_t allowed, chosen;
    if (sched_getaffinity(0, sizeof allowed, &allowed)) fail("cannot read the CPU affinity");
    CPU_ZERO(&chosen);
    for (int cpu = 0, skip = rank % CPU_COUNT(&allowed); cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed) && skip-- == 0) CPU_SET(cpu, &chosen);
    if (sched_setaffinity(0, sizeof chosen, &chosen)) fail("cannot set the CPU affinity");
}

static int ascending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static double median(double seconds[BATCHES]) {
    qsort(seconds, BATCHES, sizeof *seconds, ascending);
    return seconds[BATCHES / 2];
}
