//! How each float type lies in memory: widening on load, rounding to nearest even on store.

use super::vector::{Bits, Float, methods};

/// A float type that accumulates in the lanes of `V`.
pub(super) trait Format<V> {
    /// Bytes per element.
    const SIZE: usize;
    /// Whether some operands may hold the accumulator instead.
    const MAY_BE_WIDE: bool = true;

    unsafe fn load(from: *const u8) -> V;
    /// NaNs must be canonical.
    unsafe fn store(to: *mut u8, value: V);

    /// Stores what an addition made of values of this type. Any NaN is quiet, but need not be canonical.
    #[inline(always)]
    unsafe fn store_sum(to: *mut u8, value: V)
    where
        V: Float,
    {
        // SAFETY: the caller's promise.
        unsafe { Self::store(to, V::canonical(value)) }
    }
}

/// The accumulator itself.
pub(super) struct Plain;
pub(super) struct F16;
pub(super) struct BF16;
pub(super) struct E4M3;
pub(super) struct E5M2;

impl<V: Float> Format<V> for Plain {
    const SIZE: usize = size_of::<V::Lane>();
    const MAY_BE_WIDE: bool = false;

    methods! {
        fn load(from: *const u8) -> V { from.cast::<V>().read_unaligned() }
        fn store(to: *mut u8, value: V) { to.cast::<V>().write_unaligned(value) }
    }
}

impl<V: Bits> Format<V> for F16 {
    const SIZE: usize = 2;

    methods! {
        fn load(from: *const u8) -> V { V::load_f16(from) }
        fn store(to: *mut u8, value: V) { V::store_f16(to, value) }
    }
}

impl<V: Bits> Format<V> for BF16 {
    const SIZE: usize = 2;

    methods! {
        fn load(from: *const u8) -> V { V::shift_left(V::load_u16(from), 16) }
        fn store(to: *mut u8, value: V) { V::store_u16(to, V::shift_right(round_to_bf16(value), 16)) }
    }
}

/// The upper half of each lane is the result.
#[inline(always)]
pub(super) unsafe fn round_to_bf16<V: Bits>(value: V) -> V {
    // SAFETY: the caller has the CPU features of `V`.
    unsafe {
        let odd = V::and(V::shift_right(value, 16), V::bits(1));
        V::add_bits(V::add_bits(value, V::bits(0x7FFF)), odd)
    }
}

impl<V: Bits> Format<V> for E4M3 {
    const SIZE: usize = 1;

    methods! {
        fn load(from: *const u8) -> V { widen(V::load_u8(from), FINITE_FP8) }
        fn store(to: *mut u8, value: V) { V::store_u8(to, narrow(value, FINITE_FP8)) }
    }
}

impl<V: Bits> Format<V> for E5M2 {
    const SIZE: usize = 1;

    methods! {
        fn load(from: *const u8) -> V { widen(V::load_u8(from), WIDE_RANGE_FP8) }
        fn store(to: *mut u8, value: V) { V::store_u8(to, narrow(value, WIDE_RANGE_FP8)) }
    }
}

/// The fields of a float with fewer exponent bits than `f32`.
#[derive(Clone, Copy)]
pub(super) struct Encoding {
    width: u32,
    mantissa: u32,
    smallest_normal: f32,
    largest_finite_code: u32,
    /// Larger magnitudes are stored as this one: the largest finite value, or the one whose code is infinity.
    ceiling: f32,
    nan: u32,
}

pub(super) const HALF: Encoding = Encoding {
    width: 16,
    mantissa: 10,
    smallest_normal: 1.0 / 16384.0,
    largest_finite_code: 0x7BFF,
    ceiling: 65536.0,
    nan: 0x7E00,
};
const FINITE_FP8: Encoding = Encoding {
    width: 8,
    mantissa: 3,
    smallest_normal: 1.0 / 64.0,
    largest_finite_code: 0x7E,
    ceiling: 448.0,
    nan: 0x7F,
};
const WIDE_RANGE_FP8: Encoding = Encoding {
    width: 8,
    mantissa: 2,
    smallest_normal: 1.0 / 16384.0,
    largest_finite_code: 0x7B,
    ceiling: 57344.0,
    nan: 0x7E,
};

const SIGN: u32 = 1 << 31;
const EXPONENT: u32 = 0x7F80_0000;
const MANTISSA_BITS: u32 = 23;

/// The exact value of each code. No `f32` subnormal arises on the way: some CPUs are slow on them.
#[inline(always)]
pub(super) unsafe fn widen<V: Bits>(code: V, from: Encoding) -> V {
    let smallest_normal = from.smallest_normal.to_bits();
    // SAFETY: the caller has the CPU features of `V`.
    unsafe {
        let magnitude = V::and(code, V::bits((1 << (from.width - 1)) - 1));
        let aligned = V::shift_left(magnitude, MANTISSA_BITS - from.mantissa);
        let as_normal = V::add_bits(aligned, V::bits(smallest_normal - (1 << MANTISSA_BITS)));
        let as_subnormal =
            V::add(V::add_bits(aligned, V::bits(smallest_normal)), V::bits(smallest_normal | SIGN));
        // Of the two readings, the right one is never the larger.
        let finite = V::min_bits(as_normal, as_subnormal);
        let special = V::or(aligned, V::bits(EXPONENT));
        let value = V::if_above(magnitude, V::bits(from.largest_finite_code), special, finite);
        V::or(value, V::and(V::shift_left(code, 32 - from.width), V::bits(SIGN)))
    }
}

/// The code nearest to each value, ties to even.
#[inline(always)]
pub(super) unsafe fn narrow<V: Bits>(value: V, to: Encoding) -> V {
    let dropped = MANTISSA_BITS - to.mantissa;
    // SAFETY: the caller has the CPU features of `V`.
    unsafe {
        let smallest_normal = V::bits(to.smallest_normal.to_bits());
        let magnitude = V::and(value, V::bits(!SIGN));
        let clamped = V::min_bits(magnitude, V::bits(to.ceiling.to_bits()));
        let exponent = V::max_bits(V::and(clamped, V::bits(EXPONENT)), smallest_normal);
        // The last bit of `anchor` is worth one step of the narrow type, so the addition does the rounding.
        let anchor = V::add_bits(exponent, V::bits(dropped << MANTISSA_BITS));
        let steps = V::sub_bits(V::add(clamped, anchor), anchor);
        let code = V::add_bits(steps, V::shift_right(V::sub_bits(exponent, smallest_normal), dropped));
        let sign = V::shift_right(V::and(value, V::bits(SIGN)), 32 - to.width);
        V::if_above(magnitude, V::bits(EXPONENT), V::bits(to.nan), V::or(code, sign))
    }
}
