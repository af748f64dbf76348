/* The loop that times a collective on floats, for the peers and the bare loops alike. Its buffers, data and batches
 * mirror `oxcl bench` (crates/oxcl-cli/src/bench), so a change to either belongs in both. */

#pragma once
#include "timing.h"

#include <math.h>

enum { PERIOD = 4093, MOST_RANKS = 64, MOST_BATCHES = 1000 };

enum op { ALL_REDUCE, BROADCAST, REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, GATHER, SCATTER, BARRIER, SEND_RECV, OPS };

/* How many times `count` elements a buffer holds. */
enum parts { NONE, ONE, PER_RANK };

static const struct {
    const char *name;
    enum parts input, output;
} SHAPES[OPS] = {
    {"all-reduce", ONE, NONE},         {"broadcast", ONE, NONE},           {"reduce", ONE, ONE},
    {"all-gather", ONE, PER_RANK},     {"reduce-scatter", PER_RANK, ONE},  {"all-to-all", PER_RANK, PER_RANK},
    {"gather", ONE, PER_RANK},         {"scatter", PER_RANK, ONE},         {"barrier", NONE, NONE},
    {"send-recv", ONE, ONE},
};

struct call {
    enum op op;
    float *input, *output;
    size_t count; /* of the whole buffer, or of one rank's part */
    int root;
};

/* Each program defines these. */
static void run(const struct call *call);
static void barrier(void);
static double slowest(double seconds);

static float patterns[MOST_RANKS][PERIOD];

static int position(const char *word, const char *const *words) {
    for (int i = 0; words[i]; i++)
        if (!strcmp(word, words[i])) return i;
    fail("no such way");
}

static size_t length(enum parts parts, size_t count) { return count * (parts == PER_RANK ? ranks : parts == ONE); }

static void fill(float *buffer, size_t len) {
    for (size_t at = 0; at < len; at += PERIOD)
        memcpy(buffer + at, patterns[rank], (len - at < PERIOD ? len - at : PERIOD) * sizeof(float));
}

static float given(int by, size_t at) { return patterns[by][at % PERIOD]; }

static float total(size_t at) {
    float sum = 0;
    for (int by = 0; by < ranks; by++) sum += given(by, at);
    return sum;
}

static float expected(const struct call *c, size_t at) {
    size_t own = rank * c->count;
    switch (c->op) {
    case BROADCAST: return given(c->root, at);
    case ALL_GATHER:
    case GATHER: return given(at / c->count, at % c->count);
    case REDUCE_SCATTER: return total(own + at);
    case ALL_TO_ALL: return given(at / c->count, own + at % c->count);
    case SCATTER: return given(c->root, own + at);
    case SEND_RECV: return given((rank + ranks - 1) % ranks, at);
    default: return total(at);
    }
}

/* Every element of a small result is checked, and some in each page of a large one, from the last backwards. */
static void check(const struct call *c) {
    if ((c->op == REDUCE || c->op == GATHER) && rank != c->root) return;
    int in_place = SHAPES[c->op].output == NONE;
    const float *result = in_place ? c->input : c->output;
    long len = length(in_place ? SHAPES[c->op].input : SHAPES[c->op].output, c->count);
    for (long at = len - 1; at >= 0; at -= len > 1 << 19 ? 251 : 1)
        if (!(fabsf(result[at] - expected(c, at)) < 1e-4f)) fail("the result is wrong");
}

/* The median over batches of the slowest rank's seconds per call. */
static double measure(enum op op, size_t bytes, int batches, int calls) {
    enum parts input = SHAPES[op].input, output = SHAPES[op].output;
    size_t count = bytes / sizeof(float) / (input == PER_RANK || output == PER_RANK ? ranks : 1);
    if (count > 0x7FFFFFFF) fail("the size is beyond MPI's int counts");
    struct call call = {op, NULL, NULL, count || !bytes ? count : 1, 0};
    size_t input_len = length(input, call.count), output_len = length(output, call.count);
    call.input = (float *)malloc(input_len * sizeof(float) + 1);
    call.output = (float *)malloc(output_len * sizeof(float) + 1);
    if (!call.input || !call.output) fail("out of memory");
    fill(call.input, input_len);
    memset(call.output, 0xFF, output_len * sizeof(float));
    run(&call);
    check(&call);

    double seconds[MOST_BATCHES];
    for (int batch = 0; batch < batches; batch++) {
        fill(call.input, input_len);
        barrier();
        double start = now();
        call.root = 0;
        for (int i = 0; i < calls; i++) {
            run(&call);
            if (++call.root == ranks) call.root = 0;
        }
        seconds[batch] = slowest((now() - start) / calls);
    }
    free(call.input);
    free(call.output);
    return median(seconds, batches);
}

/* `words` are an op, then BYTES:BATCHES:CALLS for each size, then NULL. Rank 0 prints a line of JSON for each. */
static void sweep(char **words) {
    int op = 0;
    while (op < OPS && !(*words && !strcmp(*words, SHAPES[op].name))) op++;
    if (op == OPS) fail("expected OP BYTES:BATCHES:CALLS...");
    if (ranks > MOST_RANKS) fail("too many ranks");
    for (int by = 0; by < ranks; by++) {
        srand48(by);
        for (int i = 0; i < PERIOD; i++) patterns[by][i] = 2 * drand48() - 1;
    }
    while (*++words) {
        size_t bytes;
        int batches, calls;
        if (sscanf(*words, "%zu:%d:%d", &bytes, &batches, &calls) != 3 || batches < 1 || batches > MOST_BATCHES || calls < 1)
            fail("expected BYTES:BATCHES:CALLS");
        double seconds = measure((enum op)op, bytes, batches, calls);
        if (rank == 0) printf("{\"bytes\": %zu, \"time_us\": %.4f}\n", bytes, seconds * 1e6);
    }
}
