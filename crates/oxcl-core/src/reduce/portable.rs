//! Registers of one lane, in plain Rust: the form for any CPU, and for the last few elements in every form.

use super::table::kernel_set;
use super::vector::{Bits, Float, NAN_32, NAN_64, methods};

kernel_set!("portable", f32, f64);

macro_rules! float {
    ($ty:ty, $nan:expr) => {
        impl Float for $ty {
            type Lane = Self;

            methods! {
                fn splat(value: usize) -> Self { value as Self }
                fn add(a: Self, b: Self) -> Self { a + b }
                fn mul(a: Self, b: Self) -> Self { a * b }
                fn div(a: Self, b: Self) -> Self { a / b }
                fn min(a: Self, b: Self) -> Self {
                    // Each choice is its second operand on a tie or a NaN, and OR keeps a sign or a NaN.
                    let (one, other) = (if a < b { a } else { b }, if b < a { b } else { a });
                    Self::from_bits(one.to_bits() | other.to_bits())
                }
                fn max(a: Self, b: Self) -> Self { -<Self as Float>::min(-a, -b) }
                fn canonical(a: Self) -> Self {
                    // Compared as bits, because the compiler may take any NaN for any other.
                    let is_nan = a.to_bits() << 1 > Self::INFINITY.to_bits() << 1;
                    Self::from_bits(if is_nan { $nan } else { a.to_bits() })
                }
            }
        }
    };
}
float!(f32, NAN_32);
float!(f64, NAN_64);

#[inline(always)]
fn signed(value: f32) -> i32 {
    value.to_bits() as i32
}

impl Bits for f32 {
    methods! {
        fn any_nan(a: Self, b: Self) -> bool { a.is_nan() || b.is_nan() }
        fn bits(value: u32) -> Self { Self::from_bits(value) }
        fn and(a: Self, b: Self) -> Self { Self::from_bits(a.to_bits() & b.to_bits()) }
        fn or(a: Self, b: Self) -> Self { Self::from_bits(a.to_bits() | b.to_bits()) }
        fn add_bits(a: Self, b: Self) -> Self { Self::from_bits(a.to_bits().wrapping_add(b.to_bits())) }
        fn sub_bits(a: Self, b: Self) -> Self { Self::from_bits(a.to_bits().wrapping_sub(b.to_bits())) }
        fn min_bits(a: Self, b: Self) -> Self { Self::from_bits(signed(a).min(signed(b)) as u32) }
        fn max_bits(a: Self, b: Self) -> Self { Self::from_bits(signed(a).max(signed(b)) as u32) }
        fn shift_left(a: Self, by: u32) -> Self { Self::from_bits(a.to_bits() << by) }
        fn shift_right(a: Self, by: u32) -> Self { Self::from_bits(a.to_bits() >> by) }
        fn if_above(a: Self, limit: Self, then: Self, otherwise: Self) -> Self {
            if signed(a) > signed(limit) { then } else { otherwise }
        }
        fn load_u8(from: *const u8) -> Self { Self::from_bits(from.read().into()) }
        fn load_u16(from: *const u8) -> Self { Self::from_bits(from.cast::<u16>().read_unaligned().into()) }
        fn store_u8(to: *mut u8, a: Self) { to.write(a.to_bits() as u8) }
        fn store_u16(to: *mut u8, a: Self) { to.cast::<u16>().write_unaligned(a.to_bits() as u16) }
    }
}
