//! The short way for a blocking call's small messages over shared memory, while nothing else is under way.
//!
//! They go between buffer and link with no [`Operation`](super::operation::Operation). At anything unexpected it
//! stops and leaves the rest to the ledger, which finds the same: a look consumes nothing, and errors stay.

use std::sync::atomic::Ordering::Relaxed;

use oxcl_core::{Protocol, Transport};
use oxcl_trace::Enqueued;
use oxcl_transport::{Link, Links};

use super::exchange::Exchange;
use super::frame::{Frame, Kind};
use super::{EAGER_BYTES, Transfer};

/// How far a call has come: its sends before one place have finished, and its receives before another.
#[derive(Clone, Copy, Default)]
pub(super) struct Headway {
    sends: usize,
    receives: usize,
}

impl Headway {
    /// The transfers that have not finished, each with its place.
    pub fn rest(self, transfers: &[Transfer]) -> impl Iterator<Item = (usize, &Transfer)> {
        let first = move |transfer: &Transfer| if transfer.is_send() { self.sends } else { self.receives };
        transfers.iter().enumerate().filter(move |&(at, transfer)| at >= first(transfer))
    }
}

#[inline(always)]
fn open_link(links: &mut Links, peer: usize) -> Option<&mut dyn Link> {
    links.get(peer).ok()?
}

impl Exchange {
    /// Makes the sends and then the receives, each in order, while it can. `pause` says whether to wait on.
    ///
    /// # Safety
    /// The buffers are valid host memory that nothing else writes, or for a receive reads.
    #[inline]
    pub unsafe fn hurry(
        &mut self,
        transfers: &[Transfer],
        enqueued: Enqueued,
        mut pause: impl FnMut() -> bool,
    ) -> Result<(), Headway> {
        let context = &*self.ledger.context;
        let is_watched = context.trace.profiler.get().is_some();
        if is_watched || context.health.has_failed() || !transfers.iter().all(|one| self.is_short(one)) {
            return Err(Headway::default());
        }
        let all = || transfers.iter().enumerate();
        for (sends, send) in all().filter(|(_, transfer)| transfer.is_send()) {
            // SAFETY: the caller's promise.
            unsafe { self.send_now(send, enqueued) }.ok_or(Headway { sends, receives: 0 })?;
        }
        for (receives, receive) in all().filter(|(_, transfer)| !transfer.is_send()) {
            // SAFETY: the caller's promise.
            unsafe { self.receive_now(receive, enqueued, &mut pause) }
                .ok_or(Headway { sends: transfers.len(), receives })?;
        }
        Ok(())
    }

    /// Only shared memory has a message on its way as soon as it has taken it.
    #[inline(always)]
    fn is_short(&mut self, transfer: &Transfer) -> bool {
        let link = transfer.peer().and_then(|peer| open_link(&mut self.links, peer));
        transfer.bytes() <= EAGER_BYTES && link.is_some_and(|link| link.transport() == Transport::Shm)
    }

    #[inline(always)]
    unsafe fn send_now(&mut self, send: &Transfer, enqueued: Enqueued) -> Option<()> {
        let (peer, bytes) = (send.peer()?, send.bytes());
        let (link, pair) = (open_link(&mut self.links, peer)?, self.ledger.pairs.with(peer));
        // SAFETY: the caller vouches for the buffer, whose address may be null only if it is empty.
        let payload = if bytes == 0 { &[] } else { unsafe { std::slice::from_raw_parts(send.data, bytes) } };
        let seq = pair.sent;
        if !link.try_send(Frame::new(Kind::Whole, send, seq).encode(), payload, Protocol::Simple).ok()? {
            return None;
        }
        pair.sent += 1;
        _ = link.flush();
        self.ledger.context.bytes_sent.fetch_add(bytes as u64, Relaxed);
        self.traffic.sent(peer, 1, bytes as u64);
        self.ledger.context.record_transfer(send.signature(seq), enqueued);
        Some(())
    }

    #[inline(always)]
    unsafe fn receive_now(
        &mut self,
        receive: &Transfer,
        enqueued: Enqueued,
        mut pause: impl FnMut() -> bool,
    ) -> Option<()> {
        if self.ledger.find_early(receive).is_some() {
            return None;
        }
        let (peer, bytes) = (receive.peer()?, receive.bytes());
        let (link, pair) = (open_link(&mut self.links, peer)?, self.ledger.pairs.with(peer));
        let seq = pair.heard;
        let expected = Frame::new(Kind::Whole, receive, seq).encode();
        let message = loop {
            match link.peek().ok()? {
                Some(message) => break message,
                None => pause().then_some(())?,
            }
        };
        if message.header != expected || message.bytes() != bytes {
            return None;
        }
        if bytes > 0 {
            // SAFETY: the caller vouches for the buffer, which is as long as the payload and apart from the link.
            unsafe { oxcl_core::copy_bytes(message.as_ptr(), receive.data, bytes) };
        }
        pair.heard += 1;
        link.release();
        _ = link.flush();
        self.traffic.received(peer, 1, bytes as u64);
        self.ledger.context.record_transfer(receive.signature(seq), enqueued);
        Some(())
    }
}
