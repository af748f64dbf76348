//! The float kernel: a few inputs loaded, combined in the fixed order and stored, all in registers.
//!
//! The number of inputs and their widths are branches inside the loop, not copies of it. They go the
//! same way every time, so they cost little, and the crate stays quick to compile.

use std::ops::Range;

use super::Input;
use super::format::{Format, Plain};
use super::packed::{Packed, Pair};
use super::table::Finish;
use super::vector::{Bits, Float};
use crate::copy::{LINE, Swap, prefetch_to_write};

pub(super) trait Op {
    unsafe fn apply<V: Float>(a: V, b: V) -> V;
}

macro_rules! ops {
    ($($name:ident => $method:ident),+) => {$(
        pub(super) struct $name;

        impl Op for $name {
            #[inline(always)]
            unsafe fn apply<V: Float>(a: V, b: V) -> V {
                // SAFETY: the caller has the CPU features of `V`.
                unsafe { V::$method(a, b) }
            }
        }
    )+};
}
ops!(Sum => add, Product => mul, Max => max, Min => min);

/// Reduces between one and `MOST` inputs; `MOST` is 2 or 8.
#[inline(always)]
pub(super) unsafe fn reduce<V: Float, F: Format<V> + Format<V::Lane>, O: Op, const MOST: usize>(
    inputs: &[Input],
    out: *mut u8,
    count: usize,
    finish: Finish,
) {
    let whole = count - count % V::LANES;
    // SAFETY: the two ranges make up the caller's `count` elements.
    unsafe {
        if V::LANES > 1 && whole > 0 {
            pass::<V, F, O, MOST>(inputs, out, 0..whole, finish);
        }
        lane_by_lane::<V::Lane, F, O, MOST>(inputs, out, if V::LANES > 1 { whole } else { 0 }..count, finish);
    }
}

/// As [`reduce`], for a sum of 16-bit floats.
#[inline(always)]
pub(super) unsafe fn sum_halves<V: Bits, F: Format<V> + Format<V::Lane>, const MOST: usize>(
    inputs: &[Input],
    out: *mut u8,
    count: usize,
    finish: Finish,
) where
    Packed<F>: Format<Pair<V>>,
{
    let whole = count - count % Pair::<V>::LANES;
    // SAFETY: the two ranges make up the caller's `count` elements.
    unsafe {
        if V::LANES == 1 || !finish.narrow || inputs.iter().any(|input| input.wide) {
            return reduce::<V, F, Sum, MOST>(inputs, out, count, finish);
        }
        match *inputs {
            // The commonest call is bound by arithmetic, so it gets a copy of the loop with no branches.
            [a, b] if MOST == 2 && finish.divisor == 1 => {
                pass::<Pair<V>, Packed<F>, Sum, 2>(
                    &[a, b],
                    out,
                    0..whole,
                    Finish { narrow: true, divisor: 1 },
                );
            }
            _ => pass::<Pair<V>, Packed<F>, Sum, MOST>(inputs, out, 0..whole, finish),
        }
        lane_by_lane::<V::Lane, F, Sum, MOST>(inputs, out, whole..count, finish);
    }
}

/// Adds the whole lines of a message to `own`, with no branch on the inputs' number or width.
#[inline(always)]
pub(super) unsafe fn sum_lines<V: Float, F: Format<V>>(
    swap: Swap,
    own: *const u8,
    out: *mut u8,
    divisor: usize,
) {
    // SAFETY: the caller has the features of `V`, and every buffer is as long as the message.
    unsafe {
        match divisor {
            1 if swap.next == Some(out.cast_const()) => {
                sum_lines_as::<V, F>(Swap { next: None, ..swap }, own, out, None, true)
            }
            1 => sum_lines_as::<V, F>(swap, own, out, None, false),
            _ => sum_lines_as::<V, F>(swap, own, out, Some(V::splat(divisor)), false),
        }
    }
}

/// With `echoes`, the sum also replaces the message.
#[inline(always)]
unsafe fn sum_lines_as<V: Float, F: Format<V>>(
    swap: Swap,
    own: *const u8,
    out: *mut u8,
    divisor: Option<V>,
    echoes: bool,
) {
    // SAFETY: the caller's promise.
    unsafe {
        swap.walk(
            swap.len / LINE * LINE,
            #[inline(always)]
            |block, ahead| {
                block.lines_from(
                    own,
                    #[inline(always)]
                    |line| {
                        prefetch_to_write(ahead.wrapping_add(line));
                        for part in 0..LINE / (V::LANES * F::SIZE) {
                            let at = line + part * V::LANES * F::SIZE;
                            let mut sum = V::add(F::load(swap.slot.add(at)), F::load(own.add(at)));
                            if let Some(divisor) = divisor {
                                sum = V::div(sum, divisor);
                            }
                            F::store_sum(out.add(at), sum);
                            if echoes {
                                F::store_sum(swap.slot.add(at), sum);
                            }
                        }
                    },
                );
            },
        );
    }
}

/// Not inlined, so that all instruction sets share one copy.
#[inline(never)]
unsafe fn lane_by_lane<V: Float, F: Format<V>, O: Op, const MOST: usize>(
    inputs: &[Input],
    out: *mut u8,
    range: Range<usize>,
    finish: Finish,
) {
    // SAFETY: the caller's promise.
    unsafe { pass::<V, F, O, MOST>(inputs, out, range, finish) }
}

/// `range` holds a whole number of registers.
#[inline(always)]
unsafe fn pass<V: Float, F: Format<V>, O: Op, const MOST: usize>(
    inputs: &[Input],
    out: *mut u8,
    range: Range<usize>,
    finish: Finish,
) {
    // SAFETY: the caller has the features of `V` and passes at least one input; all buffers cover `range`.
    unsafe {
        let divisor = V::splat(finish.divisor);
        let mut index = range.start;
        while index < range.end {
            let mut value = two::<V, F, O>(inputs, 0, index);
            if MOST > 2 && inputs.len() > 2 {
                value = O::apply(value, two::<V, F, O>(inputs, 2, index));
                if inputs.len() > 4 {
                    let mut right = two::<V, F, O>(inputs, 4, index);
                    if inputs.len() > 6 {
                        right = O::apply(right, two::<V, F, O>(inputs, 6, index));
                    }
                    value = O::apply(value, right);
                }
            }
            if finish.divisor != 1 {
                value = V::div(value, divisor);
            }
            value = V::canonical(value);
            if !F::MAY_BE_WIDE || finish.narrow {
                F::store(out.add(index * F::SIZE), value);
            } else {
                Plain::store(out.add(index * size_of::<V::Lane>()), value);
            }
            index += V::LANES;
        }
    }
}

/// Input `first` combined with the next one, if there is one.
#[inline(always)]
unsafe fn two<V: Float, F: Format<V>, O: Op>(inputs: &[Input], first: usize, index: usize) -> V {
    // SAFETY: the caller has checked that input `first` exists.
    unsafe {
        let value = load::<V, F>(*inputs.get_unchecked(first), index);
        match inputs.get(first + 1) {
            Some(&next) => O::apply(value, load::<V, F>(next, index)),
            None => value,
        }
    }
}

#[inline(always)]
unsafe fn load<V: Float, F: Format<V>>(input: Input, index: usize) -> V {
    // SAFETY: the input holds a register's worth of elements from `index`.
    unsafe {
        if !F::MAY_BE_WIDE || !input.wide {
            F::load(input.data.add(index * F::SIZE))
        } else {
            Plain::load(input.data.add(index * size_of::<V::Lane>()))
        }
    }
}
