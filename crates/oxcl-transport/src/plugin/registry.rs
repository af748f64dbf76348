//! The memory that is registered with one connection, and which of it stays so after its transfer.
//!
//! Nothing tells us when a program frees host memory, so that is deregistered after each use. The driver
//! numbers its allocations, so a registration of device memory is kept, and trusted while the number holds.

use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use oxcl_cuda::Device;
use oxcl_cuda::placement::{self, Extent};
use oxcl_nccl_sys::net::{self, Object};
use oxcl_trace::dump::Buffer;

use super::comm::Comm;
use super::load::call;
use crate::{LinkError, os};

/// Registrations that a connection keeps while nothing uses them. Each may hold freed memory in place.
const MOST_IDLE: usize = 16;

/// Memory that a plugin may be given.
#[derive(Debug, Clone)]
pub struct Region {
    pub(super) range: Range<u64>,
    pub(super) device: Option<&'static Device>,
    pub(super) tenure: Tenure,
}

/// How long an address is known to mean the same memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Tenure {
    Transfer,
    /// While it lies in the driver's allocation with this number.
    Allocation(u64),
    Link,
}

impl Region {
    /// A program's buffer, in host memory or on `device`.
    pub fn borrowed(address: u64, bytes: usize, device: Option<&'static Device>) -> Self {
        let range = address..address + bytes as u64;
        let extent =
            device.and_then(|_| Extent::around(address)).filter(|extent| range.end <= extent.range.end);
        Self {
            range,
            device,
            tenure: extent.map_or(Tenure::Transfer, |extent| Tenure::Allocation(extent.id)),
        }
    }

    /// Memory that outlives the link.
    pub fn lasting(address: u64, bytes: usize, device: Option<&'static Device>) -> Self {
        Self { range: address..address + bytes as u64, device, tenure: Tenure::Link }
    }
}

/// The plugin's handle for a registration.
#[derive(Debug, Clone, Copy)]
pub(super) struct Key(pub Object);

// SAFETY: NCCL too uses a connection's objects from several threads, one at a time.
unsafe impl Send for Key {}

/// One use of a registration.
#[derive(Debug, Clone, Copy)]
pub(super) struct Hold {
    number: u64,
    pub key: Key,
}

struct Entry {
    hold: Hold,
    region: Region,
    users: usize,
    _listed: Arc<Buffer>,
}

/// The entry used last is last.
#[derive(Default)]
pub(super) struct Registry {
    entries: Vec<Entry>,
    made: u64,
}

impl Comm {
    /// Keeps `region` registered until [`Comm::let_go`].
    ///
    /// # Safety
    /// The region is valid until then, and for its tenure.
    pub(super) unsafe fn hold(&mut self, region: &Region) -> Result<Hold, LinkError> {
        let covers = |entry: &Entry| {
            let (Region { range, tenure, .. }, wanted) = (&entry.region, &region.range);
            // The rest of a longer host buffer may have been freed since.
            let fits = *tenure != Tenure::Transfer || range == wanted;
            *tenure == region.tenure && fits && range.start <= wanted.start && wanted.end <= range.end
        };
        let mut entry = match self.registry.entries.iter().rposition(covers) {
            Some(at) => self.registry.entries.remove(at),
            // SAFETY: the caller's promise.
            None => unsafe { self.register(region.clone()) }?,
        };
        entry.users += 1;
        let hold = entry.hold;
        self.registry.entries.push(entry);
        Ok(hold)
    }

    unsafe fn register(&mut self, region: Region) -> Result<Entry, LinkError> {
        let (nic, mut key) = (self.nic, Object::default());
        let (address, bytes) = (region.range.start, (region.range.end - region.range.start) as usize);
        let dma_buf = region.device.filter(|_| nic.takes_dma_buf).and_then(|device| {
            let pages = placement::aligned(address, bytes, os::page_size())?;
            Some((address - pages.start, device.dma_buf(pages).ok()??))
        });
        let kind = if region.device.is_some() { net::PTR_CUDA } else { net::PTR_HOST };
        let data = address as *mut u8;
        // SAFETY: the caller vouches for the memory. A plugin keeps a reference of its own to a DMA-BUF.
        unsafe {
            let by_descriptor = dma_buf.is_some_and(|(offset, file)| {
                call!(
                    nic.net,
                    reg_mr_dma_buf(self.raw, data, bytes, kind, offset, file.as_raw_fd(), &mut key)
                )
                .is_ok()
            });
            if !by_descriptor {
                call!(nic.net, reg_mr(self.raw, data, bytes, kind, &mut key))?;
            }
        }
        let mut listed = Buffer::default();
        (listed.owner, listed.device) = (nic.net.name.clone(), region.device.is_some());
        (listed.address, listed.bytes) = (address, bytes as u64);
        let _listed = Arc::new(listed);
        oxcl_trace::mapper::list(&_listed);
        self.registry.made += 1;
        Ok(Entry { hold: Hold { number: self.registry.made, key: Key(key) }, region, users: 0, _listed })
    }

    pub(super) fn let_go(&mut self, hold: Hold) {
        let entries = &mut self.registry.entries;
        let Some(at) = entries.iter().rposition(|entry| entry.hold.number == hold.number) else { return };
        entries[at].users -= 1;
        let is_idle = |entry: &Entry| entry.users == 0 && entry.region.tenure != Tenure::Link;
        let evicted = match entries[at].region.tenure {
            Tenure::Transfer => Some(at).filter(|_| entries[at].users == 0),
            _ if entries.iter().filter(|entry| is_idle(entry)).count() > MOST_IDLE => {
                entries.iter().position(is_idle)
            }
            _ => None,
        };
        if let Some(entry) = evicted.map(|at| entries.remove(at)) {
            self.deregister(entry);
        }
    }

    pub(super) fn deregister_all(&mut self) {
        std::mem::take(&mut self.registry.entries).into_iter().for_each(|entry| self.deregister(entry));
    }

    fn deregister(&mut self, entry: Entry) {
        // SAFETY: the connection is open, and this registration is its own.
        _ = unsafe { call!(self.nic.net, dereg_mr(self.raw, entry.hold.key.0)) };
    }
}
