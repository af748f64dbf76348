//! 512-bit registers.

use std::arch::x86_64::*;

use crate::reduce::table::kernel_set;
use crate::reduce::vector::{Bits, Float, NAN_32, NAN_64, methods};

kernel_set!("avx512", __m512, __m512d, is_x86_feature_detected: "avx512f", "avx512bw", "avx512dq");

super::float!(
    __m512,
    f32,
    [_mm512_set1_ps, _mm512_add_ps, _mm512_mul_ps, _mm512_div_ps, _mm512_min_ps, _mm512_or_ps, _mm512_xor_ps],
    |a| _mm512_mask_mov_ps(a, _mm512_cmpunord_ps_mask(a, a), Self::bits(NAN_32))
);
super::float!(
    __m512d,
    f64,
    [_mm512_set1_pd, _mm512_add_pd, _mm512_mul_pd, _mm512_div_pd, _mm512_min_pd, _mm512_or_pd, _mm512_xor_pd],
    |a| _mm512_mask_mov_pd(a, _mm512_cmpunord_pd_mask(a, a), _mm512_set1_pd(f64::from_bits(NAN_64)))
);

use {_mm512_castps_si512 as int, _mm512_castsi512_ps as float};

impl Bits for __m512 {
    methods! {
        fn any_nan(a: Self, b: Self) -> bool { _mm512_cmpunord_ps_mask(a, b) != 0 }
        fn bits(value: u32) -> Self { float(_mm512_set1_epi32(value as i32)) }
        fn and(a: Self, b: Self) -> Self { _mm512_and_ps(a, b) }
        fn or(a: Self, b: Self) -> Self { _mm512_or_ps(a, b) }
        fn add_bits(a: Self, b: Self) -> Self { float(_mm512_add_epi32(int(a), int(b))) }
        fn sub_bits(a: Self, b: Self) -> Self { float(_mm512_sub_epi32(int(a), int(b))) }
        fn min_bits(a: Self, b: Self) -> Self { float(_mm512_min_epi32(int(a), int(b))) }
        fn max_bits(a: Self, b: Self) -> Self { float(_mm512_max_epi32(int(a), int(b))) }
        fn shift_left(a: Self, by: u32) -> Self { float(_mm512_sllv_epi32(int(a), int(Self::bits(by)))) }
        fn shift_right(a: Self, by: u32) -> Self { float(_mm512_srlv_epi32(int(a), int(Self::bits(by)))) }
        fn if_above(a: Self, limit: Self, then: Self, otherwise: Self) -> Self {
            _mm512_mask_mov_ps(otherwise, _mm512_cmpgt_epi32_mask(int(a), int(limit)), then)
        }
        fn load_u8(from: *const u8) -> Self { float(_mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast()))) }
        fn load_u16(from: *const u8) -> Self { float(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()))) }
        fn store_u8(to: *mut u8, a: Self) { _mm_storeu_si128(to.cast(), _mm512_cvtepi32_epi8(int(a))) }
        fn store_u16(to: *mut u8, a: Self) { _mm256_storeu_si256(to.cast(), _mm512_cvtepi32_epi16(int(a))) }
        fn load_f16(from: *const u8) -> Self { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) }
        fn store_f16(to: *mut u8, a: Self) {
            _mm256_storeu_si256(to.cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a))
        }
    }
}
