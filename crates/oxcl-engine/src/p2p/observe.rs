//! What a send or receive shows of itself: to dumps while it waits, and chunk by chunk to a profiler.

use std::time::Instant;

use oxcl_core::Signature;
use oxcl_trace::dump::{self, Waiting};
use oxcl_trace::profile::{Span, TransferSpan};
use oxcl_trace::{Listing, Ticks, Traffic};

use super::operation::Operation;
use crate::{Context, Unrecorded};

struct Profiled {
    /// From the first chunk on, since only then is the peer certain.
    transfer: Option<TransferSpan>,
    call: Span,
    rank: usize,
    chunk_bytes: usize,
}

#[derive(Default)]
pub(super) struct Watch {
    on_device: bool,
    /// The chunks that have passed.
    chunks: u64,
    pub listing: Option<Listing<Unrecorded>>,
    profiled: Option<Box<Profiled>>,
}

impl Watch {
    pub fn new(on_device: bool) -> Self {
        Self { on_device, ..Self::default() }
    }
}

impl Operation {
    /// Puts it on record as having succeeded.
    pub fn conclude(&mut self, context: &Context, traffic: &Traffic) {
        let (chunks, bytes) = (self.watch.chunks, (self.transfer.bytes() - self.left()) as u64);
        match self.peer().filter(|&peer| peer != context.rank()) {
            Some(peer) if self.is_send() => traffic.sent(peer, chunks, bytes),
            Some(peer) => traffic.received(peer, chunks, bytes),
            None => {}
        }
        let call = self.record();
        self.watch = Watch::default();
        context.record_transfer(call, self.enqueued);
    }

    /// Its signature, as records have it.
    fn record(&self) -> Signature {
        let mut call = self.signature();
        call.device = self.watch.on_device;
        call
    }

    /// Tells a profiler, if there is one, that it has begun.
    #[inline]
    pub fn profile(&mut self, context: &Context) {
        let Some(session) = context.trace.profiler.get() else { return };
        let (rank, chunk_bytes) = (context.rank(), context.peers.max_payload());
        let call = session.point_to_point(self.record(), self.transfer.data.expose_provenance());
        self.watch.profiled = call.map(|call| Box::new(Profiled { transfer: None, call, rank, chunk_bytes }));
    }

    fn chunks_of(&self, chunk_bytes: usize) -> u64 {
        self.left().div_ceil(chunk_bytes).max(usize::from(self.watch.chunks == 0)) as u64
    }

    /// The profiler's event for its chunks, if `bytes` make one. An offer and its answer do not.
    #[inline]
    fn transfer_event(&mut self, bytes: usize) -> Option<&mut TransferSpan> {
        let Profiled { rank, chunk_bytes, .. } = **self.watch.profiled.as_ref()?;
        let (peer, all) = (self.peer().filter(|&peer| peer != rank)?, self.transfer.bytes());
        let (send, steps) = (self.is_send(), self.chunks_of(chunk_bytes));
        let Profiled { transfer, call, .. } =
            &mut **self.watch.profiled.as_mut().filter(|_| bytes > 0 || all == 0)?;
        Some(transfer.get_or_insert_with(|| call.transfer(peer, send, steps, chunk_bytes.min(all))))
    }

    /// Notes that up to `bytes` are about to be offered to the link.
    #[inline]
    pub fn note_attempt(&mut self, bytes: usize) {
        self.transfer_event(bytes).map(TransferSpan::attempt);
    }

    /// Notes that `bytes` have been sent or stored.
    #[inline]
    pub fn note_chunk(&mut self, bytes: usize) {
        if let Some(event) = self.transfer_event(bytes) {
            event.attempt();
            event.pass(bytes);
            event.release_chunk();
        }
        self.watch.chunks += u64::from(bytes > 0 || self.transfer.count == 0);
    }

    /// Lists it as `waiting`, or brings its entry up to date.
    pub fn list(&mut self, context: &Context, waiting: Waiting) {
        let (call, mut transfer) = (self.record(), dump::Transfer::default());
        // Its kind is left to whoever reads the list, since a name would take an allocation.
        (transfer.seq, transfer.tag) = (self.seq, Some(self.transfer.tag));
        (transfer.peer, transfer.send, transfer.waiting) = (self.peer(), self.is_send(), waiting);
        transfer.chunks_done = self.watch.chunks;
        transfer.chunks = self.watch.chunks + self.chunks_of(context.peers.max_payload());
        transfer.bytes = self.transfer.bytes() as u64;
        transfer.bytes_done = transfer.bytes - self.left() as u64;
        let waited = self.stalled.as_ref().map(Instant::elapsed).unwrap_or_default();
        transfer.since = Ticks::now().unix_ns().saturating_sub(waited.as_nanos() as u64);
        let entry = Unrecorded { call, enqueued: self.enqueued, transfer: Some(transfer) };
        match &self.watch.listing {
            Some(listing) => listing.update(entry),
            None => self.watch.listing = Some(context.trace.unrecorded.list(entry)),
        }
    }
}
