// Arithmetic on 16 bytes at a time, with the same bits as the host's reduction.
//
// Sums are inlined. The rest are calls, which keeps the PTX small and costs little: memory is the limit.

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;

// The codes of `OpKind` and `DataType` in oxcl-core.
enum Op : u32 { SUM, PRODUCT, MAX, MIN, AVG, BIT_AND, BIT_OR, BIT_XOR, PREMUL_SUM };
enum Type : u32 { I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16, F8E4M3, F8E5M2 };

struct alignas(16) Chunk {
  u32 word[4];
};

template <class T>
union Lanes {
  static constexpr int COUNT = 16 / sizeof(T);
  Chunk chunk;
  T at[COUNT];
};

template <class To, class From>
__device__ inline To bit_cast(From from) {
  union {
    From from;
    To to;
  } both = {from};
  return both.to;
}

#ifdef __CUDACC_RTC__
__device__ inline float from_half(u32 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)bits));
  return value;
}

__device__ inline u32 to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#endif

// Integers are held unsigned, so that they wrap.
template <class T>
struct Number {
  static __device__ T sign(u32 type) { return type == I8 || type == I32 || type == I64 ? T(1) << (8 * sizeof(T) - 1) : 0; }

  static __device__ T apply(u32 op, u32 type, T a, T b) {
    if (op == PRODUCT) return a * b;
    if (op == BIT_AND) return a & b;
    if (op == BIT_OR) return a | b;
    if (op == BIT_XOR) return a ^ b;
    return (T(a ^ sign(type)) > T(b ^ sign(type))) == (op == MAX) ? a : b;
  }

  static __device__ T divide(u32 type, T sum, u32 ranks) {
    bool negative = sum & sign(type);
    T quotient = T(negative ? -sum : sum) / ranks;
    return negative ? -quotient : quotient;
  }

  static __device__ T canonical(T value) { return value; }
};

template <class T, class Bits, Bits NOT_A_NUMBER>
struct Float {
  static __device__ T apply(u32 op, u32, T a, T b) {
    if (op == PRODUCT) return a * b;
    if (a != a || b != b) return bit_cast<T>(NOT_A_NUMBER);
    // Equal values differ at most in the sign of zero.
    Bits x = bit_cast<Bits>(a), y = bit_cast<Bits>(b);
    if (a == b) return bit_cast<T>(op == MAX ? x & y : x | y);
    return (a > b) == (op == MAX) ? a : b;
  }

  static __device__ T divide(u32, T sum, u32 ranks) { return sum / T(ranks); }

  static __device__ T canonical(T value) {
    return bit_cast<T>(value != value ? NOT_A_NUMBER : bit_cast<Bits>(value));
  }
};

template <>
struct Number<float> : Float<float, u32, 0x7FC00000u> {};
template <>
struct Number<double> : Float<double, u64, 0x7FF8000000000000ull> {};

#define FOR_LANES(i) _Pragma("unroll") for (int i = 0; i < Lanes<T>::COUNT; i++)

template <class T>
__device__ inline Chunk add(Chunk a, Chunk b) {
  Lanes<T> x = {a}, y = {b};
  FOR_LANES(i) x.at[i] += y.at[i];
  return x.chunk;
}

// Four sums to a word, with no carry from one byte to the next.
template <>
__device__ inline Chunk add<u8>(Chunk a, Chunk b) {
  const u32 LOW = 0x7F7F7F7F;
#pragma unroll
  for (int i = 0; i < 4; i++) a.word[i] = ((a.word[i] & LOW) + (b.word[i] & LOW)) ^ ((a.word[i] ^ b.word[i]) & ~LOW);
  return a;
}

// Any op but a sum.
template <class T>
__device__ __noinline__ Chunk apply(u32 op, u32 type, Chunk a, Chunk b) {
  Lanes<T> x = {a}, y = {b};
  FOR_LANES(i) x.at[i] = Number<T>::apply(op, type, x.at[i], y.at[i]);
  return x.chunk;
}

template <class T>
__device__ __noinline__ Chunk divide(u32 type, Chunk sum, u32 ranks) {
  Lanes<T> x = {sum};
  FOR_LANES(i) x.at[i] = Number<T>::divide(type, x.at[i], ranks);
  return x.chunk;
}

template <class T>
__device__ inline Chunk canonical(Chunk value) {
  Lanes<T> x = {value};
  FOR_LANES(i) x.at[i] = Number<T>::canonical(x.at[i]);
  return x.chunk;
}

// Four 16-bit floats, as f32.
__device__ inline Chunk widen_halves(u32 type, u32 low, u32 high) {
  if (type == BF16) return {{low << 16, low & 0xFFFF0000, high << 16, high & 0xFFFF0000}};
  Lanes<float> x;
  x.at[0] = from_half(low), x.at[1] = from_half(low >> 16);
  x.at[2] = from_half(high), x.at[3] = from_half(high >> 16);
  return x.chunk;
}

__device__ inline u32 narrow_half(u32 type, u32 bits) {
  float value = bit_cast<float>(bits);
  if (type == BF16) return value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  return value != value ? 0x7E00 : to_half(value);
}

// Four 8-bit floats, as f32. Both kinds are an f16 with fewer bits.
__device__ __noinline__ Chunk widen_quarters(u32 type, u32 word) {
  Lanes<float> x;
#pragma unroll
  for (int i = 0; i < 4; i++, word >>= 8) {
    u32 size = word & 0x7F;
    u32 half = type == F8E5M2 ? size << 8 : size == 0x7F ? 0x7E00 : size << 7;
    x.at[i] = from_half((word & 0x80) << 8 | half) * (type == F8E5M2 ? 1.0f : 256.0f);
  }
  return x.chunk;
}

// Rounds to nearest even, and saturates.
__device__ __noinline__ u32 narrow_quarters(u32 type, Chunk wide) {
  const bool e5 = type == F8E5M2;
  const u32 fraction = e5 ? 2 : 3, bias = e5 ? 15 : 7, dropped = 23 - fraction;
  const u32 largest = bit_cast<u32>(e5 ? 57344.0f : 448.0f), smallest_normal = (128 - bias) << 23;
  // The unit in the last place of this number is the smallest subnormal, so adding it does the rounding.
  const u32 rounder = smallest_normal + (dropped << 23);
  u32 word = 0;
#pragma unroll
  for (int i = 0; i < 4; i++) {
    u32 size = wide.word[i] & 0x7FFFFFFF, kept = size < largest ? size : largest;
    u32 normal = (kept + (1 << (dropped - 1)) - 1 + (kept >> dropped & 1) - ((127 - bias) << 23)) >> dropped;
    u32 subnormal = bit_cast<u32>(bit_cast<float>(kept) + bit_cast<float>(rounder)) - rounder;
    u32 number = (wide.word[i] >> 24 & 0x80) | (kept < smallest_normal ? subnormal : normal);
    word |= (size > 0x7F800000 ? (e5 ? 0x7E : 0x7F) : number) << 8 * i;
  }
  return word;
}
