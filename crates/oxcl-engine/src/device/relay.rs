//! Carries a send or receive between device memory and the host, a window at a time.
//!
//! While the CPU works on one window, a private stream copies the other. It is not the caller's stream, which
//! may be waiting for a peer by then.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use oxcl_core::{Cause, Error, Result, lock};
use oxcl_cuda::{Device, Event, OwnedStream, Pinned, Slice, Stream};
use oxcl_transport::{Mapping, Message};

use super::words::Words;
use super::{doze, own_fault};
use crate::Context;
use crate::wait::{Patience, Waiter};

pub(super) const WINDOW: usize = 512 << 10;

/// The lanes that no transfer is using. They are never freed, since unpinning waits for every stream of the GPU.
static SPARE: Mutex<Vec<OwnLane>> = Mutex::new(Vec::new());

fn wait_until(context: &Context, patience: &Patience, done: impl Fn() -> Result<bool>) -> Result<(), Cause> {
    let crowded = context.peers.is_crowded(context.rank());
    let (mut waiter, start) = (Waiter::new(context, patience, crowded), Instant::now());
    while !done().map_err(own_fault(context))? {
        if waiter.pause(|| vec![context.rank()])?.is_some() {
            doze(start.elapsed());
        }
    }
    Ok(())
}

/// Waits for the work that `stream` has now.
pub(crate) fn catch_up(context: &Context, stream: Stream, patience: &Patience) -> Result<(), Cause> {
    if stream.is_idle().map_err(own_fault(context))? {
        return Ok(());
    }
    // Other threads may keep the stream busy for ever.
    let now = Event::after(stream).map_err(own_fault(context))?;
    wait_until(context, patience, || now.is_reached())
}

/// What the unpack kernel has found, when it refuses a page.
pub(super) fn stray_page() -> Error {
    let message = "the net plugin is failing: it described a page outside its bounce buffer or the receive";
    Error::System { message: message.to_owned() }
}

/// Two windows of pinned memory, and the stream that copies them.
struct OwnLane {
    stream: OwnedStream,
    memory: Words,
    _pin: Pinned<Arc<Mapping>>,
}

impl OwnLane {
    fn take(device: &'static Device) -> Result<Self> {
        let mut spare = lock(&SPARE);
        if let Some(at) = spare.iter().rposition(|lane| lane.stream.device().ordinal() == device.ordinal()) {
            return Ok(spare.swap_remove(at));
        }
        drop(spare);
        let stream = OwnedStream::urgent(device)?;
        Words::private(device, 2 * WINDOW).map(|(memory, _pin)| Self { stream, memory, _pin })
    }
}

/// Copies a relay's windows without calling the driver. It is asked for exactly one copy per window.
pub(super) trait Courier: Send {
    /// Two windows of pinned memory, the same each time.
    fn memory(&self) -> &Words;

    /// Starts a copy between two device addresses.
    fn copy(&self, into: u64, from: u64, len: usize) -> Result<()>;

    /// Whether its copies have been made.
    fn is_idle(&self) -> bool;
}

enum Lane {
    Own(OwnLane),
    Lent(Box<dyn Courier>),
}

impl Lane {
    fn take(device: &'static Device) -> Result<Self> {
        OwnLane::take(device).map(Self::Own)
    }

    /// Where the message's byte at `offset` passes through.
    fn place(&self, offset: usize) -> *mut u8 {
        let memory = match self {
            Self::Own(lane) => &lane.memory,
            Self::Lent(courier) => courier.memory(),
        };
        memory.as_ptr().wrapping_add(offset % (2 * WINDOW))
    }

    /// Starts to copy the window at `offset` from `device`, or to it if `up`.
    unsafe fn copy(&self, offset: usize, device: u64, len: usize, up: bool) -> Result<()> {
        let ends = |host| if up { (device, host) } else { (host, device) };
        match self {
            _ if len == 0 => Ok(()),
            // SAFETY: the caller vouches for both ranges.
            Self::Own(lane) if up => unsafe { lane.stream.upload(device, self.place(offset) as u64, len) },
            // SAFETY: as above.
            Self::Own(lane) => unsafe { lane.stream.copy(self.place(offset) as u64, device, len) },
            Self::Lent(courier) => {
                let (into, from) = ends(courier.memory().address(offset % (2 * WINDOW) / 8));
                courier.copy(into, from, len)
            }
        }
    }

    /// Waits for the copy under way.
    fn settle(&self, context: &Context, timeout: Duration) -> Result<()> {
        // Only the thread that made the call may be asked about interrupts, and it fails the communicator.
        let patience = Patience { timeout, interrupt: None, background: false };
        let is_idle = || match self {
            Self::Own(lane) => lane.stream.is_idle(),
            Self::Lent(courier) => Ok(courier.is_idle()),
        };
        wait_until(context, &patience, is_idle).map_err(|cause| {
            context.health.report(None, cause);
            Error::System { message: "a copy between the GPU and the host did not finish".to_owned() }
        })
    }
}

/// One message in device memory, which is read or written once, from start to end.
pub(crate) struct Relay {
    context: Arc<Context>,
    device: &'static Device,
    address: u64,
    bytes: usize,
    timeout: Duration,
    /// Held only from the first byte to the last, so that transfers which wait take no memory.
    lane: Option<Lane>,
    /// How much of a send has reached the lane.
    fetched: usize,
}

impl Relay {
    /// # Safety
    /// The range is memory of `device` that no stream has work for, and is ours until the drop.
    pub unsafe fn new(
        context: Arc<Context>,
        device: &'static Device,
        address: u64,
        bytes: usize,
        timeout: Duration,
    ) -> Self {
        context.peers.use_gpu(device);
        Self { context, device, address, bytes, timeout, lane: None, fetched: 0 }
    }

    /// Leaves the copies to `courier`.
    pub(super) fn by(mut self, courier: Box<dyn Courier>) -> Self {
        self.lane = Some(Lane::Lent(courier));
        self
    }

    /// The message's GPU, if the driver may be called for its sake.
    pub fn device(&self) -> Option<&'static Device> {
        Some(self.device).filter(|_| !matches!(self.lane, Some(Lane::Lent(_))))
    }

    /// Has the GPU put the pages that a net plugin has landed into their place in the message, and waits.
    pub fn gather(&mut self, slices: &[Slice]) -> Result<()> {
        let lane = match &mut self.lane {
            Some(lane) => lane,
            none => none.insert(Lane::take(self.device)?),
        };
        let Lane::Own(OwnLane { stream, memory, .. }) = &*lane else {
            unreachable!("a courier has no device")
        };
        // No byte passes through the windows, so their first word is free.
        memory.get(0).store(0, SeqCst);
        // SAFETY: the slices lie within the message, and their lease outlives this relay.
        unsafe { oxcl_cuda::unpack(**stream, slices, memory.address(0)) }?;
        lane.settle(&self.context, self.timeout)?;
        if memory.get(0).load(SeqCst) == 0 { Ok(()) } else { Err(stray_page()) }
    }

    /// Some bytes from `offset` on: all of a message of up to one window. Those before `offset` are done with.
    pub fn read(&mut self, offset: usize) -> Result<&[u8]> {
        let lane = match &mut self.lane {
            Some(lane) => lane,
            none => none.insert(Lane::take(self.device)?),
        };
        let fetch = |start: usize| {
            // SAFETY: the range is within the message, and what its window held before is done with.
            unsafe { lane.copy(start, self.address + start as u64, WINDOW.min(self.bytes - start), false) }
        };
        if offset == self.fetched {
            if offset == 0 {
                fetch(0)?;
            }
            lane.settle(&self.context, self.timeout)?;
            self.fetched = self.bytes.min(offset + WINDOW);
            fetch(self.fetched)?;
        }
        assert!((self.fetched - 1) / WINDOW == offset / WINDOW && offset < self.fetched);
        // SAFETY: the bytes lie in the window that has arrived, and the stream is filling the other.
        Ok(unsafe { std::slice::from_raw_parts(lane.place(offset), self.fetched - offset) })
    }

    /// Writes the bytes at `offset`, which follow the last ones. After the final ones, all are on the device.
    pub fn write(&mut self, mut offset: usize, bytes: Message<'_>) -> Result<()> {
        let lane = match &mut self.lane {
            Some(lane) => lane,
            none => none.insert(Lane::take(self.device)?),
        };
        let (first, end) = (offset, offset + bytes.bytes());
        assert!(end <= self.bytes);
        while offset < end {
            let window = offset - offset % WINDOW;
            let len = end.min(window + WINDOW) - offset;
            // SAFETY: the bytes fit in this window, and the stream is at most copying the other.
            unsafe { bytes.as_ptr().add(offset - first).copy_to_nonoverlapping(lane.place(offset), len) };
            offset += len;
            if offset == self.bytes.min(window + WINDOW) {
                lane.settle(&self.context, self.timeout)?;
                // SAFETY: the range is within the message, and the window is left alone until the next `settle`.
                unsafe { lane.copy(window, self.address + window as u64, offset - window, true) }?;
            }
        }
        if end == self.bytes { lane.settle(&self.context, self.timeout) } else { Ok(()) }
    }
}

/// If the transfer was cut short, this waits for the one copy that may still touch its buffer.
impl Drop for Relay {
    fn drop(&mut self) {
        if let Some(Lane::Own(lane)) = self.lane.take()
            && lane.stream.synchronize().is_ok()
        {
            lock(&SPARE).push(lane);
        }
    }
}
