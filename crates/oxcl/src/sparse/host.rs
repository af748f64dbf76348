//! Moves blocks about in host memory.

use std::num::NonZeroU32;

use oxcl_core::reduce::{Input, Reducer};

use super::blocks::{self, Piece, Run};
use super::request::Sum;
use crate::{OpKind, RawBuffer};

/// Elements per partial sum of overlapping blocks: few enough to stay in the first-level cache.
const TILE: usize = 1024;

/// Writes the sum of a piece's sources in `values` to its place in `packed`.
///
/// # Safety
/// Both are valid host memory of one type, and apart, and the piece lies within them.
#[inline]
unsafe fn write(Piece { target, len, sources }: Piece<'_>, values: &RawBuffer, packed: RawBuffer) {
    let size = values.dtype.size();
    let source = |element: usize| Input { data: values.data.wrapping_add(element * size), wide: false };
    let place = |element: usize| packed.data.wrapping_add(element * size);
    let mut tile = std::mem::MaybeUninit::<[u64; TILE]>::uninit();
    let partial = tile.as_mut_ptr().cast::<u8>();
    // SAFETY: the caller's promise. The tile holds `TILE` accumulators of any type, and is written before it is read.
    unsafe {
        let &[first, ref middle @ .., last] = sources else {
            return place(target).copy_from_nonoverlapping(source(sources[0]).data, len * size);
        };
        let reducer = Reducer::new(values.dtype, OpKind::Sum, 1);
        for done in (0..len).step_by(TILE) {
            let (count, mut sum) = (TILE.min(len - done), source(first + done));
            for next in middle {
                reducer.run(&[sum, source(next + done)], partial, count, false);
                sum = Input { data: partial, wide: values.dtype.accumulator() != values.dtype };
            }
            reducer.run(&[sum, source(last + done)], place(target + done), count, true);
        }
    }
}

/// Fills `packed`, which holds the runs of the union, with the sum of this rank's blocks and with zeros.
///
/// # Safety
/// It and the values are valid host memory of one type, and apart.
pub(super) unsafe fn pack(Sum { values, blocks, union, .. }: &Sum, packed: RawBuffer) {
    // SAFETY: pieces lie within the union, and their sources within the values.
    unsafe {
        packed.data.write_bytes(0, packed.count * packed.dtype.size());
        blocks.pieces(union, |piece| write(piece, values, packed));
    }
}

/// Starts to fetch the first bytes of a block, which lies where the processor cannot guess.
#[inline]
fn prefetch(block: *const u8, bytes: usize) {
    (0..bytes.min(1024)).step_by(64).for_each(|line| oxcl_core::prefetch(block.wrapping_add(line)));
}

/// As [`pack`], where the union is a whole dense output. Blocks in slots need no sort, and one pass over it.
///
/// # Safety
/// As for `pack`.
pub(super) unsafe fn expand(sum @ Sum { values, blocks, .. }: &Sum, output: RawBuffer) {
    const AHEAD: usize = 8;
    // SAFETY: the caller's promise.
    let Some(slots) = &blocks.slots else { return unsafe { pack(sum, output) } };
    let bytes = blocks.length * values.dtype.size();
    let source = |number: NonZeroU32| values.data.wrapping_add((number.get() as usize - 1) * bytes);
    let mut written = 0;
    // SAFETY: every slot up to the last block's lies within the output, and every block within the values.
    unsafe {
        for (slot, number) in slots.iter().enumerate() {
            if let Some(&Some(coming)) = slots.get(slot + AHEAD) {
                prefetch(source(coming), bytes);
            }
            if let Some(number) = *number {
                output.data.add(written).write_bytes(0, slot * bytes - written);
                output.data.add(slot * bytes).copy_from_nonoverlapping(source(number), bytes);
                written = (slot + 1) * bytes;
            }
        }
        output.data.add(written).write_bytes(0, output.count * output.dtype.size() - written);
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
