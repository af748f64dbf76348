//! What an instruction set must supply: the few operations that all float kernels are written in.
//!
//! Every method is unsafe because it needs the CPU features of its type. Pointers need no alignment.

use super::format::{self, BF16, F16, Format, HALF};
use super::packed::{Packed, Pair};

/// A register of `f32` or `f64` lanes.
pub(super) trait Float: Copy {
    /// One lane, for the elements that do not fill a register.
    type Lane: Float;
    const LANES: usize = size_of::<Self>() / size_of::<Self::Lane>();

    unsafe fn splat(value: usize) -> Self;
    unsafe fn add(a: Self, b: Self) -> Self;
    unsafe fn mul(a: Self, b: Self) -> Self;
    unsafe fn div(a: Self, b: Self) -> Self;
    /// Gives some NaN if either is one, and takes -0 as below +0.
    unsafe fn min(a: Self, b: Self) -> Self;
    /// Gives some NaN if either is one, and takes -0 as below +0.
    unsafe fn max(a: Self, b: Self) -> Self;
    /// Replaces every NaN with the positive quiet one that has no payload.
    unsafe fn canonical(a: Self) -> Self;
}

pub(super) const NAN_32: u32 = 0x7FC0_0000;
pub(super) const NAN_64: u64 = 0x7FF8_0000_0000_0000;

/// A register of `f32` lanes, seen as `i32` bits: what conversions to and from narrow floats need.
pub(super) trait Bits: Float {
    unsafe fn any_nan(a: Self, b: Self) -> bool;
    unsafe fn bits(value: u32) -> Self;
    unsafe fn and(a: Self, b: Self) -> Self;
    unsafe fn or(a: Self, b: Self) -> Self;
    unsafe fn add_bits(a: Self, b: Self) -> Self;
    unsafe fn sub_bits(a: Self, b: Self) -> Self;
    unsafe fn min_bits(a: Self, b: Self) -> Self;
    unsafe fn max_bits(a: Self, b: Self) -> Self;
    unsafe fn shift_left(a: Self, by: u32) -> Self;
    /// Shifts zeros in.
    unsafe fn shift_right(a: Self, by: u32) -> Self;
    unsafe fn if_above(a: Self, limit: Self, then: Self, otherwise: Self) -> Self;

    /// Zero-extends one byte to each lane.
    unsafe fn load_u8(from: *const u8) -> Self;
    /// Zero-extends two bytes to each lane.
    unsafe fn load_u16(from: *const u8) -> Self;
    /// Every lane must fit a byte.
    unsafe fn store_u8(to: *mut u8, a: Self);
    /// Every lane must fit two bytes.
    unsafe fn store_u16(to: *mut u8, a: Self);

    #[inline(always)]
    unsafe fn load_f16(from: *const u8) -> Self {
        // SAFETY: the caller's promise.
        unsafe { format::widen(Self::load_u16(from), HALF) }
    }

    /// Rounds to nearest even. NaNs must be canonical.
    #[inline(always)]
    unsafe fn store_f16(to: *mut u8, a: Self) {
        // SAFETY: the caller's promise.
        unsafe { Self::store_u16(to, format::narrow(a, HALF)) }
    }

    /// [`Format::store_sum`] for [`Packed`] `f16`. Some instruction sets do better once the lanes are narrow.
    #[inline(always)]
    unsafe fn store_f16_sums(to: *mut u8, first: Self, second: Self) {
        // SAFETY: the caller's promise.
        unsafe { Packed::<F16>::store(to, Pair::canonical(Pair(first, second))) }
    }

    /// The same for `bf16`.
    #[inline(always)]
    unsafe fn store_bf16_sums(to: *mut u8, even: Self, odd: Self) {
        // SAFETY: the caller's promise.
        unsafe { Packed::<BF16>::store(to, Pair::canonical(Pair(even, odd))) }
    }
}

/// Writes methods that are each one unsafe expression, always inlined into the kernel that has the features.
macro_rules! methods {
    ($(fn $name:ident($($arg:ident: $ty:ty),*) $(-> $ret:ty)? $body:block)+) => {$(
        #[inline(always)]
        #[allow(unused_unsafe)]
        unsafe fn $name($($arg: $ty),*) $(-> $ret)? {
            // SAFETY: the caller has the type's CPU features, and passes pointers valid for all its lanes.
            unsafe { $body }
        }
    )+};
}
pub(super) use methods;
