//! How the engine lends a plugin a buffer for one direct transfer.

use std::ops::Range;
use std::sync::Arc;

use oxcl_core::Error;
use oxcl_cuda::Slice;
use oxcl_cuda::placement::is_worth_registering;

use super::link::Shared;
use super::registry::{Hold, Region, Tenure};
use super::state::Side;
use crate::{Header, LinkError};

/// Which way a direct transfer goes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Way {
    /// To the peer.
    Out,
    /// From the peer.
    In,
}

/// How far a direct transfer has come.
#[derive(Debug)]
pub enum Progress {
    /// It is under way, and this many bytes have passed.
    Moving(usize),
    /// These slices lie in the plugin's bounce buffer until [`Lease::gathered`].
    Landed(Vec<Slice>),
    /// The peer's next transfer has this header, or another length. Nothing was written.
    Refused(Header),
    /// The plugin is done with the buffer.
    Done,
}

/// A link's way to move bytes from buffer to buffer. The two ends must start their transfers in one order.
#[derive(Clone)]
pub struct Direct(pub(super) Arc<Shared>);

impl Direct {
    /// A transfer is cut into slices of at most this many bytes.
    pub const SLICE: usize = 1 << 20;
    /// No more slices are received while this many have landed and are not gathered.
    pub const MOST_HELD: usize = super::direct::RECEIVES;

    /// Whether the plugin has connected. Until then, no buffer can be lent.
    pub fn is_up(&self) -> Result<bool, LinkError> {
        let state = self.0.attend();
        state.verdict(Side::Direct(Way::Out)).map(|()| state.is_up())
    }

    /// Whether a program's buffer is better lent than copied into messages.
    pub fn suits(&self, bytes: usize, on_device: bool) -> bool {
        is_worth_registering(bytes, on_device) && (!on_device || self.0.takes_device_memory)
    }

    /// Registers `region`, unless it still is. After an error, the link works as before.
    ///
    /// # Safety
    /// The region stays valid until the lease drops, or as long as the link if it is [`Region::lasting`].
    pub unsafe fn lease(&self, way: Way, region: &Region) -> Result<Lease, LinkError> {
        let mut state = self.0.attend();
        let channel = state.channel(way).ok_or_else(cut_short)?;
        // SAFETY: the caller's promise.
        let hold = unsafe { channel.slots.comm.hold(region) }?;
        let needs_queue = way == Way::In && channel.slots.comm.nic.unpacks && channel.queue.is_none();
        if let Some(device) = region.device.filter(|_| needs_queue) {
            channel.find_queue(device).inspect_err(|_| channel.slots.comm.let_go(hold))?;
        }
        Ok(Lease { link: self.0.clone(), way, region: region.clone(), hold, number: None })
    }

    /// Where the plugin lands pages, once device memory has been leased for a receive. Each slice that is
    /// received into device memory raises the head by one.
    pub fn queue(&self) -> Option<Slice> {
        self.0.attend().channel(Way::In)?.queue
    }
}

pub(super) fn cut_short() -> LinkError {
    Error::System { message: "the net plugin has no connection for direct transfers".to_owned() }.into()
}

/// Registered memory, and at most one transfer of it.
///
/// A request cannot be cancelled. So if a program's buffer is still in one, the drop closes the connection.
pub struct Lease {
    link: Arc<Shared>,
    way: Way,
    region: Region,
    hold: Hold,
    number: Option<u64>,
}

impl Lease {
    /// Queues the transfer of `bytes` of the region, under a `header` that both ends must give.
    ///
    /// # Safety
    /// Nothing else writes those bytes (or, for a receive, reads them) until the transfer is done.
    pub unsafe fn start(&mut self, header: Header, bytes: Range<usize>) {
        let range = self.region.range.start + bytes.start as u64..self.region.range.start + bytes.end as u64;
        assert!(self.number.is_none() && range.start <= range.end && range.end <= self.region.range.end);
        let (mut state, device) = (self.link.attend(), self.region.device);
        // SAFETY: the caller's promise, and the range lies in the region.
        self.number =
            state.channel(self.way).map(|way| unsafe { way.start(header, self.hold, device, range) });
    }

    /// Drives the link, and says how far the transfer is.
    pub fn poll(&mut self) -> Result<Progress, LinkError> {
        let mut state = self.link.attend();
        state.advance(&self.link.socket);
        let channel = state.channel(self.way);
        let transfer = channel.zip(self.number).and_then(|(channel, number)| channel.transfer(number));
        let transfer = transfer.ok_or_else(cut_short)?;
        match transfer.other {
            Some(header) => Ok(Progress::Refused(header)),
            None if !transfer.landed.is_empty() => {
                Ok(Progress::Landed(transfer.landed.iter().map(|(_, slice)| *slice).collect()))
            }
            None if transfer.has_ended() => Ok(Progress::Done),
            None => {
                let moving = Progress::Moving(transfer.ended);
                state.verdict(Side::Direct(self.way)).map(|()| moving)
            }
        }
    }

    /// Says that the GPU has gathered the oldest `count` slices that have landed.
    pub fn gathered(&mut self, count: usize) -> Result<(), LinkError> {
        let mut state = self.link.attend();
        let (channel, number) = state.channel(self.way).zip(self.number).ok_or_else(cut_short)?;
        channel.free_pages(number, count)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut state = self.link.attend();
        let Some(channel) = state.channel(self.way) else { return };
        if self.number.is_none_or(|number| channel.retire(number)) {
            channel.slots.comm.let_go(self.hold);
        } else if self.region.tenure != Tenure::Link {
            state.sever(self.way);
        }
    }
}
