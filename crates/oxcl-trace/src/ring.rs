//! The last calls of a communicator, in a ring that one thread at a time writes and any thread reads.
//!
//! Writing takes no lock and no allocation, and readers never hold the writer up.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};
use std::time::{Duration, SystemTime};

use oxcl_core::{Backend, Signature};

use crate::training::{Mark, Training};
use crate::{Calendar, Ticks};

/// One call, as this rank made it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct CallRecord {
    /// What was called, and how it was run.
    pub call: Signature,
    /// When the program made the call.
    pub enqueued: SystemTime,
    /// When its turn came.
    pub started: SystemTime,
    /// When it succeeded; for device buffers, when it was queued on its stream.
    pub ended: Option<SystemTime>,
    /// The training context when the program made the call.
    pub training: Training,
}

/// The moment at which the program made a call.
#[derive(Debug, Clone, Copy)]
pub struct Enqueued {
    /// The time.
    pub at: Ticks,
    training: Mark,
}

impl Enqueued {
    /// This moment.
    #[inline]
    pub fn now() -> Self {
        Self { at: Ticks::now(), training: Mark::now() }
    }

    /// The training step then.
    pub fn step(&self) -> Option<u64> {
        self.training.0[0].checked_sub(1)
    }
}

/// One call, as the ring has it.
#[derive(Debug, Clone, Copy)]
pub struct Entry {
    /// What was called, and how it was run.
    pub call: Signature,
    /// When the program made the call.
    pub enqueued: Enqueued,
    /// When its turn came.
    pub started: Ticks,
    /// When it succeeded, or was queued on its stream.
    pub ended: Option<Ticks>,
    /// The rank that it waited for longest, and how long.
    pub awaited: Option<(usize, Duration)>,
    /// The size of an uneven call on this rank, which its signature lacks; else 0.
    pub uneven_bytes: u64,
}

#[derive(Default)]
struct Slot {
    /// One more than the index of the call that the slot holds; zero while that changes.
    version: AtomicU64,
    words: [AtomicU64; 3],
    hash: AtomicU64,
    enqueued: AtomicU64,
    training: [AtomicU64; 2],
    started: AtomicU64,
    /// Ticks, shifted left past a code for the backend that a call was rerouted to.
    ended: AtomicU64,
    /// The longest wait, shifted left past the rank that it was for.
    awaited: AtomicU64,
    uneven_bytes: AtomicU64,
}

const BACKEND_BITS: u32 = 3;
const RANK_BITS: u32 = 24;
/// Leaves room for waits of 39 hours.
const WAIT_UNIT_NS: u64 = 128;

/// The ring. Calls are indexed from 0 in the order begun.
pub struct CallRing {
    slots: Box<[Slot; Self::CAPACITY]>,
    begun: AtomicU64,
}

impl Default for CallRing {
    fn default() -> Self {
        Self { slots: Box::new(std::array::from_fn(|_| Slot::default())), begun: AtomicU64::new(0) }
    }
}

impl CallRing {
    /// How many calls are remembered.
    pub const CAPACITY: usize = 512;

    #[inline]
    fn slot(&self, index: u64) -> &Slot {
        &self.slots[index as usize % Self::CAPACITY]
    }

    #[inline]
    fn newest(&self) -> &Slot {
        self.slot(self.begun.load(Relaxed).wrapping_sub(1))
    }

    /// Records the start of a call, and folds its signature, in its wire form, into the running hash.
    #[inline]
    pub fn begin(&self, words: [u64; 3], enqueued: Enqueued, started: Ticks) {
        let index = self.begun.load(Relaxed);
        let hash =
            words.into_iter().fold(self.slot(index.wrapping_sub(1)).hash.load(Relaxed), oxcl_core::mix);
        let slot = self.slot(index);
        slot.version.store(0, Relaxed);
        // Pairs with the fence in `read`: whoever sees a new field also sees that the version changed.
        fence(Release);
        slot.words.iter().zip(words).for_each(|(cell, word)| cell.store(word, Relaxed));
        slot.hash.store(hash, Relaxed);
        slot.enqueued.store(enqueued.at.0, Relaxed);
        slot.training.iter().zip(enqueued.training.0).for_each(|(cell, word)| cell.store(word, Relaxed));
        slot.started.store(started.0, Relaxed);
        slot.ended.store(0, Relaxed);
        slot.awaited.store(0, Relaxed);
        slot.uneven_bytes.store(0, Relaxed);
        slot.version.store(index + 1, Release);
        self.begun.store(index + 1, Release);
    }

    /// Records that the newest call went to another library than its signature says. The hash stays.
    pub fn reroute(&self, backend: Backend) {
        self.newest().ended.store(backend as u64 + 1, Relaxed);
    }

    /// Records the size of the newest call, which is uneven.
    pub fn note_bytes(&self, bytes: u64) {
        self.newest().uneven_bytes.store(bytes, Relaxed);
    }

    /// Records that call `seq`, if it is the newest, has waited for `rank`, unless it has waited longer for another.
    pub fn note_wait(&self, seq: u64, rank: usize, waited: Duration) {
        if self.newest_seq() != seq {
            return;
        }
        let units = (waited.as_nanos() as u64 / WAIT_UNIT_NS).min(u64::MAX >> RANK_BITS);
        let awaited = &self.newest().awaited;
        awaited.store(awaited.load(Relaxed).max(units << RANK_BITS | rank as u64), Relaxed);
    }

    /// Records the success of the newest call, and returns its size if it is uneven.
    #[inline]
    pub(crate) fn end(&self, now: Ticks) -> u64 {
        let Slot { ended, uneven_bytes, .. } = self.newest();
        let uneven_bytes = uneven_bytes.load(Relaxed);
        ended.store(ended.load(Relaxed) | now.0 << BACKEND_BITS, Relaxed);
        uneven_bytes
    }

    /// The sequence number of the newest call, for the thread that writes.
    #[inline]
    pub fn newest_seq(&self) -> u64 {
        self.newest().words[0].load(Relaxed)
    }

    /// How many calls have begun.
    pub fn begun(&self) -> u64 {
        self.begun.load(Acquire)
    }

    fn read<T>(&self, index: u64, fields: impl FnOnce(&Slot) -> T) -> Option<(Signature, T)> {
        let slot = self.slot(index);
        let before = slot.version.load(Acquire);
        let (words, fields) = (slot.words.each_ref().map(|word| word.load(Relaxed)), fields(slot));
        fence(Acquire);
        let intact = before.checked_sub(1) == Some(index) && slot.version.load(Relaxed) == before;
        Signature::from_words(words).filter(|_| intact).map(|call| (call, fields))
    }

    /// Call `index` as it was begun, and the hash of all calls up to and including it, if it is still here.
    pub fn hashed(&self, index: u64) -> Option<(Signature, u64)> {
        self.read(index, |slot| slot.hash.load(Relaxed))
    }

    /// Whether call `index` has begun and has not succeeded.
    pub fn is_running(&self, index: u64) -> bool {
        self.read(index, |slot| slot.ended.load(Relaxed)).is_some_and(|(_, ended)| ended >> BACKEND_BITS == 0)
    }

    /// Call `index`, if it is still here.
    pub fn entry(&self, index: u64) -> Option<Entry> {
        let fields = |slot: &Slot| {
            let Slot { enqueued, started, ended, awaited, uneven_bytes, training: [step, labels], .. } = slot;
            [enqueued, started, ended, awaited, uneven_bytes, step, labels].map(|cell| cell.load(Relaxed))
        };
        let (mut call, [enqueued, started, ended, awaited, uneven_bytes, step, labels]) =
            self.read(index, fields)?;
        if let Some(code) = (ended as usize % (1 << BACKEND_BITS)).checked_sub(1) {
            call.backend = Backend::ALL[code];
        }
        call.algorithm.take_if(|_| call.backend != Backend::Native);
        let waited = Duration::from_nanos((awaited >> RANK_BITS) * WAIT_UNIT_NS);
        Some(Entry {
            call,
            enqueued: Enqueued { at: Ticks(enqueued), training: Mark([step, labels]) },
            started: Ticks(started),
            ended: Some(Ticks(ended >> BACKEND_BITS)).filter(|ticks| ticks.0 > 0),
            awaited: (!waited.is_zero()).then_some(((awaited % (1 << RANK_BITS)) as usize, waited)),
            uneven_bytes,
        })
    }

    /// The indices of the calls that are still here.
    pub fn indices(&self) -> Range<u64> {
        let begun = self.begun();
        begun.saturating_sub(Self::CAPACITY as u64)..begun
    }

    /// The calls that are still here, oldest first.
    pub fn recent(&self) -> Vec<CallRecord> {
        let calendar = Calendar::now();
        let record = |Entry { call, enqueued, started, ended, .. }| CallRecord {
            call,
            enqueued: calendar.time(enqueued.at),
            started: calendar.time(started),
            ended: ended.map(|ended| calendar.time(ended)),
            training: enqueued.training.resolve(),
        };
        self.indices().filter_map(|index| self.entry(index)).map(record).collect()
    }
}

#[cfg(test)]
mod tests {
    use oxcl_core::{CallKind, DataType};

    use super::*;

    fn begin(ring: &CallRing, seq: u64, count: u64) {
        let mut call = Signature::new(CallKind::AllReduce, DataType::F32, count);
        call.seq = seq;
        ring.begin(call.to_words(), Enqueued::now(), Ticks::now());
    }

    #[test]
    fn one_different_call_shows_in_the_hash_long_after_it_is_forgotten() {
        let rings = [(); 3].map(|()| CallRing::default());
        for seq in 0..2000 {
            for (index, ring) in rings.iter().enumerate() {
                begin(ring, seq, if (index, seq) == (2, 5) { 9 } else { 8 });
            }
        }
        assert_eq!(rings[0].hashed(5), None);
        assert_eq!(rings[0].hashed(1999), rings[1].hashed(1999));
        assert_ne!(rings[0].hashed(1999), rings[2].hashed(1999));
    }

    #[test]
    fn records_show_what_ran_and_what_is_running() {
        let ring = CallRing::default();
        begin(&ring, 0, 1);
        ring.reroute(Backend::Nccl);
        ring.end(Ticks::now());
        begin(&ring, 1, 2);
        let [done, running] = &ring.recent()[..] else { panic!("two calls were made") };
        assert_eq!((done.call.backend, running.call.backend), (Backend::Nccl, Backend::Native));
        assert!(done.ended.unwrap() >= done.started && running.ended.is_none());
        assert_eq!([0, 1, 2].map(|index| ring.is_running(index)), [false, true, false]);
    }

    #[test]
    fn a_reader_never_sees_half_a_record() {
        let ring = CallRing::default();
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| (0..300_000).for_each(|seq| begin(&ring, seq, !seq)));
            while !writer.is_finished() {
                assert!(ring.recent().iter().all(|record| record.call.count == !record.call.seq));
            }
        });
        assert_eq!(ring.recent().len(), CallRing::CAPACITY);
    }
}
