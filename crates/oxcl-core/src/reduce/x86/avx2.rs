//! 256-bit registers, with F16C for half precision.

use std::arch::x86_64::*;

use crate::reduce::table::kernel_set;
use crate::reduce::vector::{Bits, Float, NAN_32, NAN_64, methods};

kernel_set!("avx2", __m256, __m256d, is_x86_feature_detected: "avx2", "f16c");

super::float!(
    __m256,
    f32,
    [_mm256_set1_ps, _mm256_add_ps, _mm256_mul_ps, _mm256_div_ps, _mm256_min_ps, _mm256_or_ps, _mm256_xor_ps],
    |a| _mm256_blendv_ps(a, Self::bits(NAN_32), _mm256_cmp_ps::<_CMP_UNORD_Q>(a, a))
);
super::float!(
    __m256d,
    f64,
    [_mm256_set1_pd, _mm256_add_pd, _mm256_mul_pd, _mm256_div_pd, _mm256_min_pd, _mm256_or_pd, _mm256_xor_pd],
    |a| _mm256_blendv_pd(a, _mm256_set1_pd(f64::from_bits(NAN_64)), _mm256_cmp_pd::<_CMP_UNORD_Q>(a, a))
);

use {_mm256_castps_si256 as int, _mm256_castsi256_ps as float};

impl Bits for __m256 {
    methods! {
        fn any_nan(a: Self, b: Self) -> bool { _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_UNORD_Q>(a, b)) != 0 }
        fn bits(value: u32) -> Self { float(_mm256_set1_epi32(value as i32)) }
        fn and(a: Self, b: Self) -> Self { _mm256_and_ps(a, b) }
        fn or(a: Self, b: Self) -> Self { _mm256_or_ps(a, b) }
        fn add_bits(a: Self, b: Self) -> Self { float(_mm256_add_epi32(int(a), int(b))) }
        fn sub_bits(a: Self, b: Self) -> Self { float(_mm256_sub_epi32(int(a), int(b))) }
        fn min_bits(a: Self, b: Self) -> Self { float(_mm256_min_epi32(int(a), int(b))) }
        fn max_bits(a: Self, b: Self) -> Self { float(_mm256_max_epi32(int(a), int(b))) }
        fn shift_left(a: Self, by: u32) -> Self { float(_mm256_sllv_epi32(int(a), int(Self::bits(by)))) }
        fn shift_right(a: Self, by: u32) -> Self { float(_mm256_srlv_epi32(int(a), int(Self::bits(by)))) }
        fn if_above(a: Self, limit: Self, then: Self, otherwise: Self) -> Self {
            _mm256_blendv_ps(otherwise, then, float(_mm256_cmpgt_epi32(int(a), int(limit))))
        }
        fn load_u8(from: *const u8) -> Self { float(_mm256_cvtepu8_epi32(_mm_loadu_si64(from))) }
        fn load_u16(from: *const u8) -> Self { float(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()))) }
        fn store_u8(to: *mut u8, a: Self) {
            let words = pack(a);
            _mm_storeu_si64(to, _mm_packus_epi16(words, words))
        }
        fn store_u16(to: *mut u8, a: Self) { _mm_storeu_si128(to.cast(), pack(a)) }
        fn load_f16(from: *const u8) -> Self { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) }
        fn store_f16(to: *mut u8, a: Self) {
            _mm_storeu_si128(to.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a))
        }
        fn store_f16_sums(to: *mut u8, first: Self, second: Self) {
            let low = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(first);
            let high = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(second);
            store_halves(to, _mm256_set_m128i(high, low), 0x7E00)
        }
        fn store_bf16_sums(to: *mut u8, even: Self, odd: Self) {
            let kept = _mm256_blend_epi16::<0xAA>(_mm256_srli_epi32::<16>(int(even)), int(odd));
            let dropped = _mm256_blend_epi16::<0xAA>(int(even), _mm256_slli_epi32::<16>(int(odd)));
            // One less under an even value, so that a tie leaves it. A NaN drops only zeros.
            let biased = _mm256_subs_epu16(dropped, _mm256_andnot_si256(kept, _mm256_set1_epi16(1)));
            store_halves(to, _mm256_add_epi16(kept, _mm256_srli_epi16::<15>(biased)), 0x7FC0)
        }
    }
}

methods! {
    // A quiet NaN has every bit that the canonical one has. This takes no branch, which costs more on Zen.
    fn store_halves(to: *mut u8, halves: __m256i, nan: i16) {
        let nan = _mm256_set1_epi16(nan);
        let is_nan = _mm256_cmpeq_epi16(_mm256_and_si256(halves, nan), nan);
        _mm256_storeu_si256(to.cast(), _mm256_blendv_epi8(halves, nan, is_nan))
    }
    fn pack(a: __m256) -> __m128i {
        _mm_packus_epi32(_mm256_castsi256_si128(int(a)), _mm256_extracti128_si256::<1>(int(a)))
    }
}
