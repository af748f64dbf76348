//! The integer kernel: plain code on blocks, which the compiler vectorises for each instruction set.

use std::ops::{BitAnd, BitOr, BitXor};

use super::Input;
use super::float::{Max, Min, Product, Sum};
use super::table::Finish;

pub(super) trait Integer:
    Copy + Ord + BitAnd<Output = Self> + BitOr<Output = Self> + BitXor<Output = Self>
{
    /// A group of elements that is read whole before any is written, since the output may be an input.
    type Block: AsMut<[Self]>;

    fn add(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    /// Rounds toward zero. The divisor need not fit this type.
    fn div(self, divisor: usize) -> Self;
}

macro_rules! integers {
    ($($ty:ty => $widest:ty),+) => {$(
        impl Integer for $ty {
            type Block = [Self; 64 / size_of::<Self>()];

            #[inline(always)]
            fn add(self, other: Self) -> Self {
                self.wrapping_add(other)
            }

            #[inline(always)]
            fn mul(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }

            #[inline(always)]
            fn div(self, divisor: usize) -> Self {
                (self as $widest / divisor as $widest) as Self
            }
        }
    )+};
}
integers!(i8 => i64, u8 => u64, i32 => i64, u32 => u64, i64 => i64, u64 => u64);

pub(super) trait Op {
    fn apply<T: Integer>(a: T, b: T) -> T;
}

pub(super) struct And;
pub(super) struct Or;
pub(super) struct Xor;

macro_rules! ops {
    ($($name:ident => $method:ident),+) => {$(
        impl Op for $name {
            #[inline(always)]
            fn apply<T: Integer>(a: T, b: T) -> T {
                a.$method(b)
            }
        }
    )+};
}
ops!(Sum => add, Product => mul, Max => max, Min => min, And => bitand, Or => bitor, Xor => bitxor);

/// Reduces one or two inputs.
#[inline(always)]
pub(super) unsafe fn reduce<T: Integer, O: Op>(inputs: &[Input], out: *mut u8, count: usize, finish: Finish) {
    let out = out.cast::<T>();
    // SAFETY: every buffer holds `count` elements, and there is at least one input.
    unsafe {
        match inputs {
            [a, b] => combine::<T, O>(a.data.cast(), b.data.cast(), out, count),
            _ => out.cast::<u8>().copy_from(inputs[0].data, count * size_of::<T>()),
        }
        if finish.divisor != 1 {
            divide(out, count, finish.divisor);
        }
    }
}

#[inline(always)]
unsafe fn combine<T: Integer, O: Op>(a: *const T, b: *const T, out: *mut T, count: usize) {
    let lanes = size_of::<T::Block>() / size_of::<T>();
    let mut index = 0;
    // SAFETY: no access passes element `count`.
    unsafe {
        while index + lanes <= count {
            let mut left = a.add(index).cast::<T::Block>().read_unaligned();
            let mut right = b.add(index).cast::<T::Block>().read_unaligned();
            let mut lane = 0;
            while lane < lanes {
                left.as_mut()[lane] = O::apply(left.as_mut()[lane], right.as_mut()[lane]);
                lane += 1;
            }
            out.add(index).cast::<T::Block>().write_unaligned(left);
            index += lanes;
        }
        one_by_one::<T, O>(a.add(index), b.add(index), out.add(index), count - index);
    }
}

/// Not inlined, so that all instruction sets share one copy.
#[inline(never)]
unsafe fn one_by_one<T: Integer, O: Op>(a: *const T, b: *const T, out: *mut T, count: usize) {
    for index in 0..count {
        // SAFETY: all three hold `count` elements.
        unsafe {
            let value = O::apply(a.add(index).read_unaligned(), b.add(index).read_unaligned());
            out.add(index).write_unaligned(value);
        }
    }
}

#[inline(never)]
unsafe fn divide<T: Integer>(values: *mut T, count: usize, divisor: usize) {
    for index in 0..count {
        // SAFETY: `values` holds `count` elements.
        unsafe { values.add(index).write_unaligned(values.add(index).read_unaligned().div(divisor)) }
    }
}
