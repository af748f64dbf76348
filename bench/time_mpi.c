/* Usage: mpiexec -n RANKS time_mpi OP BYTES:BATCHES:CALLS... */

#include "loop.h"

#include <mpi.h>

#define WORLD MPI_COMM_WORLD

static void run(const struct call *c) {
    float *in = c->input, *out = c->output;
    int n = c->count;
    switch (c->op) {
    case ALL_REDUCE: MPI_Allreduce(MPI_IN_PLACE, in, n, MPI_FLOAT, MPI_SUM, WORLD); break;
    case BROADCAST: MPI_Bcast(in, n, MPI_FLOAT, c->root, WORLD); break;
    case REDUCE: MPI_Reduce(in, out, n, MPI_FLOAT, MPI_SUM, c->root, WORLD); break;
    case ALL_GATHER: MPI_Allgather(in, n, MPI_FLOAT, out, n, MPI_FLOAT, WORLD); break;
    case REDUCE_SCATTER: MPI_Reduce_scatter_block(in, out, n, MPI_FLOAT, MPI_SUM, WORLD); break;
    case ALL_TO_ALL: MPI_Alltoall(in, n, MPI_FLOAT, out, n, MPI_FLOAT, WORLD); break;
    case GATHER: MPI_Gather(in, n, MPI_FLOAT, out, n, MPI_FLOAT, c->root, WORLD); break;
    case SCATTER: MPI_Scatter(in, n, MPI_FLOAT, out, n, MPI_FLOAT, c->root, WORLD); break;
    case SEND_RECV:
        MPI_Sendrecv(in, n, MPI_FLOAT, (rank + 1) % ranks, 0, out, n, MPI_FLOAT, (rank + ranks - 1) % ranks, 0, WORLD,
                     MPI_STATUS_IGNORE);
        break;
    default: barrier();
    }
}

static void barrier(void) { MPI_Barrier(WORLD); }

static double slowest(double seconds) {
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, WORLD);
    return seconds;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    pin();
    sweep(argv + 1);
    return MPI_Finalize();
}
