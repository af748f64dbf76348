//! Copies of payloads.

#![allow(unsafe_code)]

/// Below this, the C library copies with vector loops instead of the processor's string instruction.
const PIECE: usize = 2048;

/// Copies `len` bytes, at the same speed wherever they lie.
///
/// On AMD's Zen 3 and 4, the string instruction is up to thirty times slower when the target is just ahead of the
/// source within a page, as it is between an aligned buffer and one from `malloc`.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
#[inline]
pub unsafe fn copy_bytes(from: *const u8, to: *mut u8, len: usize) {
    let piece = if to.addr().wrapping_sub(from.addr()) % 4096 < 64 { PIECE } else { usize::MAX };
    let mut done = 0;
    while done < len {
        // Hidden from the optimiser, which could otherwise join the pieces again.
        let step = std::hint::black_box(piece.min(len - done));
        // SAFETY: the piece lies within the ranges that the caller vouches for.
        unsafe { from.add(done).copy_to_nonoverlapping(to.add(done), step) };
        done += step;
    }
}
