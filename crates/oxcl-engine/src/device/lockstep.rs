//! Keeps ranks that are threads of one process, on one GPU, from deadlocking it.
//!
//! Their streams may be one and the same, or share a hardware queue, and any of the threads may make a driver
//! call that waits for all streams. So none of them queues a wait before the others have queued everything that
//! it can depend on. Then the order of queueing is one in which the work can run.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, Weak};

use oxcl_core::{Cause, lock};

use super::{Sites, doze};
use crate::wait::{Patience, Waiter};
use crate::{Context, Work};

/// A position is a call's number, then this many bits that count its meetings.
const MEETING_BITS: u32 = 24;
const WHOLE_CALL: u64 = (1 << MEETING_BITS) - 1;

/// How far each rank in this process has queued, by group and rank.
static POSITIONS: Mutex<BTreeMap<(u64, usize), Weak<AtomicU64>>> = Mutex::new(BTreeMap::new());

/// Publishes this rank's position, before any other rank can know to look for it.
pub(super) fn enrol(context: &Context) -> Arc<AtomicU64> {
    let (position, mut positions) = (Arc::default(), lock(&POSITIONS));
    positions.retain(|_, position| position.strong_count() > 0);
    positions.insert((context.peers.id(), context.rank()), Arc::downgrade(&position));
    position
}

/// Waits until `awaited` names no more ranks.
pub(super) fn wait_for_threads<Ranks: Iterator<Item = usize>>(
    context: &Context,
    patience: &Patience,
    awaited: impl Fn() -> Ranks,
) -> Result<(), Cause> {
    let mut waiter = Waiter::new(context, patience, context.peers.is_crowded(context.rank()));
    while awaited().next().is_some() {
        if waiter.pause(|| awaited().collect())?.is_some() {
            doze(waiter.catch_up());
        }
    }
    Ok(())
}

pub(super) struct Lockstep {
    context: Arc<Context>,
    own: Arc<AtomicU64>,
    siblings: Vec<(usize, Arc<AtomicU64>)>,
}

impl Lockstep {
    pub fn new(context: Arc<Context>, Sites { all: sites, position }: &Sites) -> Self {
        let positions = lock(&POSITIONS);
        let siblings = (0..sites.len())
            .filter(|&rank| rank != context.rank() && sites[rank] == sites[context.rank()])
            .filter_map(|rank| Some((rank, positions.get(&(context.peers.id(), rank))?.upgrade()?)))
            .collect();
        Self { context, own: position.clone(), siblings }
    }

    pub fn has_siblings(&self) -> bool {
        !self.siblings.is_empty()
    }

    /// Says that this rank has queued its signals for the call's meetings up to `meeting`, and waits until its
    /// siblings have. A failure ends the wait, and the monitor then ends those of the stream.
    pub fn meet(&self, work: &Work<'_>, meeting: usize) {
        let position = work.signature.seq << MEETING_BITS | WHOLE_CALL.min(meeting as u64 + 1);
        self.own.store(position, Release);
        let behind = || self.siblings.iter().filter(move |(_, theirs)| theirs.load(Acquire) < position);
        wait_for_threads(&self.context, &work.patience, || behind().map(|&(rank, _)| rank))
            .unwrap_or_else(|cause| self.context.health.report(Some(work.signature), cause));
    }

    /// Says that this rank has no more meetings in the call. In an uneven one, others may.
    pub fn finish(&self, work: &Work<'_>) {
        self.own.store(work.signature.seq << MEETING_BITS | WHOLE_CALL, Release);
    }
}
