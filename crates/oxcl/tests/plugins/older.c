// A net plugin of the VERSION given, from 5 to 9, over the version 10 plugin that TEST_INNER names.
// It aborts if its host uses what that version lacks. As version 6 it is like Google's FastSocket: it blocks in
// accept, reports no lengths, and lets only a connection's oldest request be tested.
#include <assert.h>
#include <dlfcn.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

#if VERSION >= 7
#define FROM_7(...) __VA_ARGS__
#else
#define FROM_7(...)
#endif

#if VERSION >= 9
typedef size_t Length;
#else
typedef int Length;
#endif
#if VERSION >= 8
typedef size_t Extent;
#else
typedef int Extent;
#endif

typedef struct {
  char *name, *path;
  uint64_t guid;
  int memory, global, flush, speed, port;
  float latency;
  int comms, receives, offload, offload_version, fused[5];
  size_t longest[2];
} NewProperties;

typedef struct {
  char *name, *path;
  uint64_t guid;
  int memory;
#if VERSION >= 8
  int global;
#endif
  int speed, port;
  float latency;
  int comms, receives;
  FROM_7(int offload, offload_version;)
} OldProperties;

enum { INIT = 1, DEVICES, PROPERTIES, LISTEN, CONNECT, ACCEPT, REGISTER, DMA_BUF, DEREGISTER, SEND, RECEIVE, FLUSH,
       TEST, CLOSE_SEND, CLOSE_RECEIVE, CLOSE_LISTEN, DEVICE_MR, CONSUMED, FUSE, ALL };
enum { ROOM = 256, COUNT = VERSION <= 6 ? DEVICE_MR : VERSION <= 8 ? FUSE : ALL, MOST_REQUESTS = VERSION <= 6 ? 8 : 32 };

static void** inner;
#define INNER(function, ...) ((int (*)(__VA_ARGS__))inner[function])

// The open requests, each with its connection and, for a receive, its buffers. The host drives them in turns.
static struct { void *request, *comm; long number, buffers; } requests[ROOM];
static long numbers;

static int opened(int result, void* comm, void* request, int buffers) {
  int held = 0, at = 0;
  for (int i = 0; i < ROOM; i++) held += requests[i].comm == comm;
  assert(held < MOST_REQUESTS);
  while (requests[at].comm) at++;
  if (request) requests[at] = (typeof(*requests)){request, comm, numbers++, buffers};
  return result;
}

static int properties(int device, OldProperties* out) {
  NewProperties all;
  int result = INNER(PROPERTIES, int, void*)(device, &all);
  *out = (OldProperties){.name = all.name, .path = all.path, .memory = all.memory, .speed = all.speed, .port = 7,
                         .comms = all.comms, .receives = 2};
  return result;
}

static int dial(int device, void* handle, void** comm FROM_7(, void** gpu)) {
  void* unused = NULL;
  FROM_7(assert(*gpu == NULL);)
  return INNER(CONNECT, int, void*, void*, void**, void**)(device, &(int){-1}, handle, comm, &unused);
}

static int answer(void* listener, void** comm FROM_7(, void** gpu)) {
  void* unused = NULL;
  FROM_7(assert(*gpu == NULL);)
  for (;; usleep(1000)) {
    int result = INNER(ACCEPT, void*, void**, void**)(listener, comm, &unused);
    if (VERSION > 6 || result || *comm) return result;
  }
}

static int enrol(void* comm, void* data, Extent bytes, int kind, void** key) {
  return INNER(REGISTER, void*, void*, size_t, int, void**)(comm, data, bytes, kind, key);
}

static int post(void* comm, void* data, Length bytes, int tag, void* key, void** request) {
  int result = INNER(SEND, void*, void*, size_t, int, void*, void*, void**)(comm, data, bytes, tag, key, NULL, request);
  return opened(result, comm, *request, 0);
}

static int expect(void* comm, int count, void** data, Length* bytes, int* tags, void** keys, void** request) {
  assert(VERSION >= 9 || (count <= 2 && *request == NULL));
  size_t wide[8];
  for (int i = 0; i < count; i++) wide[i] = bytes[i];
  int result = INNER(RECEIVE, void*, int, void**, size_t*, int*, void**, void**, void**)(
      comm, count, data, wide, tags, keys, (void* [8]){NULL}, request);
  return opened(result, comm, *request, count);
}

static int test(void* request, int* done, int* bytes) {
  int result = INNER(TEST, void*, int*, int*)(request, done, VERSION > 6 ? bytes : (int[8]){0}), at = 0;
  while (requests[at].request != request || !requests[at].comm) at++;
  void* comm = requests[at].comm;
  for (int i = 0; i < ROOM; i++) assert(requests[i].comm != comm || requests[i].number >= requests[at].number);
  if (*done && VERSION <= 6 && requests[at].buffers) INNER(CONSUMED, void*, int, void*)(comm, requests[at].buffers, request);
  if (*done) requests[at].comm = NULL;
  return result;
}

static int close_receive(void* comm) {
  for (int i = 0; i < ROOM; i++) __sync_bool_compare_and_swap(&requests[i].comm, comm, NULL);
  return INNER(CLOSE_RECEIVE, void*)(comm);
}

static int init(void* logger);

// What follows the table is no function of it.
#define SYMBOL(version) NAMED(version)
#define NAMED(version) ncclNetPlugin_v##version
void* SYMBOL(VERSION)[ALL] = {"Older", init};

// The table is filled only now, as some vendors' are.
static int init(void* logger) {
  void** table = SYMBOL(VERSION);
  inner = dlsym(dlopen(getenv("TEST_INNER"), RTLD_NOW), "ncclNetPlugin_v10");
  for (int i = DEVICES; i < ALL; i++) table[i] = i < COUNT ? inner[i] : (void*)abort;
  if (VERSION < 9) table[PROPERTIES] = properties;
  table[CONNECT] = dial, table[ACCEPT] = answer, table[REGISTER] = enrol;
  table[SEND] = post, table[RECEIVE] = expect, table[TEST] = test, table[CLOSE_RECEIVE] = close_receive;
  return INNER(INIT, void*, void*)(logger, NULL);
}
