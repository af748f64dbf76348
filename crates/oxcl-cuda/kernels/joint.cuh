// One kernel that makes the all-reduce of all the ranks in a context. The structs mirror src/joint.rs.

constexpr int MAX_SEATS = 16;

struct Latch {
  u64 revoked, claimed, finished;
};

// `verdict` is twice the number of the last call that was decided, plus 1 if it was refused.
struct Ledger {
  u64 verdict, succeeded;
  u32 ended;
};

struct Seat {
  u64 input, output, mark_at, mark;
};

struct Part {
  Chunk not_a_number;
  u64 number, bytes, ledger, fill;
  Seat seat;
};

struct Joint {
  Part own;
  u64 latch;
  Arithmetic how;
  Seat seats[MAX_SEATS];
};

// Whether the call has been revoked. If not, the host releases no stream until it has finished.
//
// All blocks get the same answer. As in `admit`, they leave the host's memory to the first one if they can.
__device__ __noinline__ bool is_refused(volatile Latch* latch, volatile Ledger* ledger, u64 number) {
  u64 verdict = ledger->verdict;
#pragma unroll 1
  for (int tries = 0; blockIdx.x > 0 && tries < PATIENCE && verdict / 2 != number; tries++) verdict = ledger->verdict;
  if (verdict / 2 == number) return verdict % 2;
  latch->claimed = number;
  __threadfence_system();
  const u64 ours = 2 * number + (latch->revoked != 0);
  if (gridDim.x == 1) return ours % 2;
  const u64 earlier = atomicCAS((u64*)&ledger->verdict, verdict, ours);
  return (earlier == verdict ? ours : earlier) % 2;
}

__device__ inline void spoil(const Part& part, u64 thread) {
  if (part.fill) copy(part.seat.output, 0, part.bytes, thread, part.not_a_number);
}

template <class T, int PARTS>
__device__ inline void run_joint(const Joint& joint) {
  volatile Latch* latch = (volatile Latch*)joint.latch;
  volatile Ledger* ledger = (volatile Ledger*)joint.own.ledger;
  const u64 number = joint.own.number, bytes = joint.own.bytes, thread = u64(blockIdx.x) * blockDim.x + threadIdx.x;
  const bool refused = latch && __syncthreads_or(threadIdx.x == 0 && is_refused(latch, ledger, number));
  if (refused) spoil(joint.own, thread);
#pragma unroll 1
  for (u64 at = 16 * thread; at < bytes && !refused; at += 16ull * gridDim.x * blockDim.x) {
    const long long left = bytes - at;
    const auto fetch = [&](Value<T, PARTS>& into, u32 rank) { into.fetch(joint.seats[rank].input, NARROW, at, left); };
    Value<T, PARTS> value;
    value.fold(joint.how, joint.how.ranks, fetch, [&](Value<T, PARTS>& fetched, u32) { fetched.widen(joint.how.type); });
    const Chunk result = value.finish(joint.how);
#pragma unroll 1
    for (u32 rank = 0; rank < joint.how.ranks; rank++) store(joint.seats[rank].output + at, left, result);
  }

  // The last block to end tells the ranks.
  __syncthreads();
  if (threadIdx.x > 0) return;
  if (gridDim.x > 1) {
    __threadfence();
    if (atomicInc((u32*)&ledger->ended, gridDim.x - 1) < gridDim.x - 1) return;
  }
  if (!refused) ledger->succeeded = number;
  __threadfence_system();
  if (refused) {
    latch->claimed = 0;
  } else if (latch) {
    latch->finished = number;
  }
#pragma unroll 1
  for (int rank = latch ? 0 : joint.how.ranks - 1; rank >= 0; rank--) {
    *(volatile u64*)joint.seats[rank].mark_at = joint.seats[rank].mark;
  }
}

#define JOINT(name, T, PARTS, BLOCKS_PER_SM)                                                                      \
  extern "C" __global__ void __launch_bounds__(256, BLOCKS_PER_SM) name##_joint(const __grid_constant__ Joint joint) { \
    run_joint<T, PARTS>(joint);                                                                                   \
  }

FOR_TYPES(JOINT)

// Ends a rank's part in a call whose kernel, if it has one, was not in the rank's stream. It is one block.
extern "C" __global__ void __launch_bounds__(256, 1) oxcl_settle(const __grid_constant__ Part part) {
  if (((volatile Ledger*)part.ledger)->succeeded < part.number) {
    spoil(part, threadIdx.x);
    __threadfence_system();
  }
  __syncthreads();
  if (threadIdx.x == 0) *(volatile u64*)part.seat.mark_at = part.seat.mark;
}
