//! What communicators have done and are doing: records, statistics, dumps, logs and profiler events.
//!
//! This crate is internal to oxcl and may change in any release. Use the `oxcl` crate.

mod clock;
pub mod dump;
pub mod mapper;
pub mod monitor;
pub mod profile;
mod ring;
pub mod training;

pub use clock::Ticks;
use oxcl_core::{CallKind, Signature};
pub use ring::{CallRecord, CallRing, Enqueued};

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
