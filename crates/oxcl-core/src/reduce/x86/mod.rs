//! The two vector forms for x86-64.
//!
//! The CPU's min returns its second operand on a tie or a NaN. So both take it each way round and OR the
//! results, which keeps a NaN and prefers -0; max is the min of the negated values, negated.

pub(super) mod avx2;
pub(super) mod avx512;

/// Implements `Float` from one family of intrinsics.
macro_rules! float {
    ($ty:ty, $lane:ty, [$set:ident, $add:ident, $mul:ident, $div:ident, $min:ident, $or:ident, $xor:ident],
     |$value:ident| $canonical:expr) => {
        impl Float for $ty {
            type Lane = $lane;

            methods! {
                fn splat(value: usize) -> Self { $set(value as $lane) }
                fn add(a: Self, b: Self) -> Self { $add(a, b) }
                fn mul(a: Self, b: Self) -> Self { $mul(a, b) }
                fn div(a: Self, b: Self) -> Self { $div(a, b) }
                fn min(a: Self, b: Self) -> Self { $or($min(a, b), $min(b, a)) }
                fn max(a: Self, b: Self) -> Self {
                    let sign = $set(-0.0);
                    $xor(Self::min($xor(a, sign), $xor(b, sign)), sign)
                }
                fn canonical($value: Self) -> Self { $canonical }
            }
        }
    };
}
use float;
