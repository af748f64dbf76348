//! How a message gets into its buffer: through the cache, or past it.
//!
//! A buffer that the peer read last is in the peer's cache. If the two cores share a last-level cache, taking it
//! back is quick. If they do not, writing past the caches is up to twice as fast. Threads move and virtual
//! machines hide where they are, so a link times both ways as it goes.

use std::time::Instant;

use oxcl_core::{copy_bytes, stream_bytes};

/// A shorter message would spend too much of its time on the clock.
const SHORTEST_TIMED: usize = 32 << 10;
/// One message in so many goes the slower way, to see whether it still is.
const TRIAL_EVERY: u32 = 64;

#[derive(Default)]
pub(super) struct Filler {
    /// One bit per buffer that this side has read since it last sent it.
    warm: u32,
    timed: u32,
    /// Nanoseconds per 16 KiB, through the cache and past it.
    costs: [u64; 2],
}

impl Filler {
    #[inline]
    pub fn note_read(&mut self, index: usize) {
        self.warm |= 1 << index;
    }

    /// # Safety
    /// `buffer` has room for `payload`, and is apart from it.
    #[inline]
    pub unsafe fn fill(&mut self, index: usize, buffer: *mut u8, payload: &[u8]) {
        let is_warm = self.warm & 1 << index != 0;
        self.warm &= !(1 << index);
        // SAFETY: the caller's promise.
        unsafe {
            match is_warm || payload.len() < SHORTEST_TIMED {
                true => copy_bytes(payload.as_ptr(), buffer, payload.len()),
                false => self.fill_cold(buffer, payload),
            }
        }
    }

    #[inline(never)]
    unsafe fn fill_cold(&mut self, buffer: *mut u8, payload: &[u8]) {
        let (streams, start) = (self.choose(), Instant::now());
        let copy = if streams { stream_bytes } else { copy_bytes };
        // SAFETY: the caller's promise.
        unsafe { copy(payload.as_ptr(), buffer, payload.len()) };
        self.learn(streams, start.elapsed().as_nanos() as u64 / (payload.len() as u64 >> 14));
    }

    /// Streaming has to win clearly, because it also makes the reader go to main memory.
    fn prefers_streaming(&self) -> bool {
        self.costs[1] > 0 && self.costs[0] > self.costs[1] + self.costs[1] / 4
    }

    fn choose(&mut self) -> bool {
        self.timed = self.timed.wrapping_add(1);
        // The first trials come sooner, since the first messages pay for their pages.
        self.prefers_streaming()
            != (self.timed.is_multiple_of(TRIAL_EVERY) || matches!(self.timed, 8 | 16 | 32))
    }

    fn learn(&mut self, streamed: bool, cost: u64) {
        let known = &mut self.costs[usize::from(streamed)];
        // An interrupt can only add time, so good news counts at once and bad news slowly.
        *known = if *known == 0 { cost } else { cost.min(*known + *known / 4 + 1) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_follows_the_faster_way_and_ignores_an_interrupt() {
        let mut filler = Filler::default();
        for (cached, streamed, expected) in [(900, 2000, 0..5), (4000, 2000, 124..129), (900, 2000, 0..5)] {
            let mut send = |at: u64| {
                let streams = filler.choose();
                filler.learn(
                    streams,
                    if at % 50 == 7 {
                        1 << 30
                    } else if streams {
                        streamed
                    } else {
                        cached
                    },
                );
                streams
            };
            let streamed = (0..256).map(&mut send).enumerate().filter(|&(at, streams)| at >= 128 && streams);
            assert!(expected.contains(&streamed.count()));
        }
    }
}
