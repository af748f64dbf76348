// Usage: time_gloo RANKS WAY all-reduce BYTES:BATCHES:CALLS...
//
// Times the system's Gloo on loopback, with no Python around it. Its transport runs on a thread of its own,
// unless the way is "polling": that one blocks in its sends, so only small calls are safe.

#include "floors/job.h"

#include <gloo/allreduce.h>
#include <gloo/allreduce_ring.h>
#include <gloo/math.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/tcp/device.h>

enum { DEFAULT, BATCH, UNPINNED, POLLING };
static const char *const WAYS[] = {"default", "batch scheduling", "unpinned", "polling", NULL};

static std::shared_ptr<gloo::rendezvous::Context> context;

static void run(const struct call *c) {
    if (c->op != ALL_REDUCE) fail("only all-reduce is timed");
    if (way == POLLING) {
        // Made by the first call of each size, which is not timed, and kept until the process ends.
        static gloo::Algorithm *ring;
        static size_t count;
        if (count != c->count) ring = new gloo::AllreduceRing<float>(context, {c->input}, count = c->count);
        return ring->run();
    }
    gloo::AllreduceOptions options(context);
    options.setOutput(c->input, c->count);
    options.setReduceFunction([](void *to, const void *a, const void *b, size_t len) {
        sum((float *)to, (const float *)a, (const float *)b, len);
    });
    gloo::allreduce(options);
}

int main(int argc, char **argv) {
    const char *folder = getenv("STORE_FOLDER");
    if (!folder) fail("STORE_FOLDER must name an empty folder");
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed)) fail("cannot read the CPU affinity");
    start_ranks(argc, argv, WAYS, MOST_RANKS);
    if (way == UNPINNED && sched_setaffinity(0, sizeof allowed, &allowed)) fail("cannot set the CPU affinity");
    cores = 1; // The barrier then yields, as it must to Gloo's thread.
    struct sched_param priority = {};
    if (way == BATCH && sched_setscheduler(0, SCHED_BATCH, &priority)) fail("cannot change the scheduling");

    gloo::rendezvous::FileStore store(folder);
    auto device = gloo::transport::tcp::CreateDevice("127.0.0.1");
    context = std::make_shared<gloo::rendezvous::Context>(rank, ranks);
    context->connectFullMesh(store, device);
    for (int other = 0; way == POLLING && other < ranks; other++)
        if (other != rank) context->getPair(other)->setSync(true, true);
    sweep(argv + 3);
    fflush(stdout);
    barrier();
    _exit(0);
}
