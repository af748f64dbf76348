/* What the stand-in has and NCCL lacks. */
#include "harness.h"

SCENARIO(sparse, 3) {
  cudaStream_t s = me->stream;
  /* Rank 0 has blocks at 4 and 50, rank 1 at 4, and rank 2 has none. */
  int64_t places[] = {4, 50}, *indices = (int64_t *)numbers(4, 0, 0, s), outside = 99;
  int *blocks = numbers(8, 1, 1, s), *out = numbers(100, -1, 0, s), count = 2 - me->rank;
  copy(indices, places, sizeof places, s);
  INVALID(ncclAllReduceSparseBlock(blocks, indices, 1, 4, out, 100, ncclInt, ncclMax, me->comm, s), "only ncclSum");
  EQUAL(ncclAllReduceSparseBlock(out, indices, 1, 4, out, 100, ncclInt, ncclSum, me->comm, s), ncclInvalidArgument);
  EQUAL(ncclAllReduceSparseBlock(blocks, &outside, 1, 4, out, 100, ncclInt, ncclSum, me->comm, s), ncclInvalidArgument);
  CHECK(holds(out, 100, -1, 0, s));
  OK(ncclAllReduceSparseBlock(count ? blocks : NULL, count ? indices : NULL, count, 4, out, 100, ncclInt, ncclSum,
                              me->comm, s));
  CHECK(holds(out, 4, 0, 0, s) && holds(out + 4, 4, 2, 2, s) && holds(out + 8, 42, 0, 0, s));
  CHECK(holds(out + 50, 4, 5, 1, s) && holds(out + 54, 46, 0, 0, s));
}

/* Bad indices are found only in the background. */
UNJOINED_SCENARIO(late_refusal, 1) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  int64_t outside = 8;
  int block = 1, out[4];
  config.blocking = 0;
  ncclResult_t result = ncclCommInitRankConfig(&me->comm, 1, me->id, 0, &config);
  OK(settled(result, me->comm));
  result = ncclAllReduceSparseBlock(&block, &outside, 1, 1, out, 4, ncclInt, ncclSum, me->comm, NULL);
  EQUAL(settled(result, me->comm), ncclInvalidArgument);
  EQUAL(sum_of(7, me->comm, NULL), 7);
  OK(settled(ncclInProgress, me->comm));
}

SCENARIO(exchange_around_a_task, 2) {
  enum { LARGE = 100000 };
  int64_t place = me->rank;
  int block = 5, sums[2], peer = 1 - me->rank, *in = numbers(LARGE, me->rank, 1, NULL), *out = numbers(LARGE, 0, 0, NULL);
  OK(ncclGroupStart());
  OK(ncclSend(in, LARGE, ncclInt, peer, me->comm, NULL));
  OK(ncclAllReduceSparseBlock(&block, &place, 1, 1, sums, 2, ncclInt, ncclSum, me->comm, NULL));
  OK(ncclRecv(out, LARGE, ncclInt, peer, me->comm, NULL));
  OK(ncclGroupEnd());
  CHECK(holds(out, LARGE, peer, 1, NULL) && holds(sums, 2, 5, 0, NULL));
}

SCENARIO(wild_extensions, 1) {
  ncclComm_t comm = me->comm;
  ncclWin_t win;
  int64_t places[] = {0, INT64_MAX, -1};
  int in[4] = {0}, out[4];
  void *base;
  size_t size;
#define SPARSE(...) EQUAL(ncclAllReduceSparseBlock(__VA_ARGS__, ncclInt, ncclSum, comm, NULL), ncclInvalidArgument)
  SPARSE(NULL, places, 1, 1, out, 4);
  SPARSE(in, NULL, 1, 1, out, 4);
  SPARSE(in, places, 1, 1, NULL, 4);
  SPARSE(in, places, SIZE_MAX, 1, out, 4);
  SPARSE(in, places, 1, SIZE_MAX, out, 4);
  SPARSE(in, places, 1, 1, out, SIZE_MAX);
  SPARSE(in, places + 1, 1, 2, out, 4);
  SPARSE(in, places + 2, 1, 2, out, 4);
  EQUAL(ncclWinCreate(NULL, 16, 0, comm, &win), ncclInvalidArgument);
  EQUAL(ncclWinCreate(out, SIZE_MAX, 0, comm, &win), ncclInvalidArgument);
  EQUAL(ncclWinAllocate(16, SIZE_MAX, comm, &base, &win), ncclInvalidArgument);
  OK(ncclWinAllocate(16, 0, comm, &base, &win));
  EQUAL(ncclWinPut(NULL, 1, ncclInt, 0, 0, win, NULL), ncclInvalidArgument);
  EQUAL(ncclWinGet(NULL, 1, ncclInt, 0, 0, win, NULL), ncclInvalidArgument);
  EQUAL(ncclWinPut(in, SIZE_MAX / 4 + 2, ncclInt, 0, 0, win, NULL), ncclInvalidArgument);
  EQUAL(ncclWinPut(in, 1, ncclInt, 0, SIZE_MAX / 4 + 1, win, NULL), ncclInvalidArgument);
  EQUAL(ncclWinPut(in, 1, ncclInt, 1, 0, win, NULL), ncclInvalidArgument);
  EQUAL(ncclWinWaitSignal(1, win, NULL), ncclInvalidArgument);
  EQUAL(ncclWinFlush(1, win, NULL), ncclInvalidArgument);
  EQUAL(ncclWinSharedQuery(1, win, &base, &size), ncclInvalidArgument);
  OK(ncclWinFree(win));
}

static void *wait_in_vain(void *win) {
  ncclResult_t result = ncclWinWaitValue(0, 1, ncclCmpEQ, win, NULL);
  CHECK(result == ncclInvalidUsage || result == ncclInvalidArgument);
  return NULL;
}

SCENARIO(abort_a_window_wait, 1) {
  ncclWin_t win;
  pthread_t waiter;
  void *base;
  OK(ncclWinAllocate(16, 0, me->comm, &base, &win));
  CHECK(!pthread_create(&waiter, NULL, wait_in_vain, win));
  usleep(200000);
  OK(ncclCommAbort(me->comm));
  CHECK(!pthread_join(waiter, NULL));
  me->comm = NULL;
}

/* Whether a sum of 4 numbers at `buffer` is the communicator's first call by ring, which the rule asks for. */
static int follows_the_rule(ncclComm_t comm, int *buffer) {
  const char *json;
  OK(ncclAllReduce(buffer, buffer, 4, ncclInt, ncclSum, comm, NULL));
  OK(ncclCommDump(comm, &json));
  return strstr(json, "\"ring\"") != NULL;
}

UNJOINED_SCENARIO(registered_rules, 2) {
  const char rule[] = "allreduce,0,1000,ring,simple,-1,-1,-1,-1,1\n";
  char path[] = "/tmp/oxcl-rules-XXXXXX";
  int file = mkstemp(path), data[16] = {0};
  void *handles[3];
  CHECK(write(file, rule, strlen(rule)) > 0 && !close(file));
  OK(ncclSetHint(NULL, "tuner_file", path));
  meet();
  OK(ncclCommInitRank(&me->comm, 2, me->id, me->rank));
  meet();
  unlink(path);
  OK(ncclCommRegister(me->comm, data, 8 * sizeof(int), &handles[0]));
  CHECK(!follows_the_rule(me->comm, data + 5));
  OK(ncclCommDeregister(me->comm, handles[0]));
  CHECK(!follows_the_rule(me->comm, data + 4));
  /* Twice the same memory, and a part of it. */
  for (int i = 0; i < 3; i++) OK(ncclCommRegister(me->comm, data + i / 2, i / 2 ? 4 : 32, &handles[i]));
  OK(ncclCommDeregister(me->comm, handles[0]));
  CHECK(follows_the_rule(me->comm, data + 4));
}

SCENARIO(plans, 2) {
  cudaStream_t s = me->stream;
  int *sum = numbers(4, 1, 1, s), *own = numbers(1, me->rank, 0, s), *all = numbers(2, -1, 0, s);
  ncclPlan_t plan;
  OK(ncclGroupStart());
  OK(ncclAllReduce(sum, sum, 4, ncclInt, ncclSum, me->comm, s));
  OK(ncclAllGather(own, all, 1, ncclInt, me->comm, s));
  OK(ncclGroupPlanEnd(&plan));
  CHECK(holds(sum, 4, 1, 1, s) && holds(all, 2, -1, 0, s));
  for (int run = 0; run < 3; run++) OK(ncclPlanRun(plan));
  CHECK(holds(sum, 4, 8, 8, s) && holds(all, 2, 0, 1, s));
  OK(ncclPlanFree(plan));
  INVALID(ncclPlanRun(plan), "is no plan");
  OK(ncclGroupStart());
  OK(ncclCommFinalize(me->comm));
  INVALID(ncclGroupPlanEnd(&plan), "only dense collectives");
}

static int hint_is(ncclComm_t comm, const char *key, const char *expected) {
  const char *value;
  OK(ncclGetHint(comm, key, &value));
  return expected && value ? !strcmp(value, expected) : value == expected;
}

UNJOINED_SCENARIO(hints_and_dumps, 1) {
  ncclComm_t comms[2];
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  const char *json;
  uint64_t step;
  int values[2] = {1, 2};
  INVALID(ncclSetHint(NULL, "timeuot", "1"), "the nearest is timeout");
  INVALID(ncclSetHint(NULL, "timeout", "soon"), "seconds");
  CHECK(!ncclSetHint(NULL, "OXCL_TIMEOUT", "0.2") && hint_is(NULL, "timeout", "0.2"));
  CHECK(ncclCommInitRank(&comms[0], 2, me->id, 0) == ncclRemoteError && !comms[0]);
  SAYS("rank 1");
  CHECK(!ncclSetHint(NULL, "timeout", NULL) && hint_is(NULL, "timeout", NULL));

  config.commName = "data, parallel", config.maxCTAs = 3, config.trafficClass = 8;
  OK(ncclGetUniqueId(&me->id));
  OK(ncclGroupStart());
  for (int r = 0; r < 2; r++) OK(ncclCommInitRankConfig(&comms[r], 2, me->id, r, &config));
  OK(ncclGroupEnd());
  CHECK(hint_is(comms[0], "channels", "3") && hint_is(comms[0], "traffic_class", "8"));
  CHECK(hint_is(comms[0], "nccl_config", "maxCTAs=3,trafficClass=8,commName=data, parallel"));

  CHECK(!ncclSetTrainingStep(4217) && !ncclGetTrainingStep(&step) && step == 4217);
  OK(ncclSetTrainingField("phase", "warm-up"));
  for (int r = 0; r < 2; r++) OK(ncclSetHint(comms[r], "algorithm", "ring"));
  OK(ncclGroupStart());
  for (int r = 0; r < 2; r++) OK(ncclAllReduce(&values[r], &values[r], 1, ncclInt, ncclSum, comms[r], NULL));
  OK(ncclGroupEnd());
  OK(ncclCommDump(comms[1], &json));
  CHECK(json[0] == '{' && strstr(json, "\"data, parallel\"") && strstr(json, "\"ring\"") && strstr(json, "4217"));
  OK(ncclCommDumpAll(&json));
  CHECK(strstr(json, "\"data, parallel\"") && strstr(json, "warm-up"));
  for (int r = 0; r < 2; r++) OK(ncclCommDestroy(comms[r]));
}

/* The streams of one process may share a hardware queue, where no wait must get ahead of its signal. */
static void signals_are_queued(void) {
  if (as_threads && on_gpu) meet();
}

static void use(Rank *me, ncclWin_t win, int *base) {
  cudaStream_t s = me->stream;
  int peer = 1 - me->rank, *own = numbers(16, 100 * me->rank, 1, s), *back = numbers(16, 0, 0, s);
  EQUAL(ncclWinPut(own, 16, ncclInt, peer, 49, win, s), ncclInvalidArgument);
  EQUAL(ncclWinSignalValue(peer, 4, 1, win, s), ncclInvalidArgument);
  INVALID(ncclWinWaitValue(0, 0, (ncclCmpOp_t)3, win, s), "no ncclCmpOp_t");

  OK(ncclWinPutSignal(own, 16, ncclInt, peer, 8, win, s));
  signals_are_queued();
  OK(ncclWinWaitSignal(peer, win, s));
  CHECK(holds(base + 8, 16, 100 * peer, 1, s));
  OK(ncclWinPutValue(own, 8, ncclInt, peer, 0, 3, 77, win, s));
  signals_are_queued();
  OK(ncclWinWaitValue(3, 77, ncclCmpEQ, win, s));
  OK(ncclWinWaitValue(3, 78, ncclCmpLE, win, s));
  CHECK(holds(base, 8, 100 * peer, 1, s));
  OK(ncclWinPut(own, 16, ncclInt, peer, 48, win, s));
  OK(ncclWinFlush(peer, win, s));
  OK(ncclWinGet(back, 16, ncclInt, peer, 48, win, s));
  CHECK(holds(back, 16, 100 * me->rank, 1, s));
  OK(ncclWinSignalValue(peer, 1, 9, win, s));
  OK(ncclWinSignal(peer, win, s));
  signals_are_queued();
  OK(ncclWinWaitValue(1, 5, ncclCmpGE, win, s));
  OK(ncclWinWaitSignal(peer, win, s));
  CHECK(holds(base + 48, 16, 100 * peer, 1, s));
}

SCENARIO(windows, 2) {
  ncclWin_t win;
  int *base, *theirs;
  size_t size;
  OK(ncclWinAllocate(256, 4, me->comm, (void **)&base, &win));
  use(me, win, base);
  OK(ncclWinSharedQuery(1 - me->rank, win, (void **)&theirs, &size));
  CHECK(size == 256 && holds(theirs + 48, 16, 100 * me->rank, 1, me->stream));
  OK(ncclWinFree(win));
  INVALID(ncclWinSignal(0, win, me->stream), "it was freed");

  base = numbers(64, 0, 0, me->stream);
  OK(ncclWinCreate(base, 256, 4, me->comm, &win));
  use(me, win, base);
  OK(ncclWinFree(win));
}
