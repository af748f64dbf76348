// A library with NCCL's symbols that moves no data, and goes wrong as FAKE_NCCL says. With the emulated
// driver, it tests routing and the errors that the real library cannot be made to give.

#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <cstring>

using u64 = unsigned long long;

struct WordOp {
  int operation;
  u64 address, value, padding[3];
};

struct UniqueId {
  char bytes[128];
};

// Never freed, because a stream may still be waiting on it.
struct Comm {
  std::atomic<u64> aborted;
  std::atomic<int> error;
};

static bool is(const char* mode) { return getenv("FAKE_NCCL") && !strcmp(getenv("FAKE_NCCL"), mode); }

static const char ID[] = "the id that rank 0 made";

extern "C" {

int cuStreamBatchMemOp_v2(void* stream, unsigned count, const WordOp* ops, unsigned flags);

int ncclGetVersion(int* version) { return *version = is("old") ? 21205 : 22809, 0; }
const char* ncclGetErrorString(int) { return "a fake error"; }
const char* ncclGetLastError(Comm*) { return "its details"; }
int ncclGetUniqueId(UniqueId* id) { return strcpy(id->bytes, ID), 0; }

int ncclCommInitRankConfig(Comm** comm, int, UniqueId id, int, void*) {
  while (is("set-up hangs")) sleep(1);
  if (is("set-up fails") || strcmp(id.bytes, ID)) return 5;
  return *comm = new Comm{}, 0;
}

int ncclCommGetAsyncError(Comm* comm, int* error) { return *error = comm->error, 0; }
int ncclCommDestroy(Comm*) { return 0; }

int ncclCommAbort(Comm* comm) {
  if (comm) comm->aborted = 1;
  return 0;
}

int ncclAllReduce(const void*, void*, size_t, int, int, Comm* comm, void* stream) {
  if (is("call fails")) return 99;
  while (is("call hangs") && !comm->aborted) usleep(1000);
  if (is("stream hangs") || is("fails in the background")) {
    const WordOp until_aborted = {4, u64(&comm->aborted), 1, {}};
    cuStreamBatchMemOp_v2(stream, 1, &until_aborted, 0);
  }
  return is("fails in the background") ? comm->error = 6, 0 : 0;
}

#define UNUSED(name) int name() { return 3; }
UNUSED(ncclGroupStart) UNUSED(ncclGroupEnd) UNUSED(ncclRedOpCreatePreMulSum) UNUSED(ncclRedOpDestroy)
UNUSED(ncclReduceScatter) UNUSED(ncclReduce) UNUSED(ncclBroadcast) UNUSED(ncclAllGather)
UNUSED(ncclSend) UNUSED(ncclRecv)

}  // extern "C"
