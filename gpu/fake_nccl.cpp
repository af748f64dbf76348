// A library with NCCL's symbols that moves no data. It goes wrong as FAKE_NCCL says, or with `tells`, prints its
// calls. With the emulated driver, it tests routing and the errors that the real library cannot be made to give.
//
// -DOLD_RELEASE leaves out what NCCL 2.11 lacks. -DSTAND_IN makes a library that poses as oxcl's own stand-in.

#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#ifdef STAND_IN

extern "C" {
void oxclStandIn() {}
int ncclGetVersion(int*) { abort(); }
int ncclCommGetAsyncError() { abort(); }
}

#else

using u64 = unsigned long long;

struct WordOp {
  int operation;
  u64 address, value, padding[3];
};

struct UniqueId {
  char bytes[128];
};

// The first fields of ncclConfig_t.
struct Config {
  size_t size;
  int magic, version, blocking, cluster_size, min_ctas, max_ctas;
  const char* net_name;
};

// Never freed, because a stream may still be waiting on it.
struct Comm {
  std::atomic<u64> aborted;
  std::atomic<int> error;
};

static bool is(const char* mode) { return getenv("FAKE_NCCL") && !strcmp(getenv("FAKE_NCCL"), mode); }

#define TELL(format, ...) (is("tells") && dprintf(1, format " " __VA_OPT__(, ) __VA_ARGS__) < 0)

static const char ID[] = "the id that rank 0 made";

extern "C" int cuStreamBatchMemOp_v2(void* stream, unsigned count, const WordOp* ops, unsigned flags);
extern "C" int ncclCommGetAsyncError(Comm* comm, int* error) { return *error = comm->error, 0; }

static int join(Comm** comm, UniqueId id) {
  while (is("set-up hangs")) sleep(1);
  if (is("set-up fails") || strcmp(id.bytes, ID)) return 5;
  return *comm = new Comm{}, 0;
}

static int queue(Comm* comm, void* stream) {
  // As in the real library, this goes through the dynamic linker.
  int error;
  if (ncclCommGetAsyncError(comm, &error) || is("call fails")) return 99;
  while (is("call hangs") && !comm->aborted) usleep(1000);
  if (is("stream hangs") || is("fails in the background")) {
    const WordOp until_aborted = {4, u64(&comm->aborted), 1, {}};
    cuStreamBatchMemOp_v2(stream, 1, &until_aborted, 0);
  }
  if (is("fails in the background")) comm->error = 6;
  if (is("fails later")) comm->error = 3;
  return is("does not block") || is("fails later") ? 7 : 0;
}

extern "C" {

const char* ncclGetErrorString(int) { return "a fake error"; }
int ncclGetUniqueId(UniqueId* id) { return strcpy(id->bytes, ID), 0; }
int ncclCommInitRank(Comm** comm, int, UniqueId id, int) { return TELL("InitRank") + join(comm, id); }
int ncclCommDestroy(Comm*) { return 0; }
int ncclGroupStart() { return TELL("("); }
int ncclGroupEnd() { return TELL(")"); }
int ncclRedOpDestroy(int, Comm*) { return 0; }

int ncclCommAbort(Comm* comm) {
  if (comm) comm->aborted = 1;
  return 0;
}

int ncclRedOpCreatePreMulSum(int* op, const unsigned short* factor, int, int on_host, Comm*) {
  return *op = 5, on_host ? TELL("PreMul=%x", *factor) : TELL("PreMul=device");
}

#define CALL(name, ...) \
  int nccl##name(__VA_ARGS__, Comm* comm, void* stream) { return TELL(#name ":%zu", count) + queue(comm, stream); }
CALL(AllReduce, void*, void*, size_t count, int, int)
CALL(ReduceScatter, void*, void*, size_t count, int, int)
CALL(Reduce, void*, void*, size_t count, int, int, int)
CALL(Broadcast, void*, void*, size_t count, int, int)
CALL(AllGather, void*, void*, size_t count, int)
CALL(Send, void*, size_t count, int, int)
CALL(Recv, void*, size_t count, int, int)

#ifdef OLD_RELEASE

int ncclGetVersion(int* version) { return *version = is("too old") ? 2708 : 21104, 0; }

#else

int ncclGetVersion(int* version) { return *version = is("too old") ? 2708 : 22809, 0; }
const char* ncclGetLastError(Comm*) { return "its details"; }

int ncclCommInitRankConfig(Comm** comm, int, UniqueId id, int, Config* config) {
  return (config->net_name ? TELL("Init=%s,%d", config->net_name, config->max_ctas) : TELL("Init")) + join(comm, id);
}

int ncclCommSplit(Comm*, int color, int key, Comm** child, Config*) {
  if (is("split fails")) return 3;
  return *child = color < 0 ? nullptr : new Comm{}, TELL("Split=%d,%d", color, key);
}

// A registration's handle is its size.
int ncclCommRegister(Comm*, void*, size_t size, size_t* handle) {
  return is("registration fails") ? 3 : (*handle = size, TELL("Register:%zu", size));
}

int ncclCommWindowRegister(Comm* comm, void*, size_t size, size_t* handle, int flags) {
  while (is("call hangs") && !comm->aborted) usleep(1000);
  return *handle = size, TELL("WindowRegister:%zu,%d", size, flags);
}

int ncclCommDeregister(Comm*, size_t handle) { return TELL("Deregister:%zu", handle); }
int ncclCommWindowDeregister(Comm*, size_t handle) { return TELL("WindowDeregister:%zu", handle); }

CALL(AlltoAll, void*, void*, size_t count, int)
CALL(Gather, void*, void*, size_t count, int, int)
CALL(Scatter, void*, void*, size_t count, int, int)

#endif

}  // extern "C"

#endif
