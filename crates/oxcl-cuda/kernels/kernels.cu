// The kernels that run a schedule's steps. No kernel waits for a peer: streams do, between kernels.
//
// The structs here mirror src/launch.rs, which says what the fields mean. After a change, run
// gpu/build_kernels.py. Every loop strides by the launch's shape, so any shape gives the same result.

#include "numbers.cuh"

constexpr int MAX_STEPS = 16, MAX_OPERANDS = 32, MAX_NOTES = 40;
// With inputs taken in pairs, this many pending sums serve a step of 16 inputs.
constexpr int LEVELS = 3;
// How often a block looks for the first block's verdict.
constexpr int PATIENCE = 200;

enum Action : u32 { COPY, ACCUMULATE, FINISH };
enum Form : u32 { NARROW, WIDE, SCALED, KEPT };
enum Trouble : u32 { NONE, POISONED, MALFORMED, OTHER_CALL };

struct Step {
  u64 into, bytes;
  u32 first, inputs, action, fill;
};

struct Operand {
  u64 at, count;
  u32 envelope, message, bytes, reach, peer, form;
};

struct Note {
  u64 at, value;
};

struct Status {
  u64 failed, hold, call, trouble, peer, expected_count, signature[3];
};

// What the first block has found out, for the others. `stamp` is twice the launch's, plus 1 if it is refused.
struct Verdict {
  u64 stamp, data[MAX_OPERANDS];
};

struct Arithmetic {
  u32 type, op, ranks;
};

struct Launch {
  Chunk factor, not_a_number;
  u64 status, verdict, stamp, poison[2], call, seq, fields, factor_at, keep_at;
  Arithmetic how;
  u32 step_count, operand_count, note_count;
  Step steps[MAX_STEPS];
  Operand operands[MAX_OPERANDS];
  Note notes[MAX_NOTES];
};

// The first `bytes` bytes at `at`, whatever its alignment. The rest are 0.
__device__ __noinline__ Chunk load_slowly(u64 at, long long bytes) {
  if (bytes >= 16 && at % 4 == 0) {
    const u32* word = (const u32*)at;
    return {{word[0], word[1], word[2], word[3]}};
  }
  u64 low = 0, high = 0;
#pragma unroll 1
  for (int i = 0; i < 16 && i < bytes; i++) {
    u64 byte = u64(((const u8*)at)[i]) << 8 * (i % 8);
    low |= i < 8 ? byte : 0, high |= i < 8 ? 0 : byte;
  }
  return {{u32(low), u32(low >> 32), u32(high), u32(high >> 32)}};
}

__device__ __noinline__ void store_slowly(u64 at, long long bytes, Chunk value) {
  if (bytes >= 16 && at % 4 == 0) {
#pragma unroll
    for (int i = 0; i < 4; i++) ((volatile u32*)at)[i] = value.word[i];
    return;
  }
  u64 low = value.word[0] | u64(value.word[1]) << 32, high = value.word[2] | u64(value.word[3]) << 32;
#pragma unroll 1
  for (int i = 0; i < 16 && i < bytes; i++) ((u8*)at)[i] = u8((i < 8 ? low : high) >> 8 * (i % 8));
}

__device__ inline Chunk load(u64 at, long long bytes) {
  if (bytes >= 16 && at % 16 == 0) return *(const Chunk*)at;
  return load_slowly(at, bytes);
}

__device__ inline void store(u64 at, long long bytes, Chunk value) {
  if (bytes >= 16 && at % 16 == 0) {
    *(Chunk*)at = value;
  } else {
    store_slowly(at, bytes, value);
  }
}

// Finds an operand's data. One that a peer sent is looked up in its envelope, which is not trusted.
__device__ inline Trouble locate(const Launch& launch, const Operand& operand, u64& data) {
  data = operand.at;
  if (!operand.envelope) return NONE;
  const volatile u64* outbox = (const volatile u64*)operand.at;
  const volatile u64* envelope = outbox + operand.envelope;
  u64 poison = outbox[0], seq = envelope[0], count = envelope[1], fields = envelope[2], list = envelope[3];
  // A peer that has failed may have left an old envelope. One with our number is not old.
  const bool same_number = seq == launch.seq, same_call = same_number && count == operand.count && fields == launch.fields;
  if (poison && (same_call || !same_number)) return POISONED;
  if (!same_call) return OTHER_CALL;
  if (list >= operand.reach / 8 || list + operand.message >= operand.reach / 8) return MALFORMED;
  u64 entry = outbox[list + operand.message], offset = entry >> 32;
  if (u32(entry) != operand.bytes || offset + operand.bytes > operand.reach) return MALFORMED;
  data += offset;
  return NONE;
}

// Tells the peers not to trust our outboxes, and the host which call was spoiled first, and why.
__device__ inline void report(const Launch& launch, const u32* troubles) {
#pragma unroll
  for (int i = 0; i < 2; i++) {
    if (launch.poison[i]) *(volatile u64*)launch.poison[i] = 1;
  }
  volatile Status* status = (volatile Status*)launch.status;
  if (status->failed) return;
  // A peer in another call explains more than a peer that failed.
  u32 worst = 0;
#pragma unroll 1
  for (u32 i = 1; i < launch.operand_count; i++) worst = troubles[i] > troubles[worst] ? i : worst;
  const Operand& operand = launch.operands[worst];
#pragma unroll
  for (int i = 0; i < 3; i++) status->signature[i] = ((const volatile u64*)operand.at)[operand.envelope + i];
  status->peer = operand.peer;
  status->expected_count = operand.count;
  status->trouble = troubles[worst];
  __threadfence_system();
  status->hold = ~0ull;
  status->call = launch.call;
  __threadfence_system();
  status->failed = 1;
}

// Whether the launch may go on. If so, `data` holds each operand's address.
__device__ inline bool examine(const Launch& launch, u64* data) {
  __shared__ u32 troubles[MAX_OPERANDS];
  bool refused = threadIdx.x == blockDim.x - 1 && ((volatile Status*)launch.status)->failed;
#pragma unroll 1
  for (u32 i = threadIdx.x; i < launch.operand_count; i += blockDim.x) {
    troubles[i] = locate(launch, launch.operands[i], data[i]);
    refused |= troubles[i] != NONE;
  }
  if (!__syncthreads_or(refused)) return true;
  if (threadIdx.x == 0) report(launch, troubles);
  return false;
}

// As `examine`, which only the first block should run: reads of one address in host memory take turns, at a
// microsecond each. A block that does not hear from the first one soon runs it after all.
__device__ inline bool admit(const Launch& launch, u64* data) {
  volatile Verdict* verdict = (volatile Verdict*)launch.verdict;
  bool told = false;
#pragma unroll 1
  for (int tries = 0; blockIdx.x > 0 && threadIdx.x == 0 && tries < PATIENCE && !told; tries++) {
    told = verdict->stamp / 2 == launch.stamp;
    __threadfence();
  }
  if (__syncthreads_or(told)) {
#pragma unroll 1
    for (u32 i = threadIdx.x; i < launch.operand_count; i += blockDim.x) data[i] = verdict->data[i];
    return !__syncthreads_or(threadIdx.x == 0 && verdict->stamp % 2);
  }
  const bool admitted = examine(launch, data);
  if (blockIdx.x == 0 && threadIdx.x == 0 && gridDim.x > 1) {
#pragma unroll 1
    for (u32 i = 0; i < launch.operand_count; i++) verdict->data[i] = data[i];
    __threadfence();
    verdict->stamp = 2 * launch.stamp + !admitted;
  }
  return admitted;
}

// Copies `bytes` bytes, or with no source, fills them with `filler`.
__device__ __noinline__ void copy(u64 into, u64 from, u64 bytes, u64 thread, Chunk filler) {
  const u64 stride = 16ull * gridDim.x * blockDim.x;
  u64 at = 16 * thread;
  if (from && (from | into) % 16 == 0) {
#pragma unroll 1
    for (; at + 3 * stride + 16 <= bytes; at += 4 * stride) {
      Chunk held[4];
#pragma unroll
      for (int i = 0; i < 4; i++) held[i] = *(const Chunk*)(from + at + i * stride);
#pragma unroll
      for (int i = 0; i < 4; i++) *(Chunk*)(into + at + i * stride) = held[i];
    }
  }
#pragma unroll 1
  for (; at < bytes; at += stride) store(into + at, bytes - at, from ? load(from + at, bytes - at) : filler);
}

#define FOR_PARTS(i) _Pragma("unroll") for (int i = 0; i < PARTS; i++)

// The element at `at` in every lane, as the accumulator's type.
template <class T, int PARTS>
__device__ __noinline__ Chunk read_factor(u32 type, u64 at) {
  if constexpr (PARTS == 2) {
    const u32 pair = *(const unsigned short*)at * 0x10001u;
    return widen_halves(type, pair, pair);
  } else if constexpr (PARTS == 4) {
    return widen_quarters(type, *(const u8*)at * 0x1010101u);
  } else {
    Lanes<T> lanes;
#pragma unroll
    for (int i = 0; i < Lanes<T>::COUNT; i++) lanes.at[i] = *(const T*)at;
    return lanes.chunk;
  }
}

// One chunk of the call's type, held as `PARTS` chunks of the accumulator's type `T`.
template <class T, int PARTS>
struct Value {
  Chunk part[PARTS];

  // `at` and `left` count bytes of the call's type.
  __device__ void fetch(u64 data, u32 form, u64 at, long long left) {
    const bool wide = form == WIDE;
    part[0] = load(data + (wide ? at * PARTS : at), wide ? left * PARTS : left);
    if (!wide) return;
    FOR_PARTS(i) if (i) part[i] = load(data + at * PARTS + 16 * i, left * PARTS - 16 * i);
  }

  // Apart from `fetch`, so that two loads are in flight before either is used.
  __device__ void widen(u32 type) {
    const Chunk raw = part[0];
    if constexpr (PARTS == 2) FOR_PARTS(i) part[i] = widen_halves(type, raw.word[2 * i], raw.word[2 * i + 1]);
    if constexpr (PARTS == 4) FOR_PARTS(i) part[i] = widen_quarters(type, raw.word[i]);
  }

  __device__ void scale(const Launch& launch) {
    const u32 type = launch.how.type;
    const Chunk factor = launch.factor_at ? read_factor<T, PARTS>(type, launch.factor_at) : launch.factor;
    FOR_PARTS(i) part[i] = apply<T>(PRODUCT, type, part[i], factor);
  }

  __device__ void combine(const Arithmetic& how, const Value& other) {
    if (how.op == SUM || how.op == AVG || how.op == PREMUL_SUM) {
      FOR_PARTS(i) part[i] = add<T>(part[i], other.part[i]);
    } else {
      FOR_PARTS(i) part[i] = apply<T>(how.op, how.type, part[i], other.part[i]);
    }
  }

  __device__ void take_if(bool wanted, const Value& other) {
#pragma unroll
    for (int i = 0; i < 4 * PARTS; i++) {
      u32& word = part[i / 4].word[i % 4];
      word = wanted ? other.part[i / 4].word[i % 4] : word;
    }
  }

  // Becomes the reduction of `count` inputs, each of which is made by `fetch` and then `prepare`.
  //
  // The fixed order is that of a binary counter: pair number `n` absorbs one pending sum per trailing 1 bit,
  // and the last pair absorbs all that are left.
  template <class Fetch, class Prepare>
  __device__ void fold(const Arithmetic& how, u32 count, Fetch fetch, Prepare prepare) {
    Value next, pending[LEVELS] = {};
#pragma unroll 1
    for (u32 input = 0; input < count; input += 2) {
      const bool paired = input + 1 < count, last = input + 2 >= count;
      fetch(*this, input);
      if (paired) fetch(next, input + 1);
      prepare(*this, input);
      if (paired) prepare(next, input + 1), combine(how, next);
      if (count <= 2) break;
      // No branch stores to `pending`: the compiler would merge them, and move it out of registers.
      bool rising = true;
#pragma unroll
      for (int level = 0; level < LEVELS; level++) {
        const bool held = input >> (level + 1) & 1, rests = rising && !held && !last;
        if (rising && held) combine(how, pending[level]);
        pending[level].take_if(rests, *this);
        rising &= !rests;
      }
    }
  }

  __device__ Chunk finish(const Arithmetic& how) {
    if (how.op == AVG) FOR_PARTS(i) part[i] = divide<T>(how.type, part[i], how.ranks);
    Chunk result;
    if constexpr (PARTS == 1) result = canonical<T>(part[0]);
    if constexpr (PARTS == 2) {
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const u32* pair = part[i / 2].word + i % 2 * 2;
        result.word[i] = narrow_half(how.type, pair[0]) | narrow_half(how.type, pair[1]) << 16;
      }
    }
    if constexpr (PARTS == 4) FOR_PARTS(i) result.word[i] = narrow_quarters(how.type, part[i]);
    return result;
  }
};

template <class T, int PARTS>
__device__ inline void reduce(const Launch& launch, const Step& step, const u64* data, u64 thread) {
  const u64 bytes = step.bytes, stride = 16ull * gridDim.x * blockDim.x;
  const Operand* inputs = launch.operands + step.first;
  data += step.first;
#pragma unroll 1
  for (u64 at = 16 * thread; at < bytes; at += stride) {
    const long long left = bytes - at;
    const auto fetch = [&](Value<T, PARTS>& into, u32 input) { into.fetch(data[input], inputs[input].form, at, left); };
    const auto prepare = [&](Value<T, PARTS>& fetched, u32 input) {
      if (inputs[input].form == KEPT) store(launch.keep_at + at, left, fetched.part[0]);
      if (inputs[input].form != WIDE) fetched.widen(launch.how.type);
      if (inputs[input].form == SCALED) fetched.scale(launch);
    };
    Value<T, PARTS> value;
    value.fold(launch.how, step.inputs, fetch, prepare);
    if (step.action == FINISH) {
      store(step.into + at, left, value.finish(launch.how));
    } else {
      FOR_PARTS(i) store(step.into + at * PARTS + 16 * i, left * PARTS - 16 * i, value.part[i]);
    }
  }
}

// The steps of one launch are independent of each other.
template <class T, int PARTS>
__device__ inline void run(const Launch& launch) {
  __shared__ u64 data[MAX_OPERANDS];
  const bool admitted = admit(launch, data);
  if (admitted && blockIdx.x == gridDim.x - 1) {
#pragma unroll 1
    for (u32 i = threadIdx.x; i < launch.note_count; i += blockDim.x) *(u64*)launch.notes[i].at = launch.notes[i].value;
  }
#pragma unroll 1
  for (u32 index = 0; index < launch.step_count; index++) {
    const Step& step = launch.steps[index];
    // Steps start on different blocks, so that short ones run side by side.
    const u32 block = (blockIdx.x + index * gridDim.x / launch.step_count) % gridDim.x;
    const u64 thread = u64(block) * blockDim.x + threadIdx.x;
    if (admitted && step.action != COPY) {
      if constexpr (PARTS > 0) reduce<T, PARTS>(launch, step, data, thread);
    } else if (admitted || step.fill) {
      copy(step.into, admitted ? data[step.first] : 0, step.bytes, thread, launch.not_a_number);
    }
  }
}

#define KERNEL(name, T, PARTS, BLOCKS_PER_SM)                                                               \
  extern "C" __global__ void __launch_bounds__(256, BLOCKS_PER_SM) name(const __grid_constant__ Launch launch) { \
    run<T, PARTS>(launch);                                                                                  \
  }

#define FOR_TYPES(EACH)           \
  EACH(oxcl_int8, u8, 1, 4)       \
  EACH(oxcl_int32, u32, 1, 4)     \
  EACH(oxcl_int64, u64, 1, 4)     \
  EACH(oxcl_float8, float, 4, 2)  \
  EACH(oxcl_float16, float, 2, 3) \
  EACH(oxcl_float32, float, 1, 4) \
  EACH(oxcl_float64, double, 1, 4)

KERNEL(oxcl_copy, u8, 0, 4)
FOR_TYPES(KERNEL)

// Copies the range that three words at `order` name when it runs: where to, where from, and how many bytes.
extern "C" __global__ void __launch_bounds__(256, 4) oxcl_copy_as_told(const u64 order) {
  __shared__ u64 words[3];
  for (u32 i = threadIdx.x; i < 3; i += blockDim.x) words[i] = ((const volatile u64*)order)[i];
  __syncthreads();
  copy(words[0], words[1], words[2], u64(blockIdx.x) * blockDim.x + threadIdx.x, {});
}

#include "joint.cuh"
#include "scatter.cuh"
#include "unpack.cuh"
