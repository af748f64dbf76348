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
@RESULTS@
  ncclNumResults
} ncclResult_t;

typedef enum {
@TYPES@
  ncclNumTypes,
  ncclChar = ncclInt8,
  ncclInt = ncclInt32,
  ncclHalf = ncclFloat16,
  ncclFloat = ncclFloat32,
  ncclDouble = ncclFloat64
} ncclDataType_t;

typedef enum {
@OPS@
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
@FUNCTIONS@
#ifdef __cplusplus
}
#endif

#endif
