//! Copies of payloads.

#![allow(unsafe_code)]

mod blocks;

use self::blocks::{AHEAD, copy_line};
pub(crate) use self::blocks::{Block, LINE};
pub use self::blocks::{prefetch, prefetch_to_write};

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

/// A received message in a buffer that will carry the reader's next one.
///
/// Reading it and writing the next in one pass moves each cache line between cores once, and lets that overlap
/// with the reads from main memory.
#[derive(Debug, Clone, Copy)]
pub struct Swap {
    /// The message, which starts on a cache line.
    pub slot: *mut u8,
    /// Its bytes.
    pub len: usize,
    /// As many bytes to write over it, if they are known yet. They may be the result that is made from it.
    pub next: Option<*const u8>,
}

impl Swap {
    /// Has `read` take each block of the first `len` bytes, and refills it. It is also given the base of the
    /// slot's lines to claim meanwhile. Were this line by line, loads would wait for stores that have the same
    /// offset in another page.
    ///
    /// # Safety
    /// `len` is whole lines, within the slot and within `next`.
    #[inline(always)]
    pub(crate) unsafe fn walk(&self, len: usize, read: impl Fn(Block, *const u8)) {
        (0..len.min(AHEAD)).step_by(LINE).for_each(|at| prefetch_to_write(self.slot.wrapping_add(at)));
        Block::each(
            len,
            #[inline(always)]
            |block| {
                read(block, self.slot.wrapping_add(block.ahead_within()));
                if let Some(next) = self.next {
                    // SAFETY: the caller's promise.
                    unsafe { block.copy(next, self.slot, copy_line) };
                }
            },
        );
    }

    /// Refills all from `at` on.
    ///
    /// # Safety
    /// `at` is at most `len`, and `next` is apart from the slot.
    #[inline(always)]
    pub(crate) unsafe fn end(&self, at: usize) {
        if let Some(next) = self.next {
            // SAFETY: the caller's promise.
            unsafe { copy_bytes(next.add(at), self.slot.add(at), self.len - at) };
        }
    }

    /// Copies the message to `to`, and makes a copy as long `beside` it. `streams` is as for [`stream_bytes`].
    ///
    /// # Safety
    /// Every range has `len` bytes, and each that is written overlaps no other. So `next` is not `to`.
    pub unsafe fn copy(self, to: *mut u8, beside: Option<(*const u8, *mut u8)>, streams: bool) {
        // SAFETY: the caller's promise.
        unsafe {
            if self.next.is_some() || streams {
                return by_lines(Some(self), (self.slot, to), beside, self.len, streams);
            }
            copy_bytes(self.slot, to, self.len);
            beside.inspect(|&(from, to)| copy_bytes(from, to, self.len));
        }
    }
}

/// As [`copy_bytes`], past the cache: the target's old contents are not fetched, and its new ones are not kept.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
pub unsafe fn stream_bytes(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe { by_lines(None, (from, to), None, len, true) }
}

/// A source and a target.
type Ends = (*const u8, *mut u8);

#[inline(always)]
unsafe fn by_lines(swap: Option<Swap>, first: Ends, second: Option<Ends>, len: usize, streams: bool) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx") {
        // SAFETY: the CPU has the feature, and the rest is the caller's promise.
        return unsafe { avx::by_lines(swap, first, second, len, streams) };
    }
    let _ = streams;
    // SAFETY: the caller's promise.
    unsafe { walk(swap, first, second, len, copy_line) }
}

/// Makes one or two copies side by side. `store` copies a line to an aligned target.
#[inline(always)]
unsafe fn walk(
    swap: Option<Swap>,
    first: Ends,
    second: Option<Ends>,
    len: usize,
    store: unsafe fn(*const u8, *mut u8),
) {
    let middle = len.saturating_sub(LINE) / LINE * LINE;
    // SAFETY: a head is shorter than a line, so it and the middle lie within `len`. The first copy is never
    // behind the refill, so no byte of a slot is replaced before it has been read.
    unsafe {
        let start = |(from, to): Ends| {
            let head = (to.addr().wrapping_neg() % LINE).min(len);
            from.copy_to_nonoverlapping(to, head);
            ((from.add(head), to.add(head)), len - head)
        };
        let (first, second) = (start(first), second.map(start));
        let (from, to) = first.0;
        match swap {
            None => Block::each(
                middle,
                #[inline(always)]
                |block| block.copy(from, to, store),
            ),
            Some(swap) => swap.walk(
                middle,
                #[inline(always)]
                |block, ahead| {
                    block.lines(
                        #[inline(always)]
                        |at| {
                            prefetch_to_write(ahead.wrapping_add(at));
                            store(from.add(at), to.add(at));
                        },
                    );
                    if let Some(((from, to), _)) = second {
                        block.copy(from, to, store);
                    }
                },
            ),
        }
        for ((from, to), left) in [Some(first), second].into_iter().flatten() {
            from.add(middle).copy_to_nonoverlapping(to.add(middle), left - middle);
        }
        swap.inspect(|swap| swap.end(middle));
    }
}

#[cfg(target_arch = "x86_64")]
mod avx {
    use std::arch::x86_64::*;

    use super::{Ends, Swap, copy_line, walk};

    #[inline(always)]
    unsafe fn stream_line(from: *const u8, to: *mut u8) {
        let (from, to) = (from.cast::<__m256i>(), to.cast::<__m256i>());
        // SAFETY: the caller has the feature, and gives a whole line with an aligned target.
        unsafe {
            let (low, high) = (_mm256_loadu_si256(from), _mm256_loadu_si256(from.add(1)));
            _mm256_stream_si256(to, low);
            _mm256_stream_si256(to.add(1), high);
        }
    }

    #[target_feature(enable = "avx")]
    pub unsafe fn by_lines(swap: Option<Swap>, first: Ends, second: Option<Ends>, len: usize, streams: bool) {
        // SAFETY: the caller's promise. The fence orders the streamed stores before any later access.
        unsafe {
            if streams {
                walk(swap, first, second, len, stream_line);
                _mm_sfence();
            } else {
                walk(swap, first, second, len, copy_line);
            }
        }
    }
}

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

    #[test]
    fn a_swap_reads_every_byte_before_it_replaces_it() {
        let bytes = |seed: usize, len: usize| (0..len).map(|at| (at * seed % 251) as u8).collect::<Vec<_>>();
        for (case, len) in (0..520).zip([0, 1, 63, 64, 65, 127, 128, 129, 5000].into_iter().cycle()) {
            let (shift, refills, is_joined, streams) = (case / 8, case & 1 > 0, case & 2 > 0, case & 4 > 0);
            let (message, next, other) = (bytes(3, len), bytes(5, len), bytes(7, len));
            let [mut slot, mut first, mut second] = [(); 3].map(|()| vec![255; len + 4 * LINE]);
            let starts = [slot.as_ptr().align_offset(LINE), shift, 64 - shift];
            slot[starts[0]..][..len].copy_from_slice(&message);
            // SAFETY: every vector holds `len` bytes from its start.
            unsafe {
                let swap = Swap {
                    slot: slot.as_mut_ptr().add(starts[0]),
                    len,
                    next: refills.then_some(next.as_ptr()),
                };
                let beside = is_joined.then_some((other.as_ptr(), second.as_mut_ptr().add(starts[2])));
                swap.copy(first.as_mut_ptr().add(starts[1]), beside, streams);
            }
            let expected =
                [if refills { &next } else { &message }, &message, if is_joined { &other } else { &vec![] }];
            for ((got, start), middle) in [slot, first, second].into_iter().zip(starts).zip(expected) {
                assert_eq!(
                    got,
                    [&vec![255; start][..], middle, &vec![255; got.len() - start - middle.len()]].concat()
                );
            }
        }
    }
}
