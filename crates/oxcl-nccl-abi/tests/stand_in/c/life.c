/* How communicators begin, fail and end. This also compiles against NVIDIA's header. */
#include <stddef.h>

#include "harness.h"

static int is(ncclComm_t comm, int rank, int size) {
  int own, count;
  return !ncclCommUserRank(comm, &own) && !ncclCommCount(comm, &count) && own == rank && count == size;
}

SCENARIO(mismatch, 3) {
  int *buffer = numbers(8, 0, 0, me->stream);
  ncclResult_t result = ncclAllReduce(buffer, buffer, me->rank == 2 ? 8 : 4, ncclInt, ncclSum, me->comm, me->stream);
  REFUSED(failure_of(result, me->comm), ncclInvalidUsage, "rank 2");
  /* Init has made collectives of its own. */
  SAYS(on_gpu ? "all-reduce #2" : "all-reduce #1");
  REFUSED(ncclBcast(buffer, 1, ncclInt, 0, me->comm, me->stream), ncclInvalidUsage, "rank 2");
  meet();
}

static void *abort_soon(void *place) {
  ncclComm_t volatile *comm = place;
  do usleep(100000);
  while (!*comm);
  OK(ncclCommAbort(*comm));
  return NULL;
}

SCENARIO(abort_a_call, 2) {
  int *buffer = numbers(1, 0, 0, me->stream), value;
  pthread_t watchdog;
  meet();
  if (me->rank == 0) {
    CHECK(!pthread_create(&watchdog, NULL, abort_soon, &me->comm));
    ncclResult_t result = ncclAllReduce(buffer, buffer, 1, ncclInt, ncclSum, me->comm, me->stream);
    CHECK(on_gpu || result != ncclSuccess);
    copy(&value, buffer, sizeof value, me->stream);
    CHECK(!pthread_join(watchdog, NULL));
    INVALID(ncclCommCount(me->comm, &value), "it was freed");
    me->comm = NULL;
  }
  meet();
  if (me->rank == 1) {
    ncclResult_t result = ncclAllReduce(buffer, buffer, 1, ncclInt, ncclSum, me->comm, me->stream);
    REFUSED(failure_of(result, me->comm), ncclRemoteError, "rank 0");
  }
}

UNJOINED_SCENARIO(abort_an_init, 1) {
  ncclComm_t comm = NULL;
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  pthread_t watchdog;
  CHECK(!pthread_create(&watchdog, NULL, abort_soon, &comm));
  REFUSED(ncclCommInitRank(&comm, 2, me->id, 0), ncclInvalidUsage, "aborted");
  CHECK(!pthread_join(watchdog, NULL));
  /* The rank that comes late hears of it. */
  REFUSED(ncclCommInitRank(&comm, 2, me->id, 1), ncclRemoteError, "rank 0");
  CHECK(comm == NULL);

  config.blocking = 0;
  OK(ncclGetUniqueId(&me->id));
  EQUAL(ncclCommInitRankConfig(&comm, 2, me->id, 1, &config), ncclInProgress);
  OK(ncclCommAbort(comm));
}

/* The rank that joins is aborted, and the group still waits for the call that uses a buffer. */
SCENARIO(abort_beside_an_init, 2) {
  static ncclComm_t joining;
  int value = 1;
  if (me->rank == 1) {
    meet();
    usleep(500000);
    OK(ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, me->comm, NULL));
    return;
  }
  pthread_t watchdog;
  OK(ncclGetUniqueId(&me->id));
  OK(ncclGroupStart());
  OK(ncclCommInitRank(&joining, 2, me->id, 0));
  OK(ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, me->comm, NULL));
  CHECK(!pthread_create(&watchdog, NULL, abort_soon, &joining));
  meet();
  REFUSED(ncclGroupEnd(), ncclInvalidUsage, "aborted");
  EQUAL(value, 2);
  CHECK(!pthread_join(watchdog, NULL));
}

static void *poll_until_freed(void *comm) {
  ncclResult_t state;
  while (ncclCommGetAsyncError(comm, &state) == ncclSuccess) continue;
  SAYS("it was freed");
  return NULL;
}

/* As under PyTorch, a watchdog polls to the very end. */
SCENARIO(polled_destroy, 2) {
  for (int round = 0; round < 4; round++) {
    ncclComm_t child;
    pthread_t watchdog;
    OK(ncclCommSplit(me->comm, 0, 0, &child, NULL));
    CHECK(!pthread_create(&watchdog, NULL, poll_until_freed, child));
    EQUAL(sum_of(1, child, NULL), 2);
    meet();
    OK(round % 2 ? ncclCommAbort(child) : ncclCommDestroy(child));
    CHECK(!pthread_join(watchdog, NULL));
  }
}

/* The first split fails, so the second never begins. */
UNJOINED_SCENARIO(orphaned_split, 2) {
  ncclComm_t comm, children[2];
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclResult_t result = ncclCommInitRankConfig(&comm, 2, me->id, me->rank, &config);
  OK(settled(result, comm));
  if (me->rank == 0) {
    OK(ncclGroupStart());
    for (int i = 0; i < 2; i++) OK(ncclCommSplit(comm, 0, 0, &children[i], NULL));
    EQUAL(ncclGroupEnd(), ncclInProgress);
  }
  meet();
  if (me->rank == 0) {
    REFUSED(settled(ncclInProgress, children[0]), ncclRemoteError, "rank 1");
    REFUSED(settled(ncclInProgress, children[1]), ncclInvalidUsage, "never made");
    for (int i = 0; i < 2; i++) OK(ncclCommDestroy(children[i]));
  }
  OK(ncclCommAbort(comm));
}

SCENARIO(death, 3) {
  int value = 1, dead = 1;
  ncclComm_t rest;
  meet();
  if (me->rank == dead) {
    if (!as_threads) _exit(0);
    OK(ncclCommAbort(me->comm));
    me->comm = NULL;
    return;
  }
  REFUSED(ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, me->comm, NULL), ncclRemoteError, "rank 1");
  OK(ncclCommShrink(me->comm, &dead, 1, &rest, NULL, NCCL_SHRINK_ABORT));
  CHECK(is(rest, me->rank / 2, 2) && sum_of(me->rank, rest, NULL) == 2);
  OK(ncclCommDestroy(rest));
}

SCENARIO(split, 4) {
  ncclComm_t child;
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  /* Ranks 0 and 3 tie behind rank 2. */
  OK(ncclCommSplit(me->comm, me->rank == 1 ? NCCL_SPLIT_NOCOLOR : 5, me->rank == 2 ? -1 : 0, &child, &config));
  CHECK(me->rank == 1 ? child == NULL : is(child, (int[]){1, 0, 0, 2}[me->rank], 3));
  if (child) EQUAL(sum_of(me->rank, child, me->stream), 5);
  EQUAL(sum_of(1, me->comm, me->stream), 4);
  OK(ncclCommDestroy(child));
}

SCENARIO(shrink, 4) {
  ncclComm_t child;
  int excluded[] = {2, 0}, outside = 4;
  INVALID(ncclCommShrink(me->comm, excluded, 0, &child, NULL, 0), "empty");
  INVALID(ncclCommShrink(me->comm, &outside, 1, &child, NULL, 0), "rank 4 is out of range");
  if (me->rank % 2 == 0) {
    INVALID(ncclCommShrink(me->comm, excluded, 2, &child, NULL, 0), "is excluded");
  } else {
    OK(ncclCommShrink(me->comm, excluded, 2, &child, NULL, NCCL_SHRINK_DEFAULT));
    CHECK(is(child, me->rank / 2, 2) && sum_of(me->rank, child, me->stream) == 4);
    OK(ncclCommDestroy(child));
  }
  EQUAL(sum_of(1, me->comm, me->stream), 4);
}

UNJOINED_SCENARIO(revoke, 2) {
  ncclComm_t child;
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  int *buffer = numbers(1, 0, 0, me->stream);
  config.blocking = 0;
  ncclResult_t result = ncclCommInitRankConfig(&me->comm, 2, me->id, me->rank, &config);
  OK(settled(result, me->comm));
  meet();
  /* Rank 0 is stuck in a call that rank 1 never makes. */
  if (me->rank == 0) result = ncclAllReduce(buffer, buffer, 1, ncclInt, ncclSum, me->comm, me->stream);
  CHECK(result == ncclSuccess || result == ncclInProgress);
  meet();
  OK(settled(ncclCommRevoke(me->comm, NCCL_REVOKE_DEFAULT), me->comm));
  OK(settled(ncclInProgress, me->comm));
  REFUSED(ncclBcast(buffer, 1, ncclInt, 0, me->comm, me->stream), ncclInvalidUsage, "revoked");
  REFUSED(ncclCommFinalize(me->comm), ncclInvalidUsage, "revoked");
  OK(settled(ncclCommSplit(me->comm, 0, 0, &child, NULL), me->comm));
  EQUAL(sum_of(3, child, me->stream), 6);
  OK(ncclCommDestroy(child));
}

/* One thread drives both ranks with no group, which only works if no call waits. */
UNJOINED_SCENARIO(non_blocking, 1) {
  ncclComm_t comms[2], blocking;
  cudaStream_t s[2] = {new_stream(), new_stream()};
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  ncclResult_t results[2];
  int *buffers[2] = {numbers(4, 1, 1, s[0]), numbers(4, 10, 10, s[1])};
  config.blocking = 0;
  EQUAL(ncclCommInitRankConfig(&comms[0], 2, me->id, 0, &config), ncclInProgress);
  CHECK(!ncclCommGetAsyncError(comms[0], &results[0]) && results[0] == ncclInProgress);
  INVALID(ncclBcast(buffers[0], 1, ncclInt, 0, comms[0], s[0]), "still in progress");
  results[1] = ncclCommInitRankConfig(&comms[1], 2, me->id, 1, &config);
  for (int r = 0; r < 2; r++) OK(settled(results[r], comms[r]));

  for (int r = 0; r < 2; r++) results[r] = ncclAllReduce(buffers[r], buffers[r], 4, ncclInt, ncclSum, comms[r], s[r]);
  for (int r = 0; r < 2; r++) CHECK(!settled(results[r], comms[r]) && holds(buffers[r], 4, 11, 11, s[r]));

  OK(ncclGroupStart());
  for (int r = 0; r < 2; r++) OK(ncclAllReduce(buffers[r], buffers[r], 4, ncclInt, ncclSum, comms[r], s[r]));
  results[0] = ncclGroupEnd();
  for (int r = 0; r < 2; r++) CHECK(!settled(results[0], comms[r]) && holds(buffers[r], 4, 22, 22, s[r]));

  OK(ncclCommInitAll(&blocking, 1, NULL));
  OK(ncclGroupStart());
  OK(ncclBcast(buffers[0], 1, ncclInt, 0, blocking, s[0]));
  INVALID(ncclBcast(buffers[0], 1, ncclInt, 0, comms[0], s[0]), "both blocking and non-blocking");
  EQUAL(ncclGroupEnd(), ncclInvalidArgument);
  OK(ncclCommDestroy(blocking));
  for (int r = 0; r < 2; r++) CHECK(!settled(ncclCommFinalize(comms[r]), comms[r]) && !ncclCommDestroy(comms[r]));
}

UNJOINED_SCENARIO(configuration, 1) {
  const ncclConfig_t initial = NCCL_CONFIG_INITIALIZER;
  ncclConfig_t config = {0};
  ncclComm_t comm;
  INVALID(ncclCommInitRankConfig(&comm, 1, me->id, 0, &config), "NCCL_CONFIG_INITIALIZER");
  config = initial, config.blocking = 2;
  INVALID(ncclCommInitRankConfig(&comm, 1, me->id, 0, &config), "blocking is 2");
  config = initial, config.minCTAs = 8, config.maxCTAs = 4;
  INVALID(ncclCommInitRankConfig(&comm, 1, me->id, 0, &config), "minCTAs");

  /* What lies past an older program's structure, or is newer than its release, is not read. */
  config = initial, config.commName = (const char *)1;
  config.size = offsetof(ncclConfig_t, trafficClass);
  CHECK(!ncclCommInitRankConfig(&comm, 1, me->id, 0, &config) && !ncclCommDestroy(comm));
  config.size = sizeof config, config.version = NCCL_VERSION(2, 26, 0);
  OK(ncclGetUniqueId(&me->id));
  CHECK(!ncclCommInitRankConfig(&comm, 1, me->id, 0, &config) && !ncclCommDestroy(comm));

  setenv("NCCL_COMM_BLOCKING", "0", 1);
  OK(ncclGetUniqueId(&me->id));
  EQUAL(ncclCommInitRank(&comm, 2, me->id, 0), ncclInProgress);
  OK(ncclCommAbort(comm));

  ncclComm_t both[2];
  int values[2] = {1, 2};
  ncclResult_t result = ncclCommInitAll(both, 2, NULL);
  for (int r = 0; r < 2; r++) OK(settled(result, both[r]));
  EQUAL(ncclAllReduce(&values[0], &values[0], 1, ncclInt, ncclSum, both[0], NULL), ncclInProgress);
  for (int r = 0; r < 2; r++) OK(ncclCommAbort(both[r]));
}

SCENARIO(scalable, 3) {
  ncclUniqueId ids[2];
  ncclComm_t comm;
  for (int root = 0; root < 2; root++) {
    if (me->rank == root) OK(ncclGetUniqueId(&ids[root]));
    OK(ncclBcast(&ids[root], sizeof ids[root], ncclChar, root, me->comm, NULL));
  }
  OK(ncclCommInitRankScalable(&comm, 3, 2 - me->rank, 2, ids, NULL));
  CHECK(is(comm, 2 - me->rank, 3) && sum_of(2, comm, NULL) == 6);
  OK(ncclCommDestroy(comm));
}
