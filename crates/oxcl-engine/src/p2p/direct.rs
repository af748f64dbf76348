//! Sends that go from buffer to buffer, where a link's net plugin can do that.
//!
//! An offer says whether its buffer is registered, and the acceptance whether both are. If not, chunks follow.

use oxcl_transport::{Lease, Link, LinkError, Progress, Region, Way};

use super::frame::Kind;
use super::operation::Operation;

/// How a large transfer's bytes travel.
pub(super) enum Route {
    Undecided,
    Chunks,
    Direct(Box<Lease>),
}

impl Operation {
    pub fn is_direct(&self) -> bool {
        matches!(self.route, Route::Direct(_))
    }

    /// Registers the buffer, if that pays and the peer has not ruled it out. False while the link is not up.
    pub fn choose_route(&mut self, link: &dyn Link) -> Result<bool, LinkError> {
        let is_open = matches!(self.route, Route::Undecided) && self.carrier.is_none();
        let Some(direct) = link.direct().filter(|_| is_open) else {
            return Ok(true);
        };
        if !direct.is_up()? {
            return Ok(false);
        }
        self.route = Route::Chunks;
        let (device, bytes) = (self.relay.as_ref().and_then(|relay| relay.device()), self.left());
        if device.is_some() == self.relay.is_some() && direct.suits(bytes, device.is_some()) {
            let way = if self.is_send() { Way::Out } else { Way::In };
            // SAFETY: the buffer is valid for as long as the operation, which holds the lease.
            match unsafe { direct.lease(way, &Region::borrowed(self.transfer.data as u64, bytes, device)) } {
                Ok(lease) => self.route = Route::Direct(Box::new(lease)),
                Err(error) => {
                    oxcl_core::info!("{bytes} bytes go in chunks, for want of a registration: {error:?}")
                }
            }
        }
        Ok(true)
    }

    /// Starts to move the bytes if the route is direct and the peer's is `too`. Says whether it has.
    pub fn go_direct(&mut self, too: bool) -> bool {
        let (header, bytes) = (self.frame(Kind::Chunk).encode(), self.left());
        match &mut self.route {
            // SAFETY: whoever submits a transfer gives up its buffer.
            Route::Direct(lease) if too => unsafe { lease.start(header, 0..bytes) },
            route => *route = Route::Chunks,
        }
        self.is_direct()
    }

    /// Drives a direct transfer, and gives how many more bytes have passed. The last pass when it is done.
    pub fn advance_direct(&mut self) -> Result<usize, LinkError> {
        let (before, total) = (self.transfer.bytes() - self.left(), self.transfer.bytes());
        let Route::Direct(lease) = &mut self.route else { return Ok(0) };
        let passed = loop {
            match (lease.poll()?, &mut self.relay) {
                (Progress::Moving(passed), _) => break passed.min(total - 1),
                (Progress::Done, _) => break total,
                (Progress::Landed(slices), Some(relay)) => {
                    relay.gather(&slices)?;
                    lease.gathered(slices.len())?;
                }
                _ => return Err(LinkError::Malformed("a message that fits no send")),
            }
        };
        if passed == total {
            self.route = Route::Chunks;
        }
        self.advance(passed - before);
        Ok(passed - before)
    }
}
