/* oxcl's C library, libnccl.so.2. It has the interface of NCCL 2.28, and extensions.
 *
 * Generated from the library's source. To refresh it: UPDATE_HEADER=1 cargo test -p oxcl-nccl-abi header
 */
#ifndef NCCL_H_
#define NCCL_H_

#include <limits.h>
#include <stddef.h>
#include <stdint.h>

/* No CUDA toolkit is needed. */
#if defined(__has_include)
#if __has_include(<cuda_runtime.h>)
#include <cuda_runtime.h>
#define OXCL_HAS_CUDA_RUNTIME 1
#endif
#endif
#ifndef OXCL_HAS_CUDA_RUNTIME
typedef struct CUstream_st* cudaStream_t;
#endif
#undef OXCL_HAS_CUDA_RUNTIME

#ifdef __cplusplus
extern "C" {
#endif

#define OXCL_STAND_IN 1
#define NCCL_MAJOR 2
#define NCCL_MINOR 28
#define NCCL_PATCH 9
#define NCCL_SUFFIX ""
#define NCCL_VERSION_CODE 22809
#define NCCL_VERSION(X, Y, Z) ((X) * ((X) <= 2 && (Y) <= 8 ? 1000 : 10000) + (Y) * 100 + (Z))

#define NCCL_COMM_NULL NULL
#define NCCL_UNIQUE_ID_BYTES 128
#define NCCL_SPLIT_NOCOLOR (-1)
#define NCCL_SHRINK_DEFAULT 0
#define NCCL_SHRINK_ABORT 1
#define NCCL_REVOKE_DEFAULT 0
#define NCCL_WIN_DEFAULT 0
#define NCCL_WIN_COLL_SYMMETRIC 1
#define NCCL_WIN_REQUIRED_ALIGNMENT 4096
#define NCCL_CTA_POLICY_DEFAULT 0
#define NCCL_CTA_POLICY_EFFICIENCY 1
#define NCCL_CTA_POLICY_ZERO 2
#define NCCL_CONFIG_UNDEF_INT INT_MIN
#define NCCL_CONFIG_UNDEF_PTR NULL
#define NCCL_UNDEF_FLOAT (-1.0f)

typedef struct ncclComm* ncclComm_t;
typedef struct ncclWindow_vidmem* ncclWindow_t;
typedef struct ncclWin* ncclWin_t;
typedef struct ncclPlan* ncclPlan_t;
typedef struct { char internal[NCCL_UNIQUE_ID_BYTES]; } ncclUniqueId;

typedef enum {
  ncclSuccess = 0,
  ncclUnhandledCudaError = 1,
  ncclSystemError = 2,
  ncclInternalError = 3,
  ncclInvalidArgument = 4,
  ncclInvalidUsage = 5,
  ncclRemoteError = 6,
  ncclInProgress = 7,
  ncclNumResults
} ncclResult_t;

typedef enum {
  ncclInt8 = 0,
  ncclUint8 = 1,
  ncclInt32 = 2,
  ncclUint32 = 3,
  ncclInt64 = 4,
  ncclUint64 = 5,
  ncclFloat16 = 6,
  ncclFloat32 = 7,
  ncclFloat64 = 8,
  ncclBfloat16 = 9,
  ncclFloat8e4m3 = 10,
  ncclFloat8e5m2 = 11,
  ncclNumTypes,
  ncclChar = ncclInt8,
  ncclInt = ncclInt32,
  ncclHalf = ncclFloat16,
  ncclFloat = ncclFloat32,
  ncclDouble = ncclFloat64
} ncclDataType_t;

typedef enum {
  ncclSum = 0,
  ncclProd = 1,
  ncclMax = 2,
  ncclMin = 3,
  ncclAvg = 4,
  ncclNumOps,
  ncclMaxRedOp = INT_MAX
} ncclRedOp_t;

/* When a scalar is read: while each collective runs, or when the op is made. */
typedef enum { ncclScalarDevice = 0, ncclScalarHostImmediate = 1 } ncclScalarResidence_t;

typedef enum { ncclCmpEQ = 0, ncclCmpGE = 1, ncclCmpLE = 2 } ncclCmpOp_t;

/* Start from NCCL_CONFIG_INITIALIZER. Every option but `blocking` also reaches NVIDIA's NCCL, if calls go there. */
typedef struct ncclConfig_v22800 {
  size_t size;
  unsigned int magic;
  unsigned int version;
  int blocking; /* with 0, a call that has to wait gives ncclInProgress */
  int cgaClusterSize;
  int minCTAs;         /* no setting is a lower bound */
  int maxCTAs;         /* the setting `channels` */
  const char* netName; /* the setting `net` */
  int splitShare;
  int trafficClass;     /* the setting `traffic_class` */
  const char* commName; /* its name in dumps */
  int collnetEnable;
  int CTAPolicy;
  int shrinkShare;
  int nvlsCTAs;
  int nChannelsPerNetPeer;
  int nvlinkCentricSched;
} ncclConfig_t;

#define NCCL_CONFIG_INITIALIZER                                                                         \
  { sizeof(ncclConfig_t), 0xcafebeef, NCCL_VERSION_CODE, INT_MIN, INT_MIN, INT_MIN, INT_MIN, NULL,      \
    INT_MIN, INT_MIN, NULL, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN }

typedef struct ncclSimInfo_v22200 {
  size_t size;
  unsigned int magic;
  unsigned int version;
  float estimatedTime;
} ncclSimInfo_t;

#define NCCL_SIM_INFO_INITIALIZER { sizeof(ncclSimInfo_t), 0x74685283, NCCL_VERSION_CODE, NCCL_UNDEF_FLOAT }

/* -------------------------------------------------------------------------------------------------------------- */
/* The library, and errors */

/* oxcl's release. NVIDIA's library lacks this symbol, so `dlsym` can tell the two apart. */
const char* oxclStandIn(void);

/* The release of NCCL whose interface this is: NCCL_VERSION_CODE. */
ncclResult_t ncclGetVersion(int* version);

/* What a result means in general. */
const char* ncclGetErrorString(ncclResult_t result);

/* The last error of this thread, or else of any thread, in words. `comm` is not used.
 * The pointer stays valid, but the text there may be replaced after many other errors. */
const char* ncclGetLastError(ncclComm_t comm);

/* Deprecated by NCCL. It does nothing here: the level of the log is read once. */
void ncclResetDebugInit(void);

/* -------------------------------------------------------------------------------------------------------------- */
/* Communicators */

/* Makes the id that the ranks of one new communicator are given. This process must live until they have met. */
ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId);

/* Joins as `rank` of `nranks`, on this thread's current GPU if there is any, and waits for the others. */
ncclResult_t ncclCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank);

/* The same with options. `config` may be NULL. */
ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank,
    ncclConfig_t* config);

/* The same with several ids, in one order on all ranks. The ranks meet at the first. */
ncclResult_t ncclCommInitRankScalable(ncclComm_t* comm, int nranks, int rank, int nId, ncclUniqueId* commIds,
    ncclConfig_t* config);

/* Makes all `ndev` ranks of a communicator in this process, on the listed GPUs, which may repeat.
 * With a NULL list, they are the first `ndev`; where there is no GPU, the ranks take host memory only. */
ncclResult_t ncclCommInitAll(ncclComm_t* comms, int ndev, const int* devlist);

/* Every rank calls this. Those of one color get a new communicator, ordered by `key` and then by rank.
 * NCCL_SPLIT_NOCOLOR gets NULL. What `config` leaves unset is as in `comm`, except `blocking`. */
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* newcomm, ncclConfig_t* config);

/* The ranks that are not excluded call this, and get a new communicator in their old order.
 * NCCL_SHRINK_ABORT revokes `comm` first. `comm` may have failed, and still has to be freed. */
ncclResult_t ncclCommShrink(ncclComm_t comm, int* excludeRanksList, int excludeRanksCount, ncclComm_t* newcomm,
    ncclConfig_t* config, int shrinkFlags);

/* Waits for the communicator's calls. It takes no more after this. */
ncclResult_t ncclCommFinalize(ncclComm_t comm);

/* Waits for the communicator's calls, and frees it with its windows and plans, even if the result is an error.
 * That is a failure that shows only now, such as a mismatch in the last call. `comm` may be NULL. */
ncclResult_t ncclCommDestroy(ncclComm_t comm);

/* Ends the communicator's calls and frees it. Any thread may, while another waits in it. `comm` may be NULL. */
ncclResult_t ncclCommAbort(ncclComm_t comm);

/* Ends the communicator's calls on all ranks. It can then only be split, shrunk or freed. */
ncclResult_t ncclCommRevoke(ncclComm_t comm, int revokeFlags);

/* Gives ncclInProgress while a non-blocking communicator is busy, and its error once it has failed. */
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError);

/* How many ranks the communicator has. */
ncclResult_t ncclCommCount(ncclComm_t comm, int* count);

/* This rank's number. */
ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank);

/* This rank's GPU, or -1. */
ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device);

/* -------------------------------------------------------------------------------------------------------------- */
/* Collectives, sends and receives
 *
 * Calls on device memory return once they are queued on `stream`. Calls on host memory wait for `stream`,
 * and have finished when they return. Counts are in elements. */

/* Makes an op that multiplies this rank's input by `scalar` before the sum. It is for one communicator and type. */
ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t datatype,
    ncclScalarResidence_t residence, ncclComm_t comm);

/* Frees such an op. Calls that were given it, in an open group too, keep a copy. */
ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm);

/* Writes the reduction of all inputs to every rank. In place if sendbuff == recvbuff. */
ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
    ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream);

/* Writes the reduction of all inputs to `root`. Elsewhere, recvbuff is not used. */
ncclResult_t ncclReduce(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
    ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream);

/* Reduces all inputs, and writes part r to rank r. In place if recvbuff == sendbuff + rank * recvcount. */
ncclResult_t ncclReduceScatter(const void* sendbuff, void* recvbuff, size_t recvcount, ncclDataType_t datatype,
    ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream);

/* Writes the input of `root` to every rank. Elsewhere, sendbuff is not used. */
ncclResult_t ncclBroadcast(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, int root,
    ncclComm_t comm, cudaStream_t stream);

/* The same in place. */
ncclResult_t ncclBcast(void* buff, size_t count, ncclDataType_t datatype, int root, ncclComm_t comm,
    cudaStream_t stream);

/* Writes all inputs, in rank order, to every rank. In place if sendbuff == recvbuff + rank * sendcount. */
ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount, ncclDataType_t datatype,
    ncclComm_t comm, cudaStream_t stream);

/* Writes part r of rank s's input to part s of rank r's output. Each part has `count` elements. */
ncclResult_t ncclAlltoAll(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
    ncclComm_t comm, cudaStream_t stream);

/* Writes all inputs, in rank order, to `root`. Elsewhere, recvbuff is not used. */
ncclResult_t ncclGather(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, int root,
    ncclComm_t comm, cudaStream_t stream);

/* Writes part r of the input of `root` to rank r. Elsewhere, sendbuff is not used. */
ncclResult_t ncclScatter(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, int root,
    ncclComm_t comm, cudaStream_t stream);

/* Sends to `peer`, which receives the same type and count. Put an exchange in a group. */
ncclResult_t ncclSend(const void* sendbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
    cudaStream_t stream);

/* Receives the oldest message from `peer`. */
ncclResult_t ncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
    cudaStream_t stream);

/* -------------------------------------------------------------------------------------------------------------- */
/* Groups */

/* Holds this thread's calls back until the matching ncclGroupEnd. Groups nest. */
ncclResult_t ncclGroupStart(void);

/* Starts the calls of the outermost group together. They may be on several communicators, and on several
 * ranks of one. If any was refused, none is made, and this gives the same error. */
ncclResult_t ncclGroupEnd(void);

/* Ends a group without making its calls, and gives the microseconds that oxcl's cost model expects of them. */
ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t* simInfo);

/* -------------------------------------------------------------------------------------------------------------- */
/* Memory and registration
 *
 * Registration changes no result. It is passed on where calls go to NVIDIA's NCCL, and `native` needs none.
 * Tuner rules see it as regBuff. As with NCCL, a collective's buffers are registered on all ranks or on none. */

/* Allocates on this thread's current GPU, or on the host where there is no GPU. A size of 0 gives NULL. */
ncclResult_t ncclMemAlloc(void** ptr, size_t size);

/* Frees that memory, which nothing may be using. `ptr` may be NULL. */
ncclResult_t ncclMemFree(void* ptr);

/* Registers a buffer that many calls will use. */
ncclResult_t ncclCommRegister(ncclComm_t comm, void* buff, size_t size, void** handle);

/* Undoes that. `handle` may be NULL. */
ncclResult_t ncclCommDeregister(ncclComm_t comm, void* handle);

/* Registers a buffer of every rank, for collectives. For puts and gets, see ncclWinCreate. */
ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void* buff, size_t size, ncclWindow_t* win, int winFlags);

/* Undoes that. `win` may be NULL. */
ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t win);

/* -------------------------------------------------------------------------------------------------------------- */
/* NCCL's device-side API, which is not supported */

/* Gives ncclInvalidUsage. */
ncclResult_t ncclDevCommCreate(ncclComm_t comm, const void* requirements, void* devComm);

/* Gives ncclInvalidUsage. */
ncclResult_t ncclDevCommDestroy(ncclComm_t comm, const void* devComm);

/* -------------------------------------------------------------------------------------------------------------- */
/* Extensions: sparse sums, plans, hints, the training context and dumps
 *
 * A text from ncclGetHint or a dump lasts until its thread asks for the next one of them, or ends. */

/* Writes the sum of all ranks' blocks to every recvbuff, and zero where no rank has one. Block b of sendbuff
 * starts at element recvIndices[b]. Ranks may hold different blocks, or none. `op` must be ncclSum.
 * The indices may be on the host. This waits for the stream, and has finished when it returns. */
ncclResult_t ncclAllReduceSparseBlock(const void* sendbuff, const int64_t* recvIndices, size_t blockCount,
    size_t blockLength, void* recvbuff, size_t recvCount, ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
    cudaStream_t stream);

/* Ends the outermost group without making its collectives, sends and receives, and keeps them as a plan. */
ncclResult_t ncclGroupPlanEnd(ncclPlan_t* plan);

/* Makes the plan's calls as a group, on the same buffers and streams. It can be run any number of times. */
ncclResult_t ncclPlanRun(ncclPlan_t plan);

/* Frees a plan. */
ncclResult_t ncclPlanFree(ncclPlan_t plan);

/* Sets any of oxcl's settings, by its hint key or variable name. A NULL value removes the hint.
 * With a NULL `comm`, it is for every communicator that this process makes from now on. */
ncclResult_t ncclSetHint(ncclComm_t comm, const char* key, const char* value);

/* Gives the hint's value, or NULL if it is not set. */
ncclResult_t ncclGetHint(ncclComm_t comm, const char* key, const char** value);

/* Sets the step that this process's records and errors show from now on. */
ncclResult_t ncclSetTrainingStep(uint64_t step);

/* Gives that step, or 0 if none was set. */
ncclResult_t ncclGetTrainingStep(uint64_t* step);

/* Sets a field that is shown with the step. A NULL value removes it. */
ncclResult_t ncclSetTrainingField(const char* key, const char* value);

/* The communicator's state and recent calls, as JSON. Any thread may ask, while another waits in it. */
ncclResult_t ncclCommDump(ncclComm_t comm, const char** json);

/* The same for the whole process, in the form that `oxcl analyze` reads. */
ncclResult_t ncclCommDumpAll(const char** json);

/* -------------------------------------------------------------------------------------------------------------- */
/* Extensions: one-sided calls
 *
 * A displacement counts elements of the call's type. Calls with device memory, and signals and waits on a
 * window in device memory, are in the order of `stream`. Others have finished when they return. Groups hold
 * back only the calls that make and free windows. */

/* Every rank calls this, and opens `size` bytes of its own host or device memory to the others, until
 * ncclWinFree. It also gets `signalSlots` slots of 64 bits, or the default number for 0. */
ncclResult_t ncclWinCreate(void* base, size_t size, size_t signalSlots, ncclComm_t comm, ncclWin_t* win);

/* The same in new memory, which ranks of one host reach directly. It is on the rank's GPU if there is one,
 * unless the hint window_buffer_location is cpu. */
ncclResult_t ncclWinAllocate(size_t size, size_t signalSlots, ncclComm_t comm, void** base, ncclWin_t* win);

/* Every rank calls this. It waits until no rank uses the window. */
ncclResult_t ncclWinFree(ncclWin_t win);

/* The size of a rank's part, and its address in this process, or NULL if it is not mapped here. */
ncclResult_t ncclWinSharedQuery(int peer, ncclWin_t win, void** base, size_t* size);

/* Writes to the part of `peer`, whose program takes no part. */
ncclResult_t ncclWinPut(const void* origin, size_t count, ncclDataType_t datatype, int peer, size_t targetDisp,
    ncclWin_t win, cudaStream_t stream);

/* The same, and then one signal for ncclWinWaitSignal. A signal is never seen before its data. */
ncclResult_t ncclWinPutSignal(const void* origin, size_t count, ncclDataType_t datatype, int peer,
    size_t targetDisp, ncclWin_t win, cudaStream_t stream);

/* The same, and then stores `value` in a slot of `peer`, for ncclWinWaitValue. */
ncclResult_t ncclWinPutValue(const void* origin, size_t count, ncclDataType_t datatype, int peer,
    size_t targetDisp, size_t slot, uint64_t value, ncclWin_t win, cudaStream_t stream);

/* Reads from the part of `peer`. */
ncclResult_t ncclWinGet(void* target, size_t count, ncclDataType_t datatype, int peer, size_t targetDisp,
    ncclWin_t win, cudaStream_t stream);

/* Sends one signal without data, after the earlier puts to `peer`. */
ncclResult_t ncclWinSignal(int peer, ncclWin_t win, cudaStream_t stream);

/* Stores `value` in a slot of `peer`, after the earlier puts to it. */
ncclResult_t ncclWinSignalValue(int peer, size_t slot, uint64_t value, ncclWin_t win, cudaStream_t stream);

/* Waits for one signal from `peer`, and uses it up. */
ncclResult_t ncclWinWaitSignal(int peer, ncclWin_t win, cudaStream_t stream);

/* Waits until a slot of this rank compares so with `value`, and leaves the slot as it is. */
ncclResult_t ncclWinWaitValue(size_t slot, uint64_t value, ncclCmpOp_t cmpOp, ncclWin_t win, cudaStream_t stream);

/* Waits until the earlier puts to `peer` have arrived there. */
ncclResult_t ncclWinFlush(int peer, ncclWin_t win, cudaStream_t stream);

/* -------------------------------------------------------------------------------------------------------------- */
/* A second name for each of NCCL's own functions
 *
 * A tool that defines one of those itself, to watch a program, reaches the library by this name. */

__typeof__(ncclGetVersion) pncclGetVersion;
__typeof__(ncclGetErrorString) pncclGetErrorString;
__typeof__(ncclGetLastError) pncclGetLastError;
__typeof__(ncclResetDebugInit) pncclResetDebugInit;
__typeof__(ncclGetUniqueId) pncclGetUniqueId;
__typeof__(ncclCommInitRank) pncclCommInitRank;
__typeof__(ncclCommInitRankConfig) pncclCommInitRankConfig;
__typeof__(ncclCommInitRankScalable) pncclCommInitRankScalable;
__typeof__(ncclCommInitAll) pncclCommInitAll;
__typeof__(ncclCommSplit) pncclCommSplit;
__typeof__(ncclCommShrink) pncclCommShrink;
__typeof__(ncclCommFinalize) pncclCommFinalize;
__typeof__(ncclCommDestroy) pncclCommDestroy;
__typeof__(ncclCommAbort) pncclCommAbort;
__typeof__(ncclCommRevoke) pncclCommRevoke;
__typeof__(ncclCommGetAsyncError) pncclCommGetAsyncError;
__typeof__(ncclCommCount) pncclCommCount;
__typeof__(ncclCommUserRank) pncclCommUserRank;
__typeof__(ncclCommCuDevice) pncclCommCuDevice;
__typeof__(ncclRedOpCreatePreMulSum) pncclRedOpCreatePreMulSum;
__typeof__(ncclRedOpDestroy) pncclRedOpDestroy;
__typeof__(ncclAllReduce) pncclAllReduce;
__typeof__(ncclReduce) pncclReduce;
__typeof__(ncclReduceScatter) pncclReduceScatter;
__typeof__(ncclBroadcast) pncclBroadcast;
__typeof__(ncclBcast) pncclBcast;
__typeof__(ncclAllGather) pncclAllGather;
__typeof__(ncclAlltoAll) pncclAlltoAll;
__typeof__(ncclGather) pncclGather;
__typeof__(ncclScatter) pncclScatter;
__typeof__(ncclSend) pncclSend;
__typeof__(ncclRecv) pncclRecv;
__typeof__(ncclGroupStart) pncclGroupStart;
__typeof__(ncclGroupEnd) pncclGroupEnd;
__typeof__(ncclGroupSimulateEnd) pncclGroupSimulateEnd;
__typeof__(ncclMemAlloc) pncclMemAlloc;
__typeof__(ncclMemFree) pncclMemFree;
__typeof__(ncclCommRegister) pncclCommRegister;
__typeof__(ncclCommDeregister) pncclCommDeregister;
__typeof__(ncclCommWindowRegister) pncclCommWindowRegister;
__typeof__(ncclCommWindowDeregister) pncclCommWindowDeregister;
__typeof__(ncclDevCommCreate) pncclDevCommCreate;
__typeof__(ncclDevCommDestroy) pncclDevCommDestroy;

#ifdef __cplusplus
}
#endif

#endif
