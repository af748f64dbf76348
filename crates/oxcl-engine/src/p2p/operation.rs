//! One send or receive under way, and the only place that touches its buffer.

use std::sync::Arc;
use std::time::Instant;

use oxcl_core::{Result, Signature};
use oxcl_trace::Enqueued;
use oxcl_transport::{Doorbell, Message};

use super::Transfer;
use super::carrier::{Carriage, Carrier};
use super::direct::Route;
use super::frame::{Frame, Kind};
use super::observe::Watch;
use crate::device::Relay;
use crate::{Completion, Context};

pub(super) struct Operation {
    pub transfer: Transfer,
    pub done: Arc<Completion>,
    pub enqueued: Enqueued,
    /// Since when it has made no progress, counted from the first sleep after it.
    pub stalled: Option<Instant>,
    pub seq: u64,
    pub watch: Watch,
    moved: usize,
    /// The way to a buffer in device memory.
    pub relay: Option<Box<Relay>>,
    /// After the relay, whose drop waits for any kernel that reads what the route holds.
    pub route: Route,
    /// What is to move its bytes in place of the link, until either end declines.
    pub carrier: Option<Arc<dyn Carrier>>,
    carriage: Option<Carriage>,
}

impl Operation {
    pub fn new(
        transfer: Transfer,
        relay: Option<Box<Relay>>,
        done: Arc<Completion>,
        enqueued: Enqueued,
    ) -> Self {
        let (route, carrier, carriage) = (Route::Undecided, None, None);
        let watch = Watch::new(relay.is_some());
        Self {
            transfer,
            done,
            enqueued,
            stalled: None,
            seq: 0,
            watch,
            moved: 0,
            relay,
            route,
            carrier,
            carriage,
        }
    }

    /// Takes the communicator's carrier, if there is one by now and it suits this transfer.
    pub fn seek_carrier(&mut self, context: &Context) {
        let carrier = context.carrier.get().filter(|_| self.relay.is_none()).and_then(|weak| weak.upgrade());
        self.carrier = carrier.filter(|carrier| carrier.name() == self.transfer.backend);
    }

    /// Hands the buffer to the carrier, which rings `doorbell` when it is done.
    pub fn hand_over(&mut self, doorbell: &Arc<Doorbell>) {
        let Some(carrier) = &self.carrier else { return };
        let (carriage, receipt) = Carriage::new(doorbell.clone());
        (self.carriage, self.stalled) = (Some(carriage), None);
        // SAFETY: the buffer is host memory, and is ours until the drop, which waits for the receipt.
        unsafe { carrier.carry(&self.transfer, self.seq, receipt) };
    }

    /// Whether the carrier has just finished.
    pub fn was_carried(&self) -> bool {
        self.carriage.as_ref().is_some_and(Carriage::has_arrived)
    }

    /// The bytes that have yet to be sent or stored.
    pub fn left(&self) -> usize {
        self.transfer.bytes() - self.moved
    }

    pub fn peer(&self) -> Option<usize> {
        self.transfer.peer()
    }

    pub fn is_send(&self) -> bool {
        self.transfer.is_send()
    }

    pub fn frame(&self, kind: Kind) -> Frame {
        let (carried, direct) = (self.carrier.is_some(), self.is_direct());
        Frame { carried, direct, ..Frame::new(kind, &self.transfer, self.seq) }
    }

    pub fn signature(&self) -> Signature {
        let mut call = self.transfer.signature(self.seq);
        call.backend = self.carrier.as_ref().map_or(call.backend, |carrier| carrier.name());
        call
    }

    /// The next bytes of a send, at most `most`. Those of a small send come all at once.
    #[inline]
    pub fn unsent(&mut self, most: usize) -> Result<&[u8]> {
        self.note_attempt(most);
        match (most.min(self.left()), &mut self.relay) {
            (0, _) => Ok(&[]),
            (len, Some(relay)) => relay.read(self.moved).map(|bytes| &bytes[..len.min(bytes.len())]),
            // SAFETY: the range lies within the buffer, which its submitter keeps valid and unchanged.
            (len, None) => Ok(unsafe { std::slice::from_raw_parts(self.transfer.data.add(self.moved), len) }),
        }
    }

    /// Counts `bytes` more as sent or stored.
    #[inline]
    pub fn advance(&mut self, bytes: usize) {
        self.note_chunk(bytes);
        self.moved += bytes;
        if self.left() == 0 {
            self.relay = None;
        }
    }

    /// Appends to what a receive has got. False if that would overrun its buffer.
    #[inline]
    pub fn store(&mut self, bytes: Message<'_>) -> Result<bool> {
        let len = bytes.bytes();
        if len > self.left() {
            return Ok(false);
        }
        match &mut self.relay {
            _ if len == 0 => {}
            Some(relay) => relay.write(self.moved, bytes)?,
            // SAFETY: the range lies within the buffer, which its submitter leaves to us. `copy_to` allows for
            // a rank that sends to itself from the same buffer.
            None => unsafe { bytes.as_ptr().copy_to(self.transfer.data.add(self.moved), len) },
        }
        self.advance(len);
        Ok(true)
    }

    /// Stores all of this rank's own `send`, which is as long.
    pub fn store_own(&mut self, send: &mut Self) -> Result<()> {
        while send.left() > 0 {
            let bytes = Message::new([0; 3], send.unsent(usize::MAX)?);
            let len = bytes.bytes();
            self.store(bytes)?;
            send.advance(len);
        }
        Ok(())
    }
}
