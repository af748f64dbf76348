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

/// As [`copy_bytes`], for part of a target too large to stay in the cache. Its old contents are not fetched first.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
#[cfg(target_arch = "x86_64")]
pub unsafe fn stream_bytes(from: *const u8, to: *mut u8, len: usize) {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};
    const LINE: usize = 64;
    let head = to.align_offset(LINE).min(len);
    let tail = head + (len - head) / LINE * LINE;
    // SAFETY: all three parts lie within the ranges, and the middle one's target is aligned. The fence orders
    // its stores before any later access.
    unsafe {
        from.copy_to_nonoverlapping(to, head);
        for line in (head..tail).step_by(LINE) {
            let (from, to) = (from.add(line).cast::<__m128i>(), to.add(line).cast::<__m128i>());
            let quarters = [0, 1, 2, 3].map(|at| _mm_loadu_si128(from.add(at)));
            (0..4).for_each(|at| _mm_stream_si128(to.add(at), quarters[at]));
        }
        _mm_sfence();
        from.add(tail).copy_to_nonoverlapping(to.add(tail), len - tail);
    }
}

#[cfg(not(target_arch = "x86_64"))]
pub use copy_bytes as stream_bytes;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_copies_move_exactly_their_range_at_any_alignment() {
        let source: Vec<u8> = (0..6000u32).map(|at| (at % 251) as u8).collect();
        for copy in [copy_bytes as unsafe fn(_, _, _), stream_bytes] {
            for (shift, len) in (0..4200).step_by(7).zip([0, 1, 63, 64, 130, 2049, 6000].into_iter().cycle())
            {
                let mut target = vec![255; shift + len + 64];
                // SAFETY: both vectors hold the range.
                unsafe { copy(source.as_ptr(), target.as_mut_ptr().add(shift), len) };
                assert_eq!(target, [&vec![255; shift], &source[..len], &[255; 64]].concat());
            }
        }
    }
}
