/* Runs a scenario's ranks as processes or as threads, with buffers on the host or on a GPU. */
#include <nccl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* What each rank is given. With SCENARIO, `comm` has been made and is destroyed afterwards, unless it is NULL. */
typedef struct {
  int rank, size;
  ncclUniqueId id;
  ncclComm_t comm;
  cudaStream_t stream;
} Rank;

extern int on_gpu, as_threads;

void enlist(const char *name, void (*body)(Rank *), int size, int joins);
#define DEFINE(name, size, joins)                                                                  \
  static void name##_body(Rank *);                                                                 \
  __attribute__((constructor)) static void name##_enlist(void) { enlist(#name, name##_body, size, joins); } \
  static void name##_body(Rank *me)
#define SCENARIO(name, size) DEFINE(name, size, 1)
#define UNJOINED_SCENARIO(name, size) DEFINE(name, size, 0)

void fail(const char *file, int line, const char *what, long value);
#define CHECK(claim) ((claim) ? (void)0 : fail(__FILE__, __LINE__, #claim, 0))
#define EQUAL(value, expected)                                                   \
  do {                                                                           \
    long got_ = (value);                                                         \
    if (got_ != (long)(expected)) fail(__FILE__, __LINE__, #value " == " #expected, got_); \
  } while (0)
#define OK(call) EQUAL(call, ncclSuccess)
#define SAYS(words) CHECK(strstr(ncclGetLastError(NULL), words))
#define REFUSED(call, result, words) \
  do {                               \
    EQUAL(call, result);             \
    SAYS(words);                     \
  } while (0)
#define INVALID(call, words) REFUSED(call, ncclInvalidArgument, words)

/* Waits for all ranks, without the library. */
void meet(void);
cudaStream_t new_stream(void);
/* Begins or ends the capture of a CUDA graph. */
void capture(cudaStream_t stream, int begins);
/* Copies between any kinds of memory, after the stream's work. */
void copy(void *into, const void *from, size_t bytes, cudaStream_t stream);
/* A new buffer of `count` numbers: first, first + step, ... */
int *numbers(size_t count, int first, int step, cudaStream_t stream);
/* Whether a buffer holds such numbers, after the stream's work. */
int holds(const int *buffer, size_t count, int first, int step, cudaStream_t stream);
/* The sum of `value` over the communicator. */
int sum_of(int value, ncclComm_t comm, cudaStream_t stream);
/* Polls until the communicator is not in progress, if `result` says that it is. */
ncclResult_t settled(ncclResult_t result, ncclComm_t comm);
/* The error that a call which gave `result` ends in, which on a GPU may come later. */
ncclResult_t failure_of(ncclResult_t result, ncclComm_t comm);
