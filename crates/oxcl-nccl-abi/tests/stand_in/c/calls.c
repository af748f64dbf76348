/* What NCCL's calls and groups do. This also compiles against NVIDIA's header. */
#include "harness.h"

/* Too many numbers for a send to finish without its receive. */
enum { LARGE = 100000 };

SCENARIO(collectives, 3) {
  ncclComm_t comm = me->comm;
  cudaStream_t s = me->stream;
  int rank = me->rank, answer, n = 1001, root = 1;
  CHECK(!ncclCommCount(comm, &answer) && answer == 3);
  CHECK(!ncclCommUserRank(comm, &answer) && answer == rank);
  CHECK(!ncclCommCuDevice(comm, &answer) && answer == (on_gpu ? 0 : -1));
  CHECK(!ncclGetVersion(&answer) && answer / 100 == 228);

  int *in = numbers(3 * n, 10000 * rank, 1, s), *out = numbers(3 * n, -1, 0, s);
  OK(ncclAllReduce(in, out, n, ncclInt, ncclSum, comm, s));
  CHECK(holds(out, n, 30000, 3, s) && holds(out + n, n, -1, 0, s));
  OK(ncclReduce(in, rank == root ? out : NULL, n, ncclInt, ncclMax, root, comm, s));
  CHECK(rank == root ? holds(out, n, 20000, 1, s) : holds(out, n, 30000, 3, s));
  OK(ncclBroadcast(rank == root ? in : NULL, out, n, ncclInt, root, comm, s));
  CHECK(holds(out, n, 10000, 1, s));
  OK(ncclReduceScatter(in, out, n, ncclInt, ncclSum, comm, s));
  CHECK(holds(out, n, 30000 + 3 * n * rank, 3, s));
  OK(ncclAllGather(in, out, n, ncclInt, comm, s));
  for (int r = 0; r < 3; r++) CHECK(holds(out + r * n, n, 10000 * r, 1, s));
  OK(ncclAlltoAll(in, out, n, ncclInt, comm, s));
  for (int r = 0; r < 3; r++) CHECK(holds(out + r * n, n, 10000 * r + rank * n, 1, s));
  OK(ncclGather(in + 1, rank == root ? out : NULL, n, ncclInt, root, comm, s));
  for (int r = 0; r < 3 && rank == root; r++) CHECK(holds(out + r * n, n, 10000 * r + 1, 1, s));
  OK(ncclScatter(rank == root ? in : NULL, out, n, ncclInt, root, comm, s));
  CHECK(holds(out, n, 10000 + rank * n, 1, s) && holds(in, 3 * n, 10000 * rank, 1, s));
  OK(ncclAllReduce(NULL, NULL, 0, ncclInt, ncclSum, comm, s));
  OK(ncclAllGather(rank ? in : NULL, NULL, 0, ncclInt, comm, s));

  /* In place, one after another. */
  OK(ncclReduceScatter(in, in + rank * n, n, ncclInt, ncclSum, comm, s));
  OK(ncclAllGather(in + rank * n, in, n, ncclInt, comm, s));
  OK(ncclReduce(in, in, 3 * n, ncclInt, ncclSum, 2, comm, s));
  OK(ncclBcast(in, 3 * n, ncclInt, 2, comm, s));
  CHECK(holds(in, 3 * n, 90000, 9, s));

  OK(ncclCommFinalize(comm));
  REFUSED(ncclBcast(in, 1, ncclInt, 0, comm, s), ncclInvalidUsage, "finalized");
}

/* The bytes of a whole number from 1 to 14, worked out without the library. */
static uint64_t encode(ncclDataType_t type, uint64_t value) {
  static const int bias[] = {15, 127, 1023, 127, 7, 15}, fraction[] = {10, 23, 52, 7, 3, 2};
  if (type < ncclFloat16) return value;
  int power = 63 - __builtin_clzll(value), bits = fraction[type - ncclFloat16];
  return ((uint64_t)(bias[type - ncclFloat16] + power - 1) << bits) + (value << bits >> power);
}

SCENARIO(types_and_ops, 2) {
  static const size_t sizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  /* Of 2 and 4, by each op and then by 2 * 3 + 4 * 2. */
  static const int results[] = {6, 8, 4, 2, 3, 14};
  void *buffer = numbers(2, 0, 0, me->stream);
  for (ncclDataType_t type = 0; type < ncclNumTypes; type++) {
    for (int which = 0; which <= ncclNumOps; which++) {
      uint64_t value = encode(type, me->rank ? 4 : 2), factor = encode(type, me->rank ? 2 : 3), result = 0;
      ncclRedOp_t op = which;
      if (op == ncclNumOps) OK(ncclRedOpCreatePreMulSum(&op, &factor, type, ncclScalarHostImmediate, me->comm));
      copy(buffer, &value, sizes[type], me->stream);
      OK(ncclAllReduce(buffer, buffer, 1, type, op, me->comm, me->stream));
      copy(&result, buffer, sizes[type], me->stream);
      EQUAL(result, encode(type, results[which]));
    }
  }
}

SCENARIO(premultiplied, 2) {
  ncclComm_t comm = me->comm, other;
  cudaStream_t s = me->stream;
  int factor = 2 + me->rank, *late = numbers(1, 0, 0, s), *in = numbers(9, 1, 1, s), *out = numbers(9, 0, 0, s);
  ncclRedOp_t op;
  OK(ncclCommSplit(comm, 0, 0, &other, NULL));

  /* A host scalar is read at once, and the op may go before the group ends. */
  OK(ncclRedOpCreatePreMulSum(&op, &factor, ncclInt, ncclScalarHostImmediate, comm));
  factor = 10 * (me->rank + 1);
  INVALID(ncclAllReduce(in, out, 9, ncclUint32, op, comm, s), "made for i32");
  INVALID(ncclAllReduce(in, out, 9, ncclInt, op, other, s), "for this communicator");
  OK(ncclGroupStart());
  OK(ncclAllReduce(in, out, 9, ncclInt, op, comm, s));
  OK(ncclRedOpDestroy(op, comm));
  OK(ncclGroupEnd());
  CHECK(holds(out, 9, 5, 5, s));
  INVALID(ncclRedOpDestroy(op, comm), "is no op");
  INVALID(ncclRedOpDestroy(ncclSum, comm), "is no op");

  OK(ncclRedOpCreatePreMulSum(&op, late, ncclInt, ncclScalarDevice, comm));
  copy(late, &factor, sizeof factor, s);
  OK(ncclAllReduce(in, out, 9, ncclInt, op, comm, s));
  CHECK(holds(out, 9, 30, 30, s));
  OK(ncclGroupStart());
  OK(ncclAllReduce(in, out, 9, ncclInt, op, comm, s));
  factor *= 2;
  copy(late, &factor, sizeof factor, s);
  OK(ncclGroupEnd());
  CHECK(holds(out, 9, 60, 60, s));
  OK(ncclCommDestroy(other));
}

SCENARIO(exchange, 3) {
  cudaStream_t s = me->stream;
  int *in = numbers(3 * LARGE, me->rank, 10, s), *out = numbers(3 * LARGE, 0, 0, s), *sum = numbers(1, 1, 0, s);
  OK(ncclGroupStart());
  for (int r = 0; r < 3; r++) OK(ncclSend(in + r * LARGE, LARGE, ncclInt, r, me->comm, s));
  OK(ncclAllReduce(sum, sum, 1, ncclInt, ncclSum, me->comm, s));
  for (int r = 0; r < 3; r++) OK(ncclRecv(out + r * LARGE, LARGE, ncclInt, r, me->comm, s));
  OK(ncclSend(NULL, 0, ncclInt, (me->rank + 1) % 3, me->comm, s));
  OK(ncclRecv(NULL, 0, ncclInt, (me->rank + 2) % 3, me->comm, s));
  OK(ncclGroupEnd());
  for (int r = 0; r < 3; r++) CHECK(holds(out + r * LARGE, LARGE, r + 10 * LARGE * me->rank, 10, s));
  CHECK(holds(sum, 1, 3, 0, s));

  /* Down a chain: each send follows the receive before it. */
  if (me->rank > 0) OK(ncclRecv(in, LARGE, ncclInt, me->rank - 1, me->comm, s));
  if (me->rank < 2) OK(ncclSend(in, LARGE, ncclInt, me->rank + 1, me->comm, s));
  CHECK(holds(in, LARGE, 0, 10, s));
}

UNJOINED_SCENARIO(one_thread, 1) {
  ncclComm_t all[3], turned[3], pair[2];
  cudaStream_t s[3] = {new_stream(), new_stream(), new_stream()};
  int *in[3], *out[3], gpus[3] = {0}, rank;
  OK(ncclCommInitAll(all, 3, on_gpu ? gpus : NULL));
  OK(ncclGroupStart());
  for (int r = 0; r < 3; r++) OK(ncclCommSplit(all[r], 7, -r, &turned[r], NULL));
  for (int r = 0; r < 2; r++) OK(ncclCommInitRank(&pair[r], 2, me->id, r));
  OK(ncclGroupEnd());
  CHECK(!ncclCommUserRank(turned[0], &rank) && rank == 2);

  for (int r = 0; r < 3; r++) in[r] = numbers(LARGE, r, 1, s[r]), out[r] = numbers(2 * LARGE, 0, 0, s[r]);
  OK(ncclGroupStart());
  for (int r = 0; r < 3; r++) {
    OK(ncclAllReduce(in[r], out[r], LARGE, ncclInt, ncclSum, all[r], s[r]));
    OK(ncclBroadcast(in[r], out[r] + LARGE, LARGE, ncclInt, 0, turned[r], s[r]));
  }
  OK(ncclGroupEnd());
  for (int r = 0; r < 3; r++) CHECK(holds(out[r], LARGE, 3, 3, s[r]) && holds(out[r] + LARGE, LARGE, 2, 1, s[r]));

  OK(ncclGroupStart());
  for (int r = 0; r < 2; r++) {
    OK(ncclSend(in[r], LARGE, ncclInt, 1 - r, pair[r], s[r]));
    OK(ncclRecv(out[r], LARGE, ncclInt, 1 - r, pair[r], s[r]));
  }
  OK(ncclGroupEnd());
  for (int r = 0; r < 2; r++) CHECK(holds(out[r], LARGE, 1 - r, 1, s[r]));

  OK(ncclGroupStart());
  for (int r = 0; r < 3; r++) OK(ncclCommFinalize(all[r]));
  OK(ncclGroupEnd());
  for (int r = 0; r < 3; r++) CHECK(!ncclCommDestroy(all[r]) && !ncclCommDestroy(turned[r]));
  for (int r = 0; r < 2; r++) OK(ncclCommDestroy(pair[r]));
}

static void *has_no_group(void *unused) {
  REFUSED(ncclGroupEnd(), ncclInvalidUsage, "no group is open");
  return NULL;
}

SCENARIO(groups, 2) {
  int value = 1;
  pthread_t thread;
  has_no_group(NULL);
  CHECK(!ncclGroupStart() && !ncclGroupEnd());

  CHECK(!ncclGroupStart() && !ncclGroupStart());
  OK(ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, me->comm, NULL));
  OK(ncclGroupEnd());
  CHECK(!pthread_create(&thread, NULL, has_no_group, NULL) && !pthread_join(thread, NULL));
  EQUAL(value, 1);
  value = 5;
  OK(ncclGroupEnd());
  EQUAL(value, 10);

  /* One rank alone: if any of this ran, it would hang or be a mismatch. */
  if (me->rank == 0) {
    ncclComm_t child;
    OK(ncclGroupStart());
    OK(ncclAllReduce(&value, &value, 1, ncclInt, ncclProd, me->comm, NULL));
    OK(ncclCommSplit(me->comm, 0, 0, &child, NULL));
    INVALID(ncclBcast(&value, 1, ncclInt, 2, me->comm, NULL), "root 2 is out of range");
    INVALID(ncclGroupEnd(), "root 2 is out of range");
    CHECK(value == 10 && child == NULL);
  }
  EQUAL(sum_of(1, me->comm, NULL), 2);
}

SCENARIO(crossed_communicators, 2) {
  ncclComm_t comms[2] = {me->comm};
  int *in = numbers(LARGE, me->rank, 1, NULL), *out = numbers(LARGE, 0, 0, NULL), peer = 1 - me->rank;
  OK(ncclCommSplit(me->comm, 0, 0, &comms[1], NULL));
  OK(ncclGroupStart());
  OK(ncclSend(in, LARGE, ncclInt, peer, comms[me->rank], NULL));
  OK(ncclRecv(out, LARGE, ncclInt, peer, comms[peer], NULL));
  OK(ncclGroupEnd());
  CHECK(holds(out, LARGE, peer, 1, NULL));
  OK(ncclCommDestroy(comms[1]));
}

SCENARIO(host_memory_beside_a_gpu, 2) {
  int value = 1, *device = numbers(1, 0, 0, me->stream);
  OK(ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, me->comm, me->stream));
  EQUAL(value, 2);
  INVALID(ncclAllReduce(&value, device, 1, ncclInt, ncclSum, me->comm, me->stream), "host memory");
  INVALID(ncclAllReduce(device, &value, 1, ncclInt, ncclSum, me->comm, me->stream), "not in any GPU's memory");
  EQUAL(sum_of(2, me->comm, me->stream), 4);
}

SCENARIO(captured_group, 2) {
  const char *backend = getenv("OXCL_BACKEND");
  int *in = numbers(4, 1, 0, me->stream), *out = numbers(4, 0, 0, me->stream);
  meet();
  capture(me->stream, 1);
  OK(ncclGroupStart());
  OK(ncclSend(in, 4, ncclInt, 1 - me->rank, me->comm, me->stream));
  OK(ncclRecv(out, 4, ncclInt, 1 - me->rank, me->comm, me->stream));
  OK(ncclAllReduce(in, in, 4, ncclInt, ncclSum, me->comm, me->stream));
  if (backend && !strcmp(backend, "nccl")) OK(ncclGroupEnd());
  else INVALID(ncclGroupEnd(), "cannot be captured");
  capture(me->stream, 0);
  meet();
  CHECK(holds(in, 4, 1, 0, me->stream) && holds(out, 4, 0, 0, me->stream) && sum_of(1, me->comm, me->stream) == 2);
}

SCENARIO(refusals, 2) {
  ncclComm_t comm = me->comm, made = comm;
  ncclUniqueId foreign = {{1, 2, 3}};
  int data[8] = {7};
  void *memory;
  INVALID(ncclAllReduce(data, data, 1, ncclNumTypes, ncclSum, comm, NULL), "12 is no ncclDataType_t");
  const char *kept = ncclGetLastError(NULL);
  INVALID(ncclAllReduce(data, data, 1, ncclInt, (ncclRedOp_t)-1, comm, NULL), "-1 is no op");
  CHECK(strstr(kept, "12 is no ncclDataType_t"));
  INVALID(ncclAllReduce(NULL, data, 1, ncclInt, ncclSum, comm, NULL), "is not memory");
  INVALID(ncclAllGather(data, data, SIZE_MAX / 2, ncclInt, comm, NULL), "is not memory");
  INVALID(ncclAllReduce(data, data + 1, 4, ncclInt, ncclSum, comm, NULL), "overlap");
  INVALID(ncclAllReduce(data, data, 1, ncclInt, ncclSum, NULL, NULL), "communicator is NULL");
  INVALID(ncclReduce(data, data, 1, ncclInt, ncclSum, -1, comm, NULL), "root is -1");
  INVALID(ncclSend(data, 1, ncclInt, 2, comm, NULL), "peer 2 is out of range");
  INVALID(ncclCommCount(comm, NULL), "is NULL");
  INVALID(ncclGetUniqueId(NULL), "is NULL");
  INVALID(ncclCommInitRank(&made, 2, foreign, 0), "not a unique id");
  CHECK(made == NULL);
  INVALID(ncclCommInitRank(&made, 2, me->id, 2), "rank 2 is out of range");
  INVALID(ncclCommInitAll(&made, 0, NULL), "empty");
  INVALID(ncclCommInitAll(&made, INT32_MAX, NULL), "past the limit");
  INVALID(ncclCommInitRank(&made, INT32_MAX, me->id, 0), "past the limit");
  INVALID(ncclCommRegister(comm, data, SIZE_MAX, &memory), "not memory");
  made = comm;
  INVALID(ncclCommShrink(comm, NULL, 1, &made, NULL, 0), "NULL or empty");
  CHECK(made == NULL);
  INVALID(ncclCommSplit(comm, -2, 0, &made, NULL), "color is -2");
  INVALID(ncclCommRevoke(comm, 1), "must be 0");
  INVALID(ncclMemFree(data), "not from ncclMemAlloc");
  REFUSED(ncclMemAlloc(&memory, SIZE_MAX / 4), ncclSystemError, "cannot allocate");
#ifdef OXCL_STAND_IN
  REFUSED(ncclDevCommCreate(comm, NULL, NULL), ncclInvalidUsage, "device-side API is not supported");
#endif
  CHECK(!ncclCommDestroy(NULL) && !ncclCommAbort(NULL) && !ncclMemFree(NULL));
  CHECK(strstr(ncclGetErrorString(ncclInvalidUsage), "invalid usage") && *ncclGetErrorString((ncclResult_t)99));
  EQUAL(sum_of(data[0], comm, NULL), 14);

  OK(ncclCommDestroy(comm));
  me->comm = NULL;
  INVALID(ncclBcast(data, 1, ncclInt, 0, comm, NULL), "it was freed");
  INVALID(ncclCommDestroy(comm), "it was freed");
}

SCENARIO(registration, 2) {
  int *buffer = numbers(1024, 1, 1, me->stream);
  void *handle;
  ncclWindow_t window;
  EQUAL((uintptr_t)buffer % NCCL_WIN_REQUIRED_ALIGNMENT, 0);
  OK(ncclGroupStart());
  OK(ncclCommRegister(me->comm, buffer, 4096, &handle));
  OK(ncclCommWindowRegister(me->comm, buffer, 4096, &window, NCCL_WIN_COLL_SYMMETRIC));
  OK(ncclGroupEnd());
  OK(ncclAllReduce(buffer, buffer, 1024, ncclInt, ncclSum, me->comm, me->stream));
  CHECK(holds(buffer, 1024, 2, 2, me->stream));
  CHECK(!ncclCommDeregister(me->comm, handle) && !ncclCommWindowDeregister(me->comm, window));
  INVALID(ncclCommDeregister(me->comm, handle), "it was freed");
  INVALID(ncclCommRegister(me->comm, NULL, 8, &handle), "buff is NULL");
  OK(ncclMemFree(buffer));
  INVALID(ncclMemFree(buffer), "was freed");
}

static float simulate(Rank *me, int *buffer, size_t count, int calls) {
  ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
  OK(ncclGroupStart());
  for (int i = 0; i < calls; i++) OK(ncclAllReduce(buffer, buffer, count, ncclInt, ncclSum, me->comm, NULL));
  if (!calls) OK(ncclSend(buffer, count, ncclInt, 1, me->comm, NULL));
  OK(ncclGroupSimulateEnd(&info));
  return info.estimatedTime;
}

SCENARIO(simulation, 2) {
  int *buffer = numbers(LARGE, 1, 0, NULL);
  if (me->rank == 0) {
    float small = simulate(me, buffer, 1, 1), large = simulate(me, buffer, LARGE, 1);
    CHECK(0 < small && 2 * small < large && 1.9 * large < simulate(me, buffer, LARGE, 2));
    CHECK(simulate(me, buffer, 1, 0) < simulate(me, buffer, LARGE, 0));
    ncclSimInfo_t blank = {0};
    OK(ncclGroupStart());
    INVALID(ncclGroupSimulateEnd(&blank), "NCCL_SIM_INFO_INITIALIZER");
  }
  CHECK(holds(buffer, LARGE, 1, 0, NULL) && sum_of(1, me->comm, NULL) == 2);
}
