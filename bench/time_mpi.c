/* Usage: time_mpi OP BYTES...
 *
 * Times one MPI collective on floats. The pinning, buffers, data and loop mirror `oxcl bench --pin`
 * (crates/oxcl-cli/src/bench), so a change to either belongs in both. */

#include "timing.h"

enum { PERIOD = 4093 };

struct call {
    float *input, *output;
    int count; /* of the whole buffer, or of one rank's part */
    int root;
};

static void all_reduce(struct call c) { MPI_Allreduce(MPI_IN_PLACE, c.input, c.count, MPI_FLOAT, MPI_SUM, WORLD); }
static void broadcast(struct call c) { MPI_Bcast(c.input, c.count, MPI_FLOAT, c.root, WORLD); }
static void reduce(struct call c) { MPI_Reduce(c.input, c.output, c.count, MPI_FLOAT, MPI_SUM, c.root, WORLD); }
static void barrier(struct call c) { (void)c, MPI_Barrier(WORLD); }

static void all_gather(struct call c) {
    MPI_Allgather(c.input, c.count, MPI_FLOAT, c.output, c.count, MPI_FLOAT, WORLD);
}

static void reduce_scatter(struct call c) {
    MPI_Reduce_scatter_block(c.input, c.output, c.count, MPI_FLOAT, MPI_SUM, WORLD);
}

static void all_to_all(struct call c) {
    MPI_Alltoall(c.input, c.count, MPI_FLOAT, c.output, c.count, MPI_FLOAT, WORLD);
}

static void gather(struct call c) {
    MPI_Gather(c.input, c.count, MPI_FLOAT, c.output, c.count, MPI_FLOAT, c.root, WORLD);
}

static void scatter(struct call c) {
    MPI_Scatter(c.input, c.count, MPI_FLOAT, c.output, c.count, MPI_FLOAT, c.root, WORLD);
}

static void send_recv(struct call c) {
    int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
    MPI_Sendrecv(c.input, c.count, MPI_FLOAT, next, 0, c.output, c.count, MPI_FLOAT, previous, 0, WORLD,
                 MPI_STATUS_IGNORE);
}

/* How many times `count` elements a buffer holds. */
enum parts { NONE, ONE, PER_RANK };

static const struct op {
    const char *name;
    void (*run)(struct call);
    enum parts input, output;
} OPS[] = {
    {"all-reduce", all_reduce, ONE, NONE},
    {"broadcast", broadcast, ONE, NONE},
    {"reduce", reduce, ONE, ONE},
    {"all-gather", all_gather, ONE, PER_RANK},
    {"reduce-scatter", reduce_scatter, PER_RANK, ONE},
    {"all-to-all", all_to_all, PER_RANK, PER_RANK},
    {"gather", gather, ONE, PER_RANK},
    {"scatter", scatter, PER_RANK, ONE},
    {"barrier", barrier, NONE, NONE},
    {"send-recv", send_recv, ONE, ONE},
};

static size_t length(enum parts parts, int count) {
    return (size_t)count * (parts == PER_RANK ? ranks : parts == ONE);
}

static void fill(float *buffer, size_t len, const float *pattern) {
    for (size_t at = 0; at < len; at += PERIOD)
        memcpy(buffer + at, pattern, (len - at < PERIOD ? len - at : PERIOD) * sizeof(float));
}

/* The median over batches of the slowest rank's seconds per call. */
static double measure(const struct op *op, size_t bytes, const float *pattern) {
    size_t count = bytes / sizeof(float) / (op->input == PER_RANK || op->output == PER_RANK ? ranks : 1);
    if (count > 0x7FFFFFFF) fail("the size is beyond MPI's int counts");
    struct call call = {.count = count || !bytes ? count : 1};
    size_t input_len = length(op->input, call.count), output_len = length(op->output, call.count);
    call.input = malloc(input_len * sizeof(float) + 1);
    call.output = malloc(output_len * sizeof(float) + 1);
    if (!call.input || !call.output) fail("out of memory");
    fill(call.input, input_len, pattern);
    fill(call.output, output_len, pattern);
    op->run(call);

    int calls = bytes <= 64 << 10 ? 200 : bytes <= 1 << 20 ? 20 : 2;
    double seconds[BATCHES];
    for (int batch = 0; batch < BATCHES; batch++) {
        fill(call.input, input_len, pattern);
        MPI_Barrier(WORLD);
        double start = MPI_Wtime();
        for (int i = 0; i < calls; i++) {
            call.root = i % ranks;
            op->run(call);
        }
        seconds[batch] = (MPI_Wtime() - start) / calls;
        MPI_Allreduce(MPI_IN_PLACE, &seconds[batch], 1, MPI_DOUBLE, MPI_MAX, WORLD);
    }
    free(call.input);
    free(call.output);
    return median(seconds);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    pin();

    const struct op *op = NULL;
    for (size_t i = 0; argc > 1 && i < sizeof OPS / sizeof *OPS; i++)
        if (!strcmp(argv[1], OPS[i].name)) op = &OPS[i];
    if (!op) fail("usage: time_mpi OP BYTES...");

    float pattern[PERIOD];
    srand48(rank);
    for (int i = 0; i < PERIOD; i++) pattern[i] = 2 * drand48() - 1;

    for (int i = 2; i < argc; i++) {
        size_t bytes = strtoull(argv[i], NULL, 10);
        double seconds = measure(op, bytes, pattern);
        if (rank == 0) printf("{\"bytes\": %zu, \"time_us\": %.4f}\n", bytes, seconds * 1e6);
    }
    return MPI_Finalize();
}
