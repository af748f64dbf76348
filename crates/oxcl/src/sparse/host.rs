//! Moves blocks about in host memory.

use oxcl_core::reduce::{Input, Reducer};

use super::blocks::{self, Piece, Run};
use super::request::Sum;
use crate::{OpKind, RawBuffer};

/// Elements per partial sum of overlapping blocks: few enough to stay in the first-level cache.
const TILE: usize = 1024;

/// Fills `packed`, which holds the runs of the union, with the sum of this rank's blocks and with zeros between them.
///
/// # Safety
/// It and the values are valid host memory of one type, and apart.
pub(super) unsafe fn pack(Sum { values, blocks, union, .. }: &Sum, packed: RawBuffer) {
    let (size, reducer) = (values.dtype.size(), Reducer::new(values.dtype, OpKind::Sum, 1));
    let source = |element: usize| Input { data: values.data.wrapping_add(element * size), wide: false };
    let place = |element: usize| packed.data.wrapping_add(element * size);
    let mut tile = std::mem::MaybeUninit::<[u64; TILE]>::uninit();
    let partial = tile.as_mut_ptr().cast::<u8>();
    let mut filled = 0;
    // SAFETY: pieces ascend within the union, and their sources lie within the values. The tile holds `TILE`
    // accumulators of any type, and is written before it is read.
    unsafe {
        blocks.pieces(union, |Piece { target, len, sources }| {
            place(filled).write_bytes(0, (target - filled) * size);
            filled = target + len;
            let &[first, ref middle @ .., last] = sources else {
                return place(target).copy_from_nonoverlapping(source(sources[0]).data, len * size);
            };
            for done in (0..len).step_by(TILE) {
                let (count, mut sum) = (TILE.min(len - done), source(first + done));
                for next in middle {
                    reducer.run(&[sum, source(next + done)], partial, count, false);
                    sum = Input { data: partial, wide: values.dtype.accumulator() != values.dtype };
                }
                reducer.run(&[sum, source(last + done)], place(target + done), count, true);
            }
        });
        place(filled).write_bytes(0, (packed.count - filled) * size);
    }
}

/// Moves the runs of `union` from the start of `output` to their places in it, and zeroes the rest.
///
/// # Safety
/// `output` is valid host memory, and the runs lie within it.
pub(super) unsafe fn spread(union: &[Run], output: RawBuffer) {
    let size = output.dtype.size();
    let place = |element: usize| output.data.wrapping_add(element * size);
    let (mut packed, mut placed) = (blocks::covered(union), output.count);
    // SAFETY: every range lies within the output. Runs only move up, so going down overwrites none that is needed.
    unsafe {
        for &[start, end] in union.iter().rev() {
            packed -= end - start;
            if packed != start {
                place(start).copy_from(place(packed), (end - start) * size);
            }
            place(end).write_bytes(0, (placed - end) * size);
            placed = start;
        }
        place(0).write_bytes(0, placed * size);
    }
}
