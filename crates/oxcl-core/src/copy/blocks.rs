//! How a pass over a tile visits its cache lines, and what it fetches ahead.
//!
//! The processor's own guesses stop at the end of each page, which leaves one core well short of memory's speed.

pub(crate) const LINE: usize = 64;
const BLOCK: usize = 8 * LINE;
const PAGE: usize = 4096;
/// How far ahead of a pass its lines are fetched.
pub(super) const AHEAD: usize = 1536;

/// Starts to fetch the cache line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch changes no memory and cannot fault.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    let _ = address;
}

/// As [`prefetch`], and takes the line from any other core that has it.
#[inline(always)]
pub fn prefetch_to_write(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as for `prefetch`. Processors that lack this one treat it as a no-op.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

/// A few lines of a tile.
#[derive(Clone, Copy)]
pub(crate) struct Block {
    start: usize,
    end: usize,
    tile: usize,
}

impl Block {
    /// Visits the blocks of a tile of `len` bytes, which are whole lines.
    #[inline(always)]
    pub(super) fn each(len: usize, visit: impl Fn(Self)) {
        let mut start = 0;
        while start < len {
            visit(Self { start, end: len.min(start + BLOCK), tile: len });
            start += BLOCK;
        }
    }

    #[inline(always)]
    pub(crate) fn lines(self, visit: impl Fn(usize)) {
        let mut at = self.start;
        while at < self.end {
            visit(at);
            at += LINE;
        }
    }

    /// As [`Block::lines`], where each is read from a buffer that goes on past the tile.
    #[inline(always)]
    pub(crate) fn lines_from(self, source: *const u8, visit: impl Fn(usize)) {
        if self.start.is_multiple_of(PAGE) {
            // Has the next tile's page looked up, which is slow in a virtual machine.
            prefetch(source.wrapping_add(self.start + self.tile));
        }
        self.lines(
            #[inline(always)]
            |at| {
                prefetch(source.wrapping_add(at + AHEAD));
                visit(at);
            },
        );
    }

    /// The offset of the lines to fetch in a buffer that ends with the tile.
    #[inline(always)]
    pub(super) fn ahead_within(self) -> usize {
        if self.end + AHEAD <= self.tile { AHEAD } else { 0 }
    }

    /// # Safety
    /// Both buffers cover the block, and `store` can copy each of its lines.
    #[inline(always)]
    pub(super) unsafe fn copy(self, from: *const u8, to: *mut u8, store: unsafe fn(*const u8, *mut u8)) {
        // SAFETY: the caller's promise.
        self.lines_from(
            from,
            #[inline(always)]
            |at| unsafe { store(from.add(at), to.add(at)) },
        );
    }
}

#[inline(always)]
pub(super) unsafe fn copy_line(from: *const u8, to: *mut u8) {
    // SAFETY: the caller's promise.
    unsafe { from.copy_to_nonoverlapping(to, LINE) }
}
