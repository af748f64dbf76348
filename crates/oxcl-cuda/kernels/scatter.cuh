// The kernel that puts a sparse call's blocks in their places. The structs mirror src/scatter.rs.

struct Piece {
  u64 target, bytes, first, sources;
};

struct Scatter {
  u64 into, from, pieces, piece_count, sources;
  u32 type, unused;
};

// The sum of one chunk of each source, in their order. `PARTS` is 2 for 16-bit floats, which are rounded once.
template <class T, int PARTS>
__device__ __noinline__ Chunk add_sources(u32 type, u64 from, const u64* sources, u64 count, long long left) {
  Chunk sum[PARTS] = {};
#pragma unroll 1
  for (u64 source = 0; source < count; source++) {
    const Chunk raw = load(from + sources[source], left);
    FOR_PARTS(i) {
      const Chunk term = PARTS == 1 ? raw : widen_halves(type, raw.word[2 * i], raw.word[2 * i + 1]);
      sum[i] = source ? add<T>(sum[i], term) : term;
    }
  }
  if constexpr (PARTS == 2) {
    Chunk result;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const u32* pair = sum[i / 2].word + i % 2 * 2;
      result.word[i] = narrow_half(type, pair[0]) | narrow_half(type, pair[1]) << 16;
    }
    return result;
  } else {
    return canonical<T>(sum[0]);
  }
}

__device__ inline Chunk add_sources_of(u32 type, u64 from, const u64* sources, u64 count, long long left) {
  if (type == I8 || type == U8) return add_sources<u8, 1>(type, from, sources, count, left);
  if (type == I32 || type == U32) return add_sources<u32, 1>(type, from, sources, count, left);
  if (type == I64 || type == U64) return add_sources<u64, 1>(type, from, sources, count, left);
  if (type == F32) return add_sources<float, 1>(type, from, sources, count, left);
  if (type == F64) return add_sources<double, 1>(type, from, sources, count, left);
  return add_sources<float, 2>(type, from, sources, count, left);
}

// A team of up to 32 threads takes a piece at a time. Pieces are apart, so no write needs an atomic.
extern "C" __global__ void __launch_bounds__(1024, 1) oxcl_scatter(const Scatter scatter) {
  const u32 width = blockDim.x < 32 ? blockDim.x : 32, teams = blockDim.x / width, team = threadIdx.x / width;
  if (team >= teams) return;
#pragma unroll 1
  for (u64 index = u64(blockIdx.x) * teams + team; index < scatter.piece_count; index += u64(gridDim.x) * teams) {
    const Piece piece = ((const Piece*)scatter.pieces)[index];
    const u64* sources = (const u64*)scatter.sources + piece.first;
#pragma unroll 1
    for (u64 at = 16 * (threadIdx.x % width); at < piece.bytes; at += 16 * width) {
      const long long left = piece.bytes - at;
      const u64 from = scatter.from + at;
      const Chunk value = piece.sources == 1 ? load(from + sources[0], left)
                                             : add_sources_of(scatter.type, from, sources, piece.sources, left);
      store(scatter.into + piece.target + at, left, value);
    }
  }
}
