//! Which kernel serves each type and op, for each instruction set.

use std::sync::LazyLock;

use super::Input;
use crate::{DataType, OpKind, Swap};

/// What a kernel does to a value before it stores it.
#[derive(Clone, Copy)]
pub(super) struct Finish {
    /// Whether to store the call's type instead of its accumulator.
    pub narrow: bool,
    pub divisor: usize,
}

impl Finish {
    pub const PARTIAL: Self = Self { narrow: false, divisor: 1 };
}

/// Takes the inputs, the output and the count, under the rules of [`Reducer::run`](super::Reducer::run).
pub(super) type Kernel = unsafe fn(&[Input], *mut u8, usize, Finish);

/// Takes a message, the other input, the output and the divisor, and does the whole cache lines.
pub(super) type SwapKernel = unsafe fn(Swap, *const u8, *mut u8, usize);

/// The kernels of one op on one type.
#[derive(Clone, Copy)]
pub(super) struct Kernels {
    /// Takes one or two inputs.
    pub pair: Kernel,
    /// Takes up to [`Self::MOST_INPUTS`]. Only the common sums have one, as each costs compile time.
    pub many: Option<Kernel>,
    /// The same sums have one of these.
    pub swap: Option<SwapKernel>,
}

impl Kernels {
    pub const MOST_INPUTS: usize = 8;

    pub const fn only(pair: Kernel) -> Self {
        Self { pair, many: None, swap: None }
    }

    pub const fn all(pair: Kernel, many: Kernel, swap: SwapKernel) -> Self {
        Self { pair, many: Some(many), swap: Some(swap) }
    }

    #[inline]
    pub fn taking(&self, inputs: usize) -> Option<Kernel> {
        match inputs {
            ..=2 => Some(self.pair),
            3..=Self::MOST_INPUTS => self.many,
            _ => None,
        }
    }
}

/// The kernels of one type, by op: sum, product, max, min, and for integers and, or, xor.
pub(super) type Row = &'static [Kernels];

/// One form of all kernels.
pub(super) struct InstructionSet {
    pub name: &'static str,
    /// Whether this CPU can run them.
    pub is_present: fn() -> bool,
    /// In the order of [`DataType`].
    pub rows: [Row; DataType::ALL.len()],
}

impl InstructionSet {
    /// Every form in this build, best first.
    pub const ALL: &[&Self] = &[
        #[cfg(target_arch = "x86_64")]
        &super::x86::avx512::SET,
        #[cfg(target_arch = "x86_64")]
        &super::x86::avx2::SET,
        #[cfg(target_arch = "aarch64")]
        &super::neon::SET,
        &super::portable::SET,
    ];

    #[inline]
    pub fn best() -> &'static Self {
        static BEST: LazyLock<&InstructionSet> = LazyLock::new(|| {
            InstructionSet::ALL.iter().find(|set| (set.is_present)()).map_or(&super::portable::SET, |set| set)
        });
        *BEST
    }

    #[inline]
    pub fn kernels(&self, dtype: DataType, op: OpKind) -> &'static Kernels {
        let column = match op {
            OpKind::Sum | OpKind::Avg | OpKind::PreMulSum => 0,
            OpKind::Product => 1,
            OpKind::Max => 2,
            OpKind::Min => 3,
            OpKind::BitAnd => 4,
            OpKind::BitOr => 5,
            OpKind::BitXor => 6,
        };
        &self.rows[dtype as usize][column]
    }
}

/// Defines `SET`: every kernel, compiled for the given vector types with the given CPU features.
macro_rules! kernel_set {
    ($name:literal, $f32:ty, $f64:ty $(, $detect:ident: $($feature:tt),+)?) => {
        pub(in crate::reduce) use kernels::SET;

        mod kernels {
            #[allow(unused_imports)]
            use super::*;
            use $crate::reduce::float::{self, Max, Min, Product, Sum};
            use $crate::reduce::format::{BF16, E4M3, E5M2, F16, Format, Plain};
            use $crate::reduce::integer::{self, And, Integer, Or, Xor};
            use $crate::reduce::packed::{Packed, Pair};
            use $crate::reduce::table::{Finish, InstructionSet, Kernels, Row};
            use $crate::reduce::{Input, vector::Float};

            $($(#[target_feature(enable = $feature)])+)?
            unsafe fn floats<V: Float, F, O: float::Op, const MOST: usize>(
                inputs: &[Input],
                out: *mut u8,
                count: usize,
                finish: Finish,
            ) where
                F: Format<V> + Format<V::Lane>,
            {
                // SAFETY: a set is used only where its features are present; the rest is the caller's promise.
                unsafe { float::reduce::<V, F, O, MOST>(inputs, out, count, finish) }
            }

            $($(#[target_feature(enable = $feature)])+)?
            unsafe fn halves<F, const MOST: usize>(inputs: &[Input], out: *mut u8, count: usize, finish: Finish)
            where
                F: Format<$f32> + Format<f32>,
                Packed<F>: Format<Pair<$f32>>,
            {
                // SAFETY: as for `floats`.
                unsafe { float::sum_halves::<$f32, F, MOST>(inputs, out, count, finish) }
            }

            $($(#[target_feature(enable = $feature)])+)?
            unsafe fn lines<V: Float, F: Format<V>>(swap: $crate::Swap, own: *const u8, out: *mut u8, divisor: usize) {
                // SAFETY: as for `floats`.
                unsafe { float::sum_lines::<V, F>(swap, own, out, divisor) }
            }

            $($(#[target_feature(enable = $feature)])+)?
            unsafe fn integers<T: Integer, O: integer::Op>(
                inputs: &[Input],
                out: *mut u8,
                count: usize,
                finish: Finish,
            ) {
                // SAFETY: the caller's promise.
                unsafe { integer::reduce::<T, O>(inputs, out, count, finish) }
            }

            const fn float_row<V: Float, F: Format<V> + Format<V::Lane>>(sum: Kernels) -> [Kernels; 4] {
                [
                    sum,
                    Kernels::only(floats::<V, F, Product, 2>),
                    Kernels::only(floats::<V, F, Max, 2>),
                    Kernels::only(floats::<V, F, Min, 2>),
                ]
            }

            /// Ops that ignore the sign use the unsigned type's kernel.
            const fn integer_row<T: Integer, Unsigned: Integer>() -> [Kernels; 7] {
                [
                    Kernels::only(integers::<T, Sum>),
                    Kernels::only(integers::<Unsigned, Product>),
                    Kernels::only(integers::<T, Max>),
                    Kernels::only(integers::<T, Min>),
                    Kernels::only(integers::<Unsigned, And>),
                    Kernels::only(integers::<Unsigned, Or>),
                    Kernels::only(integers::<Unsigned, Xor>),
                ]
            }

            pub(in crate::reduce) static SET: InstructionSet = InstructionSet {
                name: $name,
                is_present: || true $($(&& std::arch::$detect!($feature))+)?,
                rows: [
                    &integer_row::<i8, u8>() as Row,
                    &integer_row::<u8, u8>(),
                    &integer_row::<i32, u32>(),
                    &integer_row::<u32, u32>(),
                    &integer_row::<i64, u64>(),
                    &integer_row::<u64, u64>(),
                    &float_row::<$f32, F16>(Kernels::all(
                        halves::<F16, 2>,
                        halves::<F16, 8>,
                        lines::<Pair<$f32>, Packed<F16>>,
                    )),
                    &float_row::<$f32, Plain>(Kernels::all(
                        floats::<$f32, Plain, Sum, 2>,
                        floats::<$f32, Plain, Sum, 8>,
                        lines::<$f32, Plain>,
                    )),
                    &float_row::<$f64, Plain>(Kernels::all(
                        floats::<$f64, Plain, Sum, 2>,
                        floats::<$f64, Plain, Sum, 8>,
                        lines::<$f64, Plain>,
                    )),
                    &float_row::<$f32, BF16>(Kernels::all(
                        halves::<BF16, 2>,
                        halves::<BF16, 8>,
                        lines::<Pair<$f32>, Packed<BF16>>,
                    )),
                    &float_row::<$f32, E4M3>(Kernels::only(floats::<$f32, E4M3, Sum, 2>)),
                    &float_row::<$f32, E5M2>(Kernels::only(floats::<$f32, E5M2, Sum, 2>)),
                ],
            };
        }
    };
}
pub(super) use kernel_set;
