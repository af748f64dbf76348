//! What a communicator knows of its windows: which exist, and how much they have done.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, Weak};

use oxcl_core::{CallKind, Cause, lock};

use super::Shared;
use crate::wait::Patience;

const KINDS: [CallKind; 4] = [CallKind::Put, CallKind::Get, CallKind::Signal, CallKind::WaitSignal];

/// One communicator's windows.
#[derive(Default)]
pub struct Registry {
    windows: Mutex<BTreeMap<u64, Weak<Shared>>>,
    /// Calls and bytes, for each of [`KINDS`].
    totals: [[AtomicU64; 2]; 4],
    closed: AtomicBool,
}

impl Registry {
    pub(super) fn add(&self, number: u64, window: Weak<Shared>) {
        lock(&self.windows).insert(number, window);
    }

    pub(super) fn remove(&self, number: u64) {
        lock(&self.windows).remove(&number);
    }

    fn all(&self) -> Vec<Arc<Shared>> {
        lock(&self.windows).values().filter_map(Weak::upgrade).collect()
    }

    /// Counts a call, and gives its number among those of its kind.
    #[inline]
    pub(super) fn count(&self, kind: CallKind, bytes: usize) -> u64 {
        let [calls, moved] = &self.totals[kind as usize - KINDS[0] as usize];
        if bytes > 0 {
            moved.fetch_add(bytes as u64, Relaxed);
        }
        calls.fetch_add(1, Relaxed)
    }

    /// The calls made and their bytes, for each kind of one-sided call. A put with a signal is one put.
    pub fn totals(&self) -> [(CallKind, u64, u64); 4] {
        std::array::from_fn(|at| {
            (KINDS[at], self.totals[at][0].load(Relaxed), self.totals[at][1].load(Relaxed))
        })
    }

    /// Whether a stream has one-sided calls to finish.
    pub fn is_busy(&self) -> bool {
        self.all().iter().any(|window| window.tracks.is_busy())
    }

    /// Waits until no stream has, and no put or signal is on its way.
    pub fn drain(&self, patience: Patience) -> Result<(), Cause> {
        self.all().iter().try_for_each(|window| window.settle(&patience))
    }

    /// Notes that the communicator is gone, so that its windows refuse further calls and nobody waits for those.
    pub fn close(&self) {
        self.closed.store(true, Relaxed);
        // After a failure the peers hear of that, and must not find another cause first.
        for window in self.all().iter().filter(|window| !window.context.health.has_failed()) {
            window.peers.iter().for_each(|peer| peer.line.hang_up());
        }
    }

    /// Whether it is.
    #[inline]
    pub fn is_closed(&self) -> bool {
        self.closed.load(Relaxed)
    }
}
