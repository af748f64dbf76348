//! Where a rank is in its collectives, and whether two ranks got there by the same calls.

use std::ops::Range;

use oxcl_core::{Cause, Signature};
use oxcl_trace::CallRing;
use serde::{Deserialize, Serialize};

/// One call, by its index in the ring.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Mark {
    pub index: u64,
    pub call: Signature,
    /// Of this call and all before it.
    pub hash: u64,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Position {
    pub begun: u64,
    /// Whether the last of those calls has yet to succeed.
    pub running: bool,
    /// Some of them, oldest first.
    pub marks: Vec<Mark>,
}

pub(super) enum Comparison {
    /// Nothing differs, of what can be compared.
    Same,
    /// The other rank is further on.
    Later,
    Differs {
        ours: Mark,
        theirs: Mark,
    },
}

fn mark(ring: &CallRing, index: u64) -> Option<Mark> {
    ring.hashed(index).map(|(call, hash)| Mark { index, call, hash })
}

impl Position {
    fn read(ring: &CallRing, indices: impl FnOnce(u64) -> Range<u64>) -> Self {
        let begun = ring.begun();
        let marks = indices(begun).filter(|&index| index < begun).filter_map(|index| mark(ring, index));
        Self { begun, running: ring.is_running(begun.wrapping_sub(1)), marks: marks.collect() }
    }

    /// With the last `calls` calls.
    pub fn latest(ring: &CallRing, calls: usize) -> Self {
        Self::read(ring, |begun| begun.saturating_sub(calls as u64)..begun)
    }

    /// With call `index`, if it has begun.
    pub fn at(ring: &CallRing, index: u64) -> Self {
        Self::read(ring, |_| index..index.saturating_add(1))
    }

    pub fn mark(&self, index: u64) -> Option<&Mark> {
        self.marks.iter().find(|mark| mark.index == index)
    }

    /// Finds the first of its calls that `ring` did not reach in the same way.
    pub fn compare(&self, ring: &CallRing) -> Comparison {
        let begun = ring.begun();
        let mut pairs = self.marks.iter().filter_map(|&theirs| Some((mark(ring, theirs.index)?, theirs)));
        match pairs.find(|(ours, theirs)| ours.hash != theirs.hash) {
            Some((ours, theirs)) => Comparison::Differs { ours, theirs },
            None if self.begun > begun => Comparison::Later,
            None => Comparison::Same,
        }
    }
}

/// The index of the collective numbered `seq`, unless it is older than this communicator.
pub(super) fn index_of(ring: &CallRing, seq: u64) -> Option<u64> {
    let newest = Position::latest(ring, 1).marks.pop()?;
    newest.index.checked_add_signed(seq.wrapping_sub(newest.call.seq) as i64)
}

/// For calls that are alike, with different hashes.
pub(super) fn diverged(rank: usize, call: &Signature) -> Cause {
    Cause::broken(rank, format!("it made a different call before {call}, too long ago to be on record"))
}
