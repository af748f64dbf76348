//! 128-bit registers on 64-bit Arm, whose min and max already follow our rules.

use std::arch::aarch64::*;

use super::table::kernel_set;
use super::vector::{Bits, Float, NAN_32, NAN_64, methods};

kernel_set!("neon", float32x4_t, float64x2_t, is_aarch64_feature_detected: "neon");

impl Float for float32x4_t {
    type Lane = f32;

    methods! {
        fn splat(value: usize) -> Self { vdupq_n_f32(value as f32) }
        fn add(a: Self, b: Self) -> Self { vaddq_f32(a, b) }
        fn mul(a: Self, b: Self) -> Self { vmulq_f32(a, b) }
        fn div(a: Self, b: Self) -> Self { vdivq_f32(a, b) }
        fn min(a: Self, b: Self) -> Self { vminq_f32(a, b) }
        fn max(a: Self, b: Self) -> Self { vmaxq_f32(a, b) }
        fn canonical(a: Self) -> Self { vbslq_f32(vceqq_f32(a, a), a, Self::bits(NAN_32)) }
    }
}

impl Float for float64x2_t {
    type Lane = f64;

    methods! {
        fn splat(value: usize) -> Self { vdupq_n_f64(value as f64) }
        fn add(a: Self, b: Self) -> Self { vaddq_f64(a, b) }
        fn mul(a: Self, b: Self) -> Self { vmulq_f64(a, b) }
        fn div(a: Self, b: Self) -> Self { vdivq_f64(a, b) }
        fn min(a: Self, b: Self) -> Self { vminq_f64(a, b) }
        fn max(a: Self, b: Self) -> Self { vmaxq_f64(a, b) }
        fn canonical(a: Self) -> Self { vbslq_f64(vceqq_f64(a, a), a, vdupq_n_f64(f64::from_bits(NAN_64))) }
    }
}

use {vreinterpretq_f32_s32 as float, vreinterpretq_s32_f32 as int, vreinterpretq_u32_f32 as unsigned};

impl Bits for float32x4_t {
    methods! {
        fn any_nan(a: Self, b: Self) -> bool { vmaxvq_f32(vmaxq_f32(a, b)).is_nan() }
        fn bits(value: u32) -> Self { float(vdupq_n_s32(value as i32)) }
        fn and(a: Self, b: Self) -> Self { float(vandq_s32(int(a), int(b))) }
        fn or(a: Self, b: Self) -> Self { float(vorrq_s32(int(a), int(b))) }
        fn add_bits(a: Self, b: Self) -> Self { float(vaddq_s32(int(a), int(b))) }
        fn sub_bits(a: Self, b: Self) -> Self { float(vsubq_s32(int(a), int(b))) }
        fn min_bits(a: Self, b: Self) -> Self { float(vminq_s32(int(a), int(b))) }
        fn max_bits(a: Self, b: Self) -> Self { float(vmaxq_s32(int(a), int(b))) }
        fn shift_left(a: Self, by: u32) -> Self { float(vshlq_s32(int(a), vdupq_n_s32(by as i32))) }
        fn shift_right(a: Self, by: u32) -> Self {
            vreinterpretq_f32_u32(vshlq_u32(unsigned(a), vdupq_n_s32(-(by as i32))))
        }
        fn if_above(a: Self, limit: Self, then: Self, otherwise: Self) -> Self {
            vbslq_f32(vcgtq_s32(int(a), int(limit)), then, otherwise)
        }
        fn load_u8(from: *const u8) -> Self {
            let bytes = vcreate_u8(from.cast::<u32>().read_unaligned().into());
            vreinterpretq_f32_u32(vmovl_u16(vget_low_u16(vmovl_u8(bytes))))
        }
        fn load_u16(from: *const u8) -> Self {
            vreinterpretq_f32_u32(vmovl_u16(from.cast::<uint16x4_t>().read_unaligned()))
        }
        fn store_u8(to: *mut u8, a: Self) {
            let words = vmovn_u32(unsigned(a));
            let bytes = vmovn_u16(vcombine_u16(words, words));
            to.cast::<u32>().write_unaligned(vget_lane_u32::<0>(vreinterpret_u32_u8(bytes)))
        }
        fn store_u16(to: *mut u8, a: Self) { to.cast::<uint16x4_t>().write_unaligned(vmovn_u32(unsigned(a))) }
        fn load_f16(from: *const u8) -> Self { vcvt_f32_f16(from.cast::<float16x4_t>().read_unaligned()) }
        fn store_f16(to: *mut u8, a: Self) { to.cast::<float16x4_t>().write_unaligned(vcvt_f16_f32(a)) }
    }
}
