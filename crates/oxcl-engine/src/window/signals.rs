//! A rank's signals: a count per peer and the slots, in host memory that its neighbours may map.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};
use std::time::Duration;

use oxcl_transport::Mapping;

/// What a put or a signal tells its target.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Signal {
    /// Adds one to the count that the target keeps for this rank. [`Until::Peer`] waits for it.
    Count,
    /// Stores a value in one of the target's slots.
    Store {
        /// Which slot.
        slot: usize,
        /// Its new value.
        value: u64,
    },
}

/// What a wait is for. Slots start at 0, and a wait leaves them as they are.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Until {
    /// The next [`Signal::Count`] from this rank, which the wait uses up.
    Peer(usize),
    /// The slot holds this value. It can miss a value that is soon overwritten.
    Equal {
        /// Which slot.
        slot: usize,
        /// The value.
        value: u64,
    },
    /// The slot holds this value or more.
    AtLeast {
        /// Which slot.
        slot: usize,
        /// The lowest value.
        value: u64,
    },
    /// The slot holds this value or less.
    AtMost {
        /// Which slot.
        slot: usize,
        /// The highest value.
        value: u64,
    },
}

impl Until {
    /// The rank that it waits for, if it names one.
    #[doc(hidden)]
    #[inline]
    pub fn peer(self) -> Option<usize> {
        if let Self::Peer(peer) = self { Some(peer) } else { None }
    }

    /// The slot that it watches, if it names one.
    #[doc(hidden)]
    #[inline]
    pub fn slot(self) -> Option<usize> {
        match self {
            Self::Peer(_) => None,
            Self::Equal { slot, .. } | Self::AtLeast { slot, .. } | Self::AtMost { slot, .. } => Some(slot),
        }
    }
}

/// A wait that has claimed its signal: one word must come to lie in a range.
#[derive(Debug, Clone, Copy)]
pub(super) struct Condition {
    /// The rank whose count it is; else it is slot number `slot`.
    pub peer: Option<usize>,
    pub slot: usize,
    pub lowest: u64,
    pub highest: u64,
}

/// Words apart, so that two writers never share a cache line, nor a pair that the processor fetches together.
const APART: usize = 16;

/// A rank's mapping: who sleeps, a line per peer, the slots, and then any data.
pub(super) struct Signals {
    mapping: Mapping,
    ranks: usize,
    slots: usize,
}

impl Signals {
    /// The bytes in front of the data: whole pages on any system.
    pub fn bytes(ranks: usize, slots: usize) -> usize {
        (8 * (APART * (1 + ranks) + slots)).next_multiple_of(64 << 10)
    }

    /// # Safety
    /// `mapping` has at least [`Signals::bytes`].
    pub unsafe fn new(mapping: Mapping, ranks: usize, slots: usize) -> Self {
        Self { mapping, ranks, slots }
    }

    /// Where the data starts, if the mapping has any.
    pub fn end(&self) -> *mut u8 {
        self.mapping.as_ptr().wrapping_add(Self::bytes(self.ranks, self.slots))
    }

    #[inline]
    fn words(&self) -> &[AtomicU64] {
        let len = APART * self.ranks + self.slots;
        // SAFETY: they lie in the mapping, aligned, and any bytes and concurrent writes are valid for atomics.
        unsafe { std::slice::from_raw_parts(self.mapping.as_ptr().cast::<AtomicU64>().add(APART), len) }
    }

    /// How many threads sleep, and the word that they sleep on.
    #[inline]
    fn sleepers(&self) -> &[AtomicU32; 2] {
        // SAFETY: as in `words`.
        unsafe { &*self.mapping.as_ptr().cast() }
    }

    /// The counted signals that have come from `peer`.
    #[inline]
    pub fn count(&self, peer: usize) -> &AtomicU64 {
        &self.words()[APART * peer]
    }

    /// Where the last short put with such a signal went. It is only a hint.
    #[inline]
    pub fn last_offset(&self, peer: usize) -> &AtomicU64 {
        &self.words()[APART * peer + 1]
    }

    #[inline]
    pub fn slot(&self, slot: usize) -> &AtomicU64 {
        &self.words()[APART * self.ranks + slot]
    }

    /// A test of `condition`. A yes makes the data in front of the signal visible.
    #[inline]
    pub fn test(&self, Condition { peer, slot, lowest, highest }: Condition) -> impl Fn() -> bool {
        let word = peer.map_or_else(|| self.slot(slot), |peer| self.count(peer));
        move || (lowest..=highest).contains(&word.load(Acquire))
    }

    /// Wakes the rank's sleepers, after a signal has been stored.
    #[inline]
    pub fn wake(&self) {
        let [sleepers, epoch] = self.sleepers();
        // Pairs with the fence in `sleep`: either we see the sleeper, or it sees the signal.
        fence(SeqCst);
        if sleepers.load(Relaxed) != 0 {
            epoch.fetch_add(1, Release);
            Mapping::wake(epoch);
        }
    }

    /// Sleeps until a signal comes or `timeout` passes, unless `met` already says yes. It may end sooner.
    pub fn sleep(&self, timeout: Duration, met: impl Fn() -> bool) {
        let [sleepers, epoch] = self.sleepers();
        sleepers.fetch_add(1, Relaxed);
        fence(SeqCst);
        let seen = epoch.load(Acquire);
        if !met() {
            Mapping::sleep(epoch, seen, timeout);
        }
        sleepers.fetch_sub(1, Relaxed);
    }
}
