//! The memory that is registered with one connection, and which of it stays so after its transfer.
//!
//! Nothing tells us when a program frees host memory, so that is deregistered after each use. The driver
//! numbers its allocations, so a registration of device memory is kept, and trusted while the number holds.

use std::ops::Range;

use oxcl_cuda::Device;
use oxcl_cuda::placement::Extent;
use oxcl_nccl_sys::net::Object;

use super::comm::Comm;
use super::registration::Registration;
use crate::LinkError;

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
    _registration: Registration,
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
        // SAFETY: the caller's promise, and the connection drops its entries before it closes.
        let registration = unsafe { Registration::new(self, &region) }?;
        self.registry.made += 1;
        let hold = Hold { number: self.registry.made, key: registration.key };
        Ok(Entry { hold, region, users: 0, _registration: registration })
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
        if let Some(at) = evicted {
            entries.remove(at);
        }
    }
}
