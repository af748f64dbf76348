// The kernel that gathers a net plugin's pages into place. The first two structs are NCCL's `loadMeta` and
// `netUnpackMeta`; the others mirror src/unpack.rs.

constexpr u32 QUEUE_DEPTH = 16, SLICE_PAGES = 2048, CACHED_PAGES = 4, MAX_SLICES = 32, UNPACK_WARPS = 8;

struct alignas(16) Page {
  u32 source, bytes;
  u64 target;
};

struct PageQueue {
  Page pages[QUEUE_DEPTH][SLICE_PAGES];
  u64 counts[QUEUE_DEPTH];
};

struct Slice {
  u64 queue, head, bounce, bounce_bytes, into, into_bytes;
};

struct Unpack {
  Chunk filler;
  u64 refused, failed, slice_count, unused;
  Slice slices[MAX_SLICES];
};

// A warp copies `bytes` bytes between addresses that are equal modulo the size of a `Word`.
template <class Word>
__device__ inline void copy_page(u8* into, const u8* from, u32 bytes, u32 lane, u32 lanes) {
  // This many loads are under way before the first store: a page of 4 KiB, at full width.
  constexpr u32 AHEAD = 8;
  const u32 misfit = u32(-u64(into) % sizeof(Word)), lead = misfit < bytes ? misfit : bytes;
  const u32 words = (bytes - lead) / sizeof(Word), tail = lead + words * sizeof(Word);
  const Word* source = (const Word*)(from + lead) + lane;
  Word* target = (Word*)(into + lead) + lane;
  u32 left = words;
#pragma unroll 1
  for (; left >= AHEAD * lanes; left -= AHEAD * lanes, source += AHEAD * lanes, target += AHEAD * lanes) {
    Word held[AHEAD];
#pragma unroll
    for (u32 i = 0; i < AHEAD; i++) held[i] = source[i * lanes];
#pragma unroll
    for (u32 i = 0; i < AHEAD; i++) target[i * lanes] = held[i];
  }
#pragma unroll 1
  for (u32 at = 0; at + lane < left; at += lanes) target[at] = source[at];
#pragma unroll 1
  for (u32 index = lane; index < lead + (bytes - tail); index += lanes) {
    const u32 at = index < lead ? index : tail + (index - lead);
    into[at] = from[at];
  }
}

__device__ inline void copy_page_widely(u8* into, const u8* from, u32 bytes, u32 lane, u32 lanes) {
  const u64 apart = u64(into) ^ u64(from);
  if (apart % 16 == 0) return copy_page<Chunk>(into, from, bytes, lane, lanes);
  if (apart % 8 == 0) return copy_page<u64>(into, from, bytes, lane, lanes);
  if (apart % 4 == 0) return copy_page<u32>(into, from, bytes, lane, lanes);
  if (apart % 2 == 0) return copy_page<unsigned short>(into, from, bytes, lane, lanes);
  copy_page<u8>(into, from, bytes, lane, lanes);
}

// Each slice has an equal share of the blocks, whose warps take up to `CACHED_PAGES` pages at a time.
extern "C" __global__ void __launch_bounds__(32 * UNPACK_WARPS, 4) oxcl_unpack(const __grid_constant__ Unpack unpack) {
  // A page is checked and copied from this copy, so a plugin that rewrites it meanwhile cannot get past the check.
  __shared__ Page cache[UNPACK_WARPS][CACHED_PAGES];
  const u32 lanes = blockDim.x < 32 ? blockDim.x : 32, lane = threadIdx.x % lanes, block_warps = blockDim.x / lanes;
  const u32 blocks = gridDim.x / u32(unpack.slice_count), number = blockIdx.x / blocks;
  const u32 warps = blocks * block_warps, warp = blockIdx.x % blocks * block_warps + threadIdx.x / lanes;
  const Slice& slice = unpack.slices[number];
  const volatile PageQueue* queue = (const volatile PageQueue*)slice.queue;
  volatile u64* refused = (volatile u64*)unpack.refused;
  Page* cached = cache[threadIdx.x / lanes];

  if (unpack.failed && __syncthreads_or(*(const volatile u64*)unpack.failed != 0)) {
    const u64 threads = u64(warps) * lanes;
#pragma unroll 1
    for (u64 at = 16 * (u64(warp) * lanes + lane); at < slice.into_bytes; at += 16 * threads) {
      store(slice.into + at, slice.into_bytes - at, unpack.filler);
    }
    return;
  }

  const u32 row = slice.head % QUEUE_DEPTH;
  const u64 count = queue->counts[row];
  if (count > SLICE_PAGES) {
    *refused = number + 1;
    return;
  }
  u32 batch = (u32(count) + warps - 1) / warps;
  while (batch > CACHED_PAGES) batch = (batch + 1) / 2;
#pragma unroll 1
  for (u32 first = warp * batch; first < count; first += warps * batch) {
    const u32 pages = count - first < batch ? count - first : batch;
#pragma unroll 1
    for (u32 index = lane; index < pages; index += lanes) {
      const volatile Page& page = queue->pages[row][first + index];
      cached[index] = {page.source, page.bytes, page.target};
    }
    __syncwarp();
#pragma unroll 1
    for (u32 index = 0; index < pages; index++) {
      const Page page = cached[index];
      const bool fits = u64(page.source) + page.bytes <= slice.bounce_bytes && page.target <= slice.into_bytes &&
                        page.bytes <= slice.into_bytes - page.target;
      if (fits) {
        copy_page_widely((u8*)slice.into + page.target, (const u8*)slice.bounce + page.source, page.bytes, lane, lanes);
      } else {
        *refused = number + 1;
      }
    }
    __syncwarp();
  }
}
