//! What has passed between this rank and each peer, and how long it has waited for each.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use oxcl_core::Transport;

use crate::{bump, dump};

/// Why a call waited for a peer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Delay {
    /// For the call's first message.
    Late,
    /// For a later one.
    Stalled,
    /// For room to send.
    Blocked,
}

#[derive(Default)]
#[repr(align(64))]
struct Counters {
    /// Chunks and bytes.
    sent: [AtomicU64; 2],
    received: [AtomicU64; 2],
    /// Nanoseconds, by [`Delay`].
    waited: [AtomicU64; 3],
}

#[inline]
fn add(counters: &[AtomicU64; 2], amounts: [u64; 2]) {
    counters.iter().zip(amounts).for_each(|(counter, by)| bump(counter, by));
}

/// The counters of one set of links, by peer. One thread at a time writes them.
#[derive(Clone)]
pub struct Traffic(Arc<[Counters]>);

impl Traffic {
    /// For a communicator of `ranks` ranks.
    pub fn new(ranks: usize) -> Self {
        Self((0..ranks).map(|_| Counters::default()).collect())
    }

    /// Counts chunks to `peer`.
    #[inline]
    pub fn sent(&self, peer: usize, chunks: u64, bytes: u64) {
        add(&self.0[peer].sent, [chunks, bytes]);
    }

    /// Counts chunks from `peer`.
    #[inline]
    pub fn received(&self, peer: usize, chunks: u64, bytes: u64) {
        add(&self.0[peer].received, [chunks, bytes]);
    }

    /// Counts a wait for `peer`.
    #[inline]
    pub fn waited(&self, peer: usize, why: Delay, time: Duration) {
        bump(&self.0[peer].waited[why as usize], time.as_nanos() as u64);
    }

    /// The sums over `all`, for each peer that has any.
    pub fn sum(all: &[Self], transport: impl Fn(usize) -> Transport) -> Vec<dump::Peer> {
        let peer = |rank: usize| {
            let mut peer = dump::Peer::default();
            for counters in all.iter().map(|traffic| &traffic.0[rank]) {
                peer.sent_chunks += counters.sent[0].load(Relaxed);
                peer.sent_bytes += counters.sent[1].load(Relaxed);
                peer.received_chunks += counters.received[0].load(Relaxed);
                peer.received_bytes += counters.received[1].load(Relaxed);
                peer.late_ns += counters.waited[Delay::Late as usize].load(Relaxed);
                peer.stalled_ns += counters.waited[Delay::Stalled as usize].load(Relaxed);
                peer.blocked_ns += counters.waited[Delay::Blocked as usize].load(Relaxed);
            }
            (peer != dump::Peer::default()).then(|| dump::Peer {
                rank,
                transport: transport(rank).to_string(),
                ..peer
            })
        };
        (0..all.first().map_or(0, |first| first.0.len())).filter_map(peer).collect()
    }
}
