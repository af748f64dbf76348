//! The calls themselves, on host buffers and by either route. The program's threads and the tracks share them.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;
use std::time::{Duration, Instant};

use oxcl_core::Cause;
use oxcl_transport::Message;

use super::line::Lines;
use super::{Access, Condition, Peer, Shared, Signal, Until};
use crate::wait::{INTERRUPT_INTERVAL, Patience, Waiter};

/// A wait that has slept this long opens a link to its peer, to hear if that dies or leaves.
const SUSPICIOUS: Duration = Duration::from_millis(20);
/// How long after the news of a rank's end its last signals may still arrive.
const LAST_WORDS: Duration = Duration::from_millis(250);

impl Shared {
    /// # Safety
    /// The buffer of `access` is host memory that nothing writes meanwhile, and its range lies in the part.
    pub(super) unsafe fn put(
        &self,
        access: &Access,
        signal: Option<Signal>,
        patience: &Patience,
    ) -> Result<(), Cause> {
        let data = match access.bytes {
            0 => &[],
            // SAFETY: the caller's promise.
            bytes => unsafe { std::slice::from_raw_parts(access.data, bytes) },
        };
        let Peer { part: Some(part), sent, .. } = &self.peers[access.peer] else {
            return self.visit(access.peer, patience)?.put(access.offset, data, signal);
        };
        // SAFETY: the caller's promise.
        unsafe { part.store(&self.context, access.offset, Message::new([0; 3], data), patience.timeout) }
            .map_err(|error| Cause::broken(self.rank, error))?;
        signal.into_iter().for_each(|signal| part.signal(signal, self.rank, sent));
        Ok(())
    }

    /// # Safety
    /// The buffer of `access` is host memory that nothing else uses meanwhile, and its range lies in the part.
    #[inline]
    pub(super) unsafe fn get(&self, access: &Access, patience: &Patience) -> Result<(), Cause> {
        // SAFETY: the caller's promise.
        unsafe {
            match &self.peers[access.peer].part {
                _ if access.bytes == 0 => Ok(()),
                Some(part) => part
                    .load(&self.context, access.offset, access.data, access.bytes, patience.timeout)
                    .map_err(|error| Cause::broken(self.rank, error)),
                None => self.visit(access.peer, patience)?.get(access),
            }
        }
    }

    pub(super) fn signal(&self, peer: usize, signal: Signal, patience: &Patience) -> Result<(), Cause> {
        let Peer { part: Some(part), sent, .. } = &self.peers[peer] else {
            return self.visit(peer, patience)?.put(0, &[], Some(signal));
        };
        part.signal(signal, self.rank, sent);
        Ok(())
    }

    pub(super) fn flush(&self, peer: Option<usize>, patience: &Patience) -> Result<(), Cause> {
        fence(SeqCst);
        let peers = peer.map_or(0..self.peers.len(), |peer| peer..peer + 1);
        // All are asked before any is heard. Lines are always taken in rank order, so flushes cannot deadlock.
        let mut asked = smallvec::SmallVec::<[_; 16]>::new();
        for peer in peers.filter(|&peer| self.peers[peer].line.is_dirty()) {
            let mut visit = self.visit(peer, patience)?;
            visit.ask()?;
            asked.push(visit);
        }
        asked.into_iter().try_for_each(|mut visit| visit.hear())
    }

    /// Waits until all calls have finished, and their data has arrived at the ranks that still have the window.
    pub(super) fn settle(&self, patience: &Patience) -> Result<(), Cause> {
        self.tracks.drain(&self.context, patience)?;
        for peer in (0..self.peers.len()).filter(|&peer| self.peers[peer].line.is_dirty()) {
            match self.flush(Some(peer), patience) {
                Err(cause @ (Cause::Late { .. } | Cause::Aborted { .. })) if !self.stopping.load(SeqCst) => {
                    return Err(cause);
                }
                // A rank may well leave on seeing our last signal.
                _ => {}
            }
        }
        Ok(())
    }

    /// Gives a wait its place among those for the same peer.
    #[inline]
    pub(super) fn claim(&self, until: Until) -> Condition {
        let (lowest, highest) = match until {
            Until::Peer(peer) => (self.peers[peer].claimed.fetch_add(1, Relaxed) + 1, u64::MAX),
            Until::Equal { value, .. } => (value, value),
            Until::AtLeast { value, .. } => (value, u64::MAX),
            Until::AtMost { value, .. } => (0, value),
        };
        Condition { peer: until.peer(), slot: until.slot().unwrap_or(0), lowest, highest }
    }

    /// Waits for `condition`, and calls `sleepy` before each sleep.
    #[inline]
    pub(super) fn wait(
        &self,
        condition: Condition,
        patience: &Patience,
        mut sleepy: impl FnMut(),
    ) -> Result<(), Cause> {
        let own = self.own();
        let (met, prefetch) = (own.signals.test(condition), own.prefetcher(condition.peer));
        let (mut waiter, mut asleep) = (Waiter::new(&self.context, patience, self.crowded), None);
        let size = self.peers.len();
        let everyone = || (0..size).filter(|&other| other != self.rank || size == 1).collect();
        loop {
            prefetch();
            if met() {
                return Ok(());
            }
            if let Some(nap) = waiter.pause(|| condition.peer.map_or_else(everyone, |peer| vec![peer]))? {
                sleepy();
                let slept = asleep.get_or_insert_with(Instant::now).elapsed();
                if let Some(cause) = self.hopeless(condition.peer, slept) {
                    // A rank's last signals come before the news of its end.
                    return if met() { Ok(()) } else { Err(cause) };
                }
                let longest = if slept < SUSPICIOUS { SUSPICIOUS } else { INTERRUPT_INTERVAL };
                own.signals.sleep(nap.min(longest), &met);
            }
        }
    }

    /// Why a call ends that outlives its communicator.
    #[cold]
    pub(super) fn abandoned(&self) -> Cause {
        let reason = "its communicator was dropped with calls unfinished".to_owned();
        Cause::Aborted { rank: self.rank, reason }
    }

    /// Why a signal from `peer`, or from anyone, can no longer be expected.
    #[cold]
    fn hopeless(&self, peer: Option<usize>, slept: Duration) -> Option<Cause> {
        if self.context.windows.is_closed() {
            return Some(self.abandoned());
        }
        match peer {
            Some(peer) => {
                if slept >= SUSPICIOUS && peer != self.rank {
                    self.lines.ports[Lines::lane(peer, self.rank)].request(peer);
                }
                self.peers[peer].ended.get().cloned()
            }
            None => self.context.health.loss(LAST_WORDS).filter(|_| slept >= LAST_WORDS),
        }
    }
}
