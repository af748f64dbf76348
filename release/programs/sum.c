/* A program that uses the installed header and library, as two processes. */
#include <nccl.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

int main(void) {
  int ends[2], status = 0;
  if (pipe(ends) != 0) return 1;
  int rank = fork() == 0;
  ncclUniqueId id;
  if (rank == 0 && (ncclGetUniqueId(&id) != ncclSuccess || write(ends[1], &id, sizeof id) < 0)) return 1;
  close(ends[1]);
  if (rank == 1 && read(ends[0], &id, sizeof id) != sizeof id) return 1;

  ncclComm_t comm;
  float value = rank + 1;
  if (ncclCommInitRank(&comm, 2, id, rank) != ncclSuccess ||
      ncclAllReduce(&value, &value, 1, ncclFloat, ncclSum, comm, NULL) != ncclSuccess ||
      ncclCommDestroy(comm) != ncclSuccess) {
    fprintf(stderr, "%s\n", ncclGetLastError(NULL));
    return 1;
  }
  printf("sum %g\n", value);
  if (rank == 0) wait(&status);
  return status != 0;
}
