//! What communicators have done and are doing: records, statistics, dumps, logs and profiler events.
//!
//! This crate is internal to oxcl and may change in any release. Use the `oxcl` crate.

mod clock;
pub mod dump;
pub mod files;
pub mod flight;
pub mod lines;
pub mod log;
pub mod mapper;
pub mod monitor;
pub mod profile;
mod recorder;
mod ring;
mod roster;
mod slow;
pub mod startup;
mod statistics;
mod traffic;
pub mod training;

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use oxcl_core::{CallKind, Signature};

pub use self::clock::{Calendar, Ticks};
pub use self::recorder::Recorder;
pub use self::ring::{CallRecord, CallRing, Enqueued, Entry};
pub use self::roster::{Listing, Roster};
pub use self::slow::SlowReporter;
pub use self::traffic::{Delay, Traffic};

/// Adds to a counter that has one writer, which saves the cost of an atomic addition.
#[inline]
fn bump(counter: &AtomicU64, by: u64) {
    counter.store(counter.load(Relaxed).wrapping_add(by), Relaxed);
}

/// The size of a call's larger buffer among `ranks` ranks, as nccl-tests counts it; 0 for an uneven call.
pub fn size_of_call(call: &Signature, ranks: usize) -> u64 {
    use CallKind::{AllGather, AllToAll, Barrier, Gather, ReduceScatter, Scatter};
    let parts = match call.kind {
        _ if call.uneven => 0,
        Barrier => 0,
        AllGather | ReduceScatter | AllToAll | Gather | Scatter => ranks,
        _ => 1,
    };
    call.count.saturating_mul((parts * call.dtype.size()) as u64)
}

/// Whether all ranks make a call of this kind together.
pub fn is_collective(kind: CallKind) -> bool {
    use CallKind::{Get, Put, Recv, Send, Signal, WaitSignal};
    !matches!(kind, Send | Recv | Put | Get | Signal | WaitSignal)
}
