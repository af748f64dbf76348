// What one process of an oxcl job tells about its communicators. See docs/serving.md.
//
// The server speaks the binary protocol, on a framed or a buffered transport. Times are nanoseconds since 1970
// on the server's clock. Ranks are those of the communicator, unless a field says otherwise.

namespace py comms_tracing

/** The token is missing or wrong, or no communicator has the id. */
exception Refused {
  1: required string reason
}

/** What was called, and how it was run. */
struct Operation {
  /** Such as all-reduce. */
  1: required string kind
  /** The call's number: per communicator for a collective, per pair for a send. */
  2: required i64 seq
  3: required string dtype
  4: required i64 count
  /** The size of this rank's larger buffer. */
  5: required i64 bytes
  6: optional string reduceOp
  /** The root, or the peer of a call between two ranks. */
  7: optional i32 root
  8: required bool device
  9: required string backend
  /** baseline, ctran or ctran_cpu. */
  10: required string codepath
  11: optional string algorithm
  12: optional string protocol
  13: required i32 channels
  14: required i32 threads
}

struct Call {
  1: required Operation operation
  2: required bool failed
  3: required i64 enqueuedNs
  4: optional i64 startedNs
  5: optional i64 endedNs
  /** How long it took by the GPU's clock, if it was timed. */
  6: optional i64 gpuNs
  7: optional i64 step
}

/** One rank's side of a communicator. */
struct Comm {
  /** 16 hex digits, the same on all its ranks. */
  1: required string id
  2: required string name
  3: required i32 rank
  4: required i32 size
}

struct CollTraceRequest {
  /** Needed if the job has a secret. */
  1: optional string token
  /** An id. Without one, all communicators of the process. */
  2: optional string communicator
  /** The most past calls to return for each communicator. The newest are kept. */
  3: optional i32 limit
}

struct CollTrace {
  1: required Comm comm
  /** Calls that succeeded or failed, oldest first. */
  2: required list<Call> past
  3: required list<Call> running
  4: required list<Call> queued
}

struct CollTraceResponse {
  1: required list<CollTrace> traces
}

struct ProxyTraceRequest {
  1: optional string token
  2: optional string communicator
}

/** What a waiting call moves to or from one peer. */
struct Transfer {
  1: required string kind
  2: required i64 seq
  /** Unset for a receive from any rank. */
  3: optional i32 peer
  4: required bool outgoing
  5: required i64 chunks
  6: required i64 chunksDone
  7: required i64 bytes
  8: required i64 bytesDone
  /** nothing, link, peer, data or room. */
  9: required string waitingFor
  10: required i64 sinceNs
}

/** All traffic with one peer so far. */
struct Traffic {
  1: required i32 peer
  2: required string transport
  3: required i64 sentBytes
  4: required i64 receivedBytes
}

struct ProxyTrace {
  1: required Comm comm
  2: required list<Transfer> transfers
  3: required list<Traffic> traffic
}

struct ProxyTraceResponse {
  1: required list<ProxyTrace> traces
}

struct CommStateRequest {
  1: optional string token
  2: optional string communicator
  /** Asks for the whole dump of the process. */
  3: optional bool withDump
  /** Asks where the other ranks serve. */
  4: optional bool withEndpoints
}

struct Failure {
  /** dead, silent, late, mismatch, closed, aborted or broken. */
  1: required string cause
  2: required list<i32> ranks
  3: required string description
  4: required i64 timeNs
}

struct CommState {
  1: required Comm comm
  /** alive, failed or closed. */
  2: required string status
  3: required i64 collectivesBegun
  4: optional Failure failure
}

/** Where a rank of the job serves. */
struct Endpoint {
  1: required i32 rank
  /** Unset for the host that answered. */
  2: optional string host
  3: required i32 port
}

struct CommStateResponse {
  /** The process's rank in the job. */
  1: required i32 rank
  2: required i32 worldSize
  3: required string host
  4: required i32 pid
  5: required i64 timeNs
  6: optional i64 step
  /** False while it waits for the other ranks to join. Until then, it takes all ranks to be on its own host. */
  7: required bool joined
  8: required list<CommState> communicators
  /** As JSON, in the form of the files in OXCL_TRACE_DIR. */
  9: optional string dump
  /** Ranks that serve on another host's loopback are left out. */
  10: optional list<Endpoint> endpoints
}

struct SlowCollsRequest {
  1: optional string token
  2: optional string communicator
  /** Leaves out calls that took less. */
  3: optional i64 atLeastNs
}

struct SlowColl {
  1: required Comm comm
  2: required Operation operation
  /** slow, very-slow or outlier. */
  3: required string level
  4: required i64 endedNs
  5: required i64 tookNs
  6: optional i64 usualNs
  /** The rank that it waited for longest. */
  7: optional i32 awaited
  8: optional i64 step
}

struct SlowCollsResponse {
  1: required list<SlowColl> calls
}

service CommsTracingService {
  CollTraceResponse getCollTrace(1: CollTraceRequest request) throws (1: Refused refused)
  ProxyTraceResponse getProxyTrace(1: ProxyTraceRequest request) throws (1: Refused refused)
  CommStateResponse getCommState(1: CommStateRequest request) throws (1: Refused refused)
  SlowCollsResponse getSlowColls(1: SlowCollsRequest request) throws (1: Refused refused)
}
