#include "harness.h"

#include <dlfcn.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

enum { DEADLINE = 120, MOST = 64 };

int on_gpu, as_threads;
static struct Scenario {
  const char *name;
  void (*body)(Rank *);
  int size, joins;
} scenarios[MOST], *chosen;
static pthread_barrier_t *barrier;

void enlist(const char *name, void (*body)(Rank *), int size, int joins) {
  static int count;
  scenarios[count++] = (struct Scenario){name, body, size, joins};
}

void fail(const char *file, int line, const char *what, long value) {
  fprintf(stderr, "%s:%d: not so: %s (got %ld); last error: %s\n", file, line, what, value, ncclGetLastError(NULL));
  _exit(1);
}

void meet(void) { pthread_barrier_wait(barrier); }

/* Calls the CUDA driver, which is there only in the runs on a GPU. Every argument must be as wide as a pointer. */
static void driver(const char *name, void *a, const void *b, size_t c, void *d) {
  void *library = dlopen("libcuda.so.1", RTLD_NOW);
  CHECK(library);
  int (*function)(void *, const void *, size_t, void *) = dlsym(library, name);
  EQUAL(function(a, b, c, d), 0);
}

cudaStream_t new_stream(void) {
  cudaStream_t stream = NULL;
  if (on_gpu) driver("cuStreamCreateWithPriority", &stream, (void *)1, 0, NULL);
  return stream;
}

void capture(cudaStream_t stream, int begins) {
  void *graph, *thread_local_mode = (void *)1;
  driver(begins ? "cuStreamBeginCapture_v2" : "cuStreamEndCapture", stream, begins ? thread_local_mode : &graph, 0, NULL);
}

void copy(void *into, const void *from, size_t bytes, cudaStream_t stream) {
  if (!on_gpu) return (void)memcpy(into, from, bytes);
  driver("cuStreamSynchronize", stream, NULL, 0, NULL);
  driver("cuMemcpyAsync", into, from, bytes, stream);
  driver("cuStreamSynchronize", stream, NULL, 0, NULL);
}

int *numbers(size_t count, int first, int step, cudaStream_t stream) {
  int *host = malloc(count * sizeof(int)), *buffer;
  for (size_t i = 0; i < count; i++) host[i] = first + step * (int)i;
  OK(ncclMemAlloc((void **)&buffer, count * sizeof(int)));
  copy(buffer, host, count * sizeof(int), stream);
  free(host);
  return buffer;
}

int holds(const int *buffer, size_t count, int first, int step, cudaStream_t stream) {
  int *host = malloc(count * sizeof(int)), right = 1;
  copy(host, buffer, count * sizeof(int), stream);
  for (size_t i = 0; i < count; i++) right &= host[i] == first + step * (int)i;
  free(host);
  return right;
}

ncclResult_t settled(ncclResult_t result, ncclComm_t comm) {
  while (result == ncclInProgress && !usleep(500)) OK(ncclCommGetAsyncError(comm, &result));
  return result;
}

ncclResult_t failure_of(ncclResult_t result, ncclComm_t comm) {
  while ((result == ncclSuccess || result == ncclInProgress) && !usleep(500)) OK(ncclCommGetAsyncError(comm, &result));
  return result;
}

int sum_of(int value, ncclComm_t comm, cudaStream_t stream) {
  int *buffer = numbers(1, value, 0, stream);
  OK(settled(ncclAllReduce(buffer, buffer, 1, ncclInt, ncclSum, comm, stream), comm));
  copy(&value, buffer, sizeof value, stream);
  return value;
}

static void *be_rank(void *argument) {
  Rank *me = argument;
  if (on_gpu) {
    void *context;
    driver("cuInit", NULL, NULL, 0, NULL);
    driver("cuDevicePrimaryCtxRetain", &context, NULL, 0, NULL);
    driver("cuCtxPushCurrent_v2", context, NULL, 0, NULL);
  }
  me->stream = new_stream();
  if (chosen->joins) OK(ncclCommInitRank(&me->comm, me->size, me->id, me->rank));
  chosen->body(me);
  OK(ncclCommDestroy(me->comm));
  return NULL;
}

/* usage: scenarios NAME processes|threads host|gpu */
int main(int count, char **words) {
  CHECK(count == 4);
  for (chosen = scenarios; chosen->name && strcmp(chosen->name, words[1]);) chosen++;
  CHECK(chosen->name);
  as_threads = !strcmp(words[2], "threads");
  on_gpu = !strcmp(words[3], "gpu");
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  alarm(DEADLINE);

  pthread_barrierattr_t shared;
  pthread_barrierattr_init(&shared);
  pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
  barrier = mmap(NULL, sizeof *barrier, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  pthread_barrier_init(barrier, &shared, chosen->size);

  /* The ranks are forked before the library has any thread, and read the id from a pipe. */
  int ends[2], status;
  Rank ranks[MOST];
  pthread_t threads[MOST];
  CHECK(!pipe(ends));
  for (int rank = 0; rank < chosen->size; rank++) {
    ranks[rank] = (Rank){.rank = rank, .size = chosen->size};
    if (!as_threads && !fork()) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      /* With OXCL_BACKEND=nccl, this lets NVIDIA's library put the ranks on one GPU. */
      setenv("NCCL_HOSTID", (char[]){'a' + rank, 0}, 1);
      EQUAL(read(ends[0], &ranks[rank].id, sizeof(ncclUniqueId)), sizeof(ncclUniqueId));
      be_rank(&ranks[rank]);
      return 0;
    }
  }
  ncclUniqueId id;
  OK(ncclGetUniqueId(&id));
  for (int rank = 0; rank < chosen->size; rank++) {
    ranks[rank].id = id;
    CHECK(as_threads ? !pthread_create(&threads[rank], NULL, be_rank, &ranks[rank]) : write(ends[1], &id, sizeof id) > 0);
  }
  for (int rank = 0; rank < chosen->size; rank++)
    CHECK(as_threads ? !pthread_join(threads[rank], NULL) : wait(&status) > 0 && status == 0);
  puts("passed");
  return 0;
}
