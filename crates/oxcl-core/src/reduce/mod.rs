//! Element-wise reduction in the fixed order.
//!
//! A list of `n` values is split after the largest power of two below `n`, each side is reduced by the
//! same rule, and the two are combined. Every instruction set gives the same bits, as do the GPU kernels.
//!
//! This file walks that tree; the kernels in `float` and `integer` each do a few of its leaves in one pass.
//! Buffers may be shared with other processes, so they are reached through raw pointers alone.

#![allow(unsafe_code)]

mod float;
mod float_mode;
mod format;
mod integer;
#[cfg(target_arch = "aarch64")]
mod neon;
mod packed;
mod portable;
mod table;
#[cfg(test)]
mod tests;
mod vector;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::mem::MaybeUninit;

use self::float_mode::StandardMode;
use self::table::{Finish, InstructionSet, Kernels};
use crate::copy::LINE;
use crate::{DataType, OpKind, Scalar, Swap};

/// One operand of a reduction.
#[derive(Debug, Clone, Copy)]
pub struct Input {
    /// The first element. It needs no alignment.
    pub data: *const u8,
    /// Whether the elements have the [accumulator](DataType::accumulator) type instead of the call's.
    pub wide: bool,
}

/// Scratch space for partial results, small enough to stay in the first-level cache.
#[repr(align(64))]
struct Tile(MaybeUninit<[u8; Self::BYTES]>);

impl Tile {
    const BYTES: usize = 2048;

    fn new() -> Self {
        Self(MaybeUninit::uninit())
    }

    fn data(&mut self) -> *mut u8 {
        self.0.as_mut_ptr().cast()
    }
}

/// One op on one type, bound to the best kernels that this CPU has.
#[derive(Clone, Copy)]
pub struct Reducer {
    kernels: &'static Kernels,
    dtype: DataType,
    divisor: usize,
}

impl Reducer {
    /// `ranks` is the divisor of an average. A pre-multiplied sum reduces as a sum: see [`scale`].
    ///
    /// # Panics
    /// On a bitwise op with a float type, which [`ReduceOp::check`](crate::ReduceOp::check) refuses.
    #[inline]
    pub fn new(dtype: DataType, op: OpKind, ranks: usize) -> Self {
        Self::on(InstructionSet::best(), dtype, op, ranks)
    }

    #[inline]
    fn on(set: &'static InstructionSet, dtype: DataType, op: OpKind, ranks: usize) -> Self {
        let divisor = if op == OpKind::Avg { ranks.max(1) } else { 1 };
        Self { kernels: set.kernels(dtype, op), dtype, divisor }
    }

    /// Combines `count` elements of each input in the fixed order, without allocating.
    ///
    /// With `finish`, an average is divided, and the result is rounded once and written in the call's type.
    /// Without it, `out` receives a partial result in the accumulator type.
    ///
    /// # Safety
    /// There is at least one input. Each is readable, and `out` is writable, for `count` elements of its
    /// width. `out` overlaps no input, unless it is exactly that input and has the same width.
    #[inline]
    pub unsafe fn run(&self, inputs: &[Input], out: *mut u8, count: usize, finish: bool) {
        debug_assert!(!inputs.is_empty());
        let _mode = StandardMode::enter();
        let finish = if finish { Finish { narrow: true, divisor: self.divisor } } else { Finish::PARTIAL };
        // SAFETY: the caller's promises are the kernels' needs.
        unsafe {
            match self.kernels.taking(inputs.len()) {
                Some(kernel) => kernel(inputs, out, count, finish),
                None => self.run_in_tiles(inputs, out, count, finish),
            }
        }
    }

    /// Finishes the reduction of a message and `own`, and refills the message's slot. With two inputs, no op
    /// depends on which comes first.
    ///
    /// # Safety
    /// As for [`Reducer::run`], and every buffer holds the message's bytes in the call's type. The slot is
    /// apart from all others. What refills it is exactly `out`, or apart from it.
    #[inline]
    pub unsafe fn swap(&self, swap: Swap, own: *const u8, out: *mut u8) {
        let mut done = 0;
        // SAFETY: the caller's promise. A line holds whole elements.
        unsafe {
            if let Some(kernel) = self.kernels.swap.filter(|_| swap.len >= LINE) {
                let _mode = StandardMode::enter();
                kernel(swap, own, out, self.divisor);
                done = swap.len / LINE * LINE;
            }
            if done < swap.len {
                let inputs = [swap.slot.add(done), own.add(done)].map(|data| Input { data, wide: false });
                self.run(&inputs, out.add(done), (swap.len - done) / self.dtype.size(), true);
                swap.end(done);
            }
        }
    }

    /// Reduces more inputs than one kernel takes, and still reads each from memory once.
    unsafe fn run_in_tiles(&self, inputs: &[Input], out: *mut u8, count: usize, finish: Finish) {
        let step = Tile::BYTES / self.width(true);
        for start in (0..count).step_by(step) {
            // SAFETY: `start` is below `count`, and a tile holds `step` accumulators.
            unsafe {
                let out = out.add(start * self.width(!finish.narrow));
                self.subtree(inputs, start, out, step.min(count - start), finish);
            }
        }
    }

    /// Reduces at most a tile of elements, from index `start` of the inputs.
    unsafe fn subtree(&self, inputs: &[Input], start: usize, out: *mut u8, count: usize, finish: Finish) {
        let advance = |input: Input| Input {
            data: input.data.wrapping_add(start * self.width(input.wide)),
            wide: input.wide,
        };
        if let Some(kernel) = self.kernels.taking(inputs.len()) {
            let mut leaves = [inputs[0]; Kernels::MOST_INPUTS];
            leaves.iter_mut().zip(inputs).for_each(|(leaf, &input)| *leaf = advance(input));
            // SAFETY: the range lies inside every input.
            return unsafe { kernel(&leaves[..inputs.len()], out, count, finish) };
        }
        let operand = |side: &[Input], tile: &mut Tile| match *side {
            [only] => advance(only),
            _ => {
                let partial = tile.data();
                // SAFETY: as for this call, and a tile has room for `count` accumulators.
                unsafe { self.subtree(side, start, partial, count, Finish::PARTIAL) };
                Input { data: partial, wide: true }
            }
        };
        let (left, right) = inputs.split_at(inputs.len().next_power_of_two() / 2);
        let (mut left_tile, mut right_tile) = (Tile::new(), Tile::new());
        let pair = [operand(left, &mut left_tile), operand(right, &mut right_tile)];
        // SAFETY: both operands hold `count` elements.
        unsafe { (self.kernels.pair)(&pair, out, count, finish) }
    }

    fn width(&self, wide: bool) -> usize {
        if wide { self.dtype.accumulator().size() } else { self.dtype.size() }
    }
}

/// Writes each input element times `factor` to `out`, in the accumulator type. Integers wrap.
///
/// # Safety
/// `factor` has the type `dtype` or its accumulator. `input` and `out` are as for [`Reducer::run`].
pub unsafe fn scale(dtype: DataType, factor: Scalar, input: *const u8, out: *mut u8, count: usize) {
    let product = Reducer::new(dtype, OpKind::Product, 1);
    let size = factor.dtype().size();
    let step = Tile::BYTES / size;
    let mut tile = Tile::new();
    let factors = tile.data();
    // SAFETY: the tile holds `step` factors, and every range lies inside the caller's buffers.
    unsafe {
        for index in 0..step.min(count) {
            factors.add(index * size).copy_from_nonoverlapping(factor.bytes().as_ptr(), size);
        }
        let factors = Input { data: factors, wide: factor.dtype() != dtype };
        for start in (0..count).step_by(step) {
            let values = Input { data: input.add(start * dtype.size()), wide: false };
            let out = out.add(start * product.width(true));
            product.run(&[values, factors], out, step.min(count - start), false);
        }
    }
}

/// The name of the instruction set that reductions use on this CPU.
pub fn instruction_set() -> &'static str {
    InstructionSet::best().name
}
