//! The fast path for sums of 16-bit floats: whole registers of narrow values in, and the same out.
//!
//! With no wide operand to line up with, the lanes may be widened in whatever order is cheapest.

use super::format::{BF16, F16, Format, Plain, round_to_bf16};
use super::vector::{Bits, Float, methods};

/// The two registers that one register of 16-bit floats widens to.
#[derive(Clone, Copy)]
pub(super) struct Pair<V>(pub V, pub V);

impl<V: Bits> Float for Pair<V> {
    type Lane = V::Lane;

    methods! {
        fn splat(value: usize) -> Self { Self(V::splat(value), V::splat(value)) }
        fn add(a: Self, b: Self) -> Self { Self(V::add(a.0, b.0), V::add(a.1, b.1)) }
        fn mul(a: Self, b: Self) -> Self { Self(V::mul(a.0, b.0), V::mul(a.1, b.1)) }
        fn div(a: Self, b: Self) -> Self { Self(V::div(a.0, b.0), V::div(a.1, b.1)) }
        fn min(a: Self, b: Self) -> Self { Self(V::min(a.0, b.0), V::min(a.1, b.1)) }
        fn max(a: Self, b: Self) -> Self { Self(V::max(a.0, b.0), V::max(a.1, b.1)) }
        fn canonical(a: Self) -> Self {
            if V::any_nan(a.0, a.1) {
                rarely();
                Self(V::canonical(a.0), V::canonical(a.1))
            } else {
                a
            }
        }
    }
}

#[cold]
#[inline(always)]
fn rarely() {}

/// The format `F`, when no input and no output is wide.
pub(super) struct Packed<F>(F);

impl<V: Bits> Format<Pair<V>> for Packed<F16> {
    const SIZE: usize = 2;
    const MAY_BE_WIDE: bool = false;

    methods! {
        fn load(from: *const u8) -> Pair<V> { Pair(V::load_f16(from), V::load_f16(from.add(2 * V::LANES))) }
        fn store(to: *mut u8, value: Pair<V>) {
            V::store_f16(to, value.0);
            V::store_f16(to.add(2 * V::LANES), value.1);
        }
        fn store_sum(to: *mut u8, value: Pair<V>) { V::store_f16_sums(to, value.0, value.1) }
    }
}

/// Even elements go to one register and odd ones to the other, so that none changes lane.
impl<V: Bits> Format<Pair<V>> for Packed<BF16> {
    const SIZE: usize = 2;
    const MAY_BE_WIDE: bool = false;

    methods! {
        fn load(from: *const u8) -> Pair<V> {
            let both: V = Plain::load(from);
            Pair(V::shift_left(both, 16), V::and(both, V::bits(0xFFFF_0000)))
        }
        fn store(to: *mut u8, value: Pair<V>) {
            let (even, odd) = (round_to_bf16(value.0), round_to_bf16(value.1));
            Plain::store(to, V::or(V::shift_right(even, 16), V::and(odd, V::bits(0xFFFF_0000))))
        }
        fn store_sum(to: *mut u8, value: Pair<V>) { V::store_bf16_sums(to, value.0, value.1) }
    }
}
