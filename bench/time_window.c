/* Usage: time_window FORM CALLS BYTES
 *
 * Times one turn of a ping-pong between 2 ranks, by MPI's one-sided calls on an allocated window, or one memcpy.
 * The loop mirrors `oxcl bench put --pin` (crates/oxcl-cli/src/bench/window.rs), so a change to either belongs in both. */

#include "timing.h"

#include <mpi.h>

#define WORLD MPI_COMM_WORLD
enum { BATCHES = 7 };

static MPI_Win window;
static MPI_Group other;
static char *part, *input, *output;
static size_t bytes, data_at, flag_at;
static long sent, awaited;
static volatile long glance;

static void put(void) { MPI_Put(input, bytes, MPI_BYTE, !rank, data_at, bytes, MPI_BYTE, window); }

/* MPI orders two puts only by a flush between them. */
static void put_and_flag(void) {
    put();
    MPI_Win_flush(!rank, window);
    sent++;
    MPI_Put(&sent, 1, MPI_LONG, !rank, flag_at, 1, MPI_LONG, window);
    MPI_Win_flush(!rank, window);
}

/* In the unified memory model a target may poll its window, which is quicker than a call in the loop. */
static void poll_flag(void) {
    for (awaited++; __atomic_load_n((long *)(part + flag_at), __ATOMIC_ACQUIRE) < awaited;) {}
}

static void start_and_complete(void) { MPI_Win_start(other, 0, window), put(), MPI_Win_complete(window); }
static void post_and_wait(void) { MPI_Win_post(other, 0, window), MPI_Win_wait(window); }
static void fence(void) { MPI_Win_fence(0, window); }
static void put_and_fence(void) { put(), fence(); }

static void copy(void) {
    memcpy(output, input, bytes);
    __asm__ volatile("" : : "r"(output) : "memory");
}

static const struct form {
    const char *name;
    void (*give)(void), (*take)(void);
    size_t data_at;
} FORMS[] = {
    {"near-flag", put_and_flag, poll_flag, 8},
    {"far-flag", put_and_flag, poll_flag, 4096},
    {"post-start", start_and_complete, post_and_wait, 0},
    {"fence", put_and_fence, fence, 0},
    {"memcpy", copy, NULL, 0},
};

static void take(const struct form *form) {
    form->take();
    glance = *(volatile long *)(part + data_at);
}

static double batch(const struct form *form, int calls) {
    MPI_Barrier(WORLD);
    double start = MPI_Wtime();
    for (int call = 0; call < calls; call++) {
        if (!form->take) form->give();
        else if (rank == 0) form->give(), take(form);
        else take(form), form->give();
    }
    double seconds = (MPI_Wtime() - start) / calls / ranks;
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, WORLD);
    return seconds;
}

/* Gives the data, or the flag in front of it, the start of a page. */
static void open_window(const struct form *form) {
    MPI_Info info;
    MPI_Info_create(&info);
    MPI_Info_set(info, "alloc_shared_noncontig", "true");
    MPI_Win_allocate(2 * 4096 + bytes + 8, 1, info, WORLD, &part, &window);
    memset(part, 0, 2 * 4096 + bytes + 8);
    long gap = -(size_t)part % 4096, gaps[2];
    MPI_Allgather(&gap, 1, MPI_LONG, gaps, 1, MPI_LONG, WORLD);
    if (gaps[0] != gaps[1]) fail("the ranks' parts lie differently in their pages");
    flag_at = gap, data_at = gap + form->data_at;

    MPI_Group all;
    MPI_Comm_group(WORLD, &all);
    MPI_Group_excl(all, 1, &rank, &other);
    if (form->give == put_and_flag) MPI_Win_lock_all(MPI_MODE_NOCHECK, window);
    if (form->take == fence) fence();
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    pin();

    const struct form *form = NULL;
    for (size_t i = 0; argc == 4 && i < sizeof FORMS / sizeof *FORMS; i++)
        if (!strcmp(argv[1], FORMS[i].name)) form = &FORMS[i];
    if (!form || ranks != (form->take ? 2 : 1)) fail("usage: time_window FORM CALLS BYTES, on 2 ranks; memcpy on 1");
    bytes = strtoull(argv[3], NULL, 10);
    if (bytes > 0x7FFFFFFF) fail("the size is beyond MPI's int counts");
    if (!(input = malloc(bytes + 1)) || !(output = malloc(bytes + 1))) fail("out of memory");
    memset(input, rank + 1, bytes);
    if (form->take) open_window(form);

    double seconds[BATCHES];
    batch(form, 1);
    for (int i = 0; i < BATCHES; i++) seconds[i] = batch(form, atoi(argv[2]));
    for (size_t at = 0; at < bytes; at++)
        if (form->take ? part[data_at + at] != !rank + 1 : output[at] != 1) fail("the data did not arrive");
    if (rank == 0) printf("{\"bytes\": %zu, \"time_us\": %.4f}\n", bytes, median(seconds, BATCHES) * 1e6);

    if (form->give == put_and_flag) MPI_Win_unlock_all(window);
    if (form->take) MPI_Win_free(&window);
    return MPI_Finalize();
}
