/* All-reduce among ranks that share cores, and yield while they wait. The ways:
 *
 *   split   every rank copies a chunk to its slot, sums one part of all the slots, and collects the sums
 *   pooled  the ranks of a core add into one slot as they come, and every rank sums the cores' slots.
 *           It moves the least, but its order of addition changes from call to call
 */

#include "job.h"

enum { SPLIT, POOLED };
static const char *const WAYS[] = {"split", "pooled", NULL};

enum { CHUNK = (256 << 10) / sizeof(float) };

/* By rank or core; then by turn, so that one can be filled while the other is still read. */
static struct slot {
    int is_taken, arrivals;
    _Alignas(128) float data[CHUNK];
} (*slots)[2];

static void split(float *data, size_t len, int turn) {
    size_t start = len * rank / ranks, part = len * (rank + 1) / ranks - start;
    float *own = slots[rank][turn].data;
    memcpy(own, data, len * sizeof(float));
    barrier();
    for (int other = 0; other < ranks; other++)
        if (other != rank) sum(own + start, own + start, slots[other][turn].data + start, part);
    barrier();
    for (int other = 0; other < ranks; other++) {
        size_t from = len * other / ranks, to = len * (other + 1) / ranks;
        memcpy(data + from, slots[other][turn].data + from, (to - from) * sizeof(float));
    }
}

static void pool(float *data, size_t len, int turn) {
    int core = rank % cores, pools = least(cores, ranks), members = (ranks - core + cores - 1) / cores;
    struct slot *own = &slots[core][turn];
    while (__atomic_exchange_n(&own->is_taken, 1, __ATOMIC_ACQUIRE)) sched_yield();
    if (own->arrivals == 0) memcpy(own->data, data, len * sizeof(float));
    else sum(own->data, own->data, data, len);
    own->arrivals = (own->arrivals + 1) % members;
    __atomic_store_n(&own->is_taken, 0, __ATOMIC_RELEASE);
    barrier();
    if (pools == 1) memcpy(data, own->data, len * sizeof(float));
    for (int other = 1; other < pools; other++)
        sum(data, other == 1 ? slots[0][turn].data : data, slots[other][turn].data, len);
}

static void run(const struct call *c) {
    static int turn;
    if (c->op != ALL_REDUCE) fail("there is no bare loop for this call");
    for (size_t at = 0; at < c->count; at += CHUNK)
        (way == SPLIT ? split : pool)(c->input + at, least(CHUNK, c->count - at), turn ^= 1);
}

int main(int argc, char **argv) {
    slots = share(MOST_RANKS * sizeof *slots);
    start_ranks(argc, argv, WAYS, MOST_RANKS);
    sweep(argv + 3);
}
