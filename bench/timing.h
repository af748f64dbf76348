/* What every timing program shares: its place in the job, its core, the clock and medians. */

#pragma once
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static int rank, ranks, cores;

/* The launcher ends the other ranks. */
__attribute__((noreturn)) static void fail(const char *why) {
    fprintf(stderr, "%s\n", why);
    exit(1);
}

static void pin(void) {
    cpu_set_t allowed, chosen;
    if (sched_getaffinity(0, sizeof allowed, &allowed)) fail("cannot read the CPU affinity");
    cores = CPU_COUNT(&allowed);
    CPU_ZERO(&chosen);
    for (int cpu = 0, skip = rank % cores; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed) && skip-- == 0) CPU_SET(cpu, &chosen);
    if (sched_setaffinity(0, sizeof chosen, &chosen)) fail("cannot set the CPU affinity");
}

static inline double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static int ascending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static double median(double *seconds, int count) {
    qsort(seconds, count, sizeof *seconds, ascending);
    return seconds[count / 2];
}
