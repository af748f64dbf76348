//! One registration of memory with a plugin, which its drop ends.
//!
//! A plugin for RDMA counts its registrations by address, across all its connections. While one of freed memory
//! stands, it would answer for new memory at that address, and the card would use the old pages. So those
//! that outlive their transfer are listed here, and the stale ones end before their addresses are registered.

use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use oxcl_core::fd::AsRawFd;
use oxcl_core::lock;
use oxcl_cuda::Device;
use oxcl_cuda::placement::{self, Extent};
use oxcl_nccl_sys::net::{self, Object};
use oxcl_trace::dump::Buffer;

use super::comm::Comm;
use super::load::{Net, call};
use super::registry::{Key, Region, Tenure};
use crate::{LinkError, os};

/// The process's registrations whose memory a program may free without telling us.
static KEPT: Mutex<Vec<Kept>> = Mutex::new(Vec::new());

struct Kept {
    range: Range<u64>,
    allocation: u64,
    standing: Weak<Mutex<Option<Standing>>>,
}

/// A registration that the plugin still has.
struct Standing {
    net: &'static Net,
    connection: Object,
    key: Key,
    _listed: Arc<Buffer>,
}

// SAFETY: NCCL too deregisters on another thread than the one that drives the connection.
unsafe impl Send for Standing {}

impl Drop for Standing {
    fn drop(&mut self) {
        // SAFETY: the registration is this connection's, which stays open until its `Registration` has dropped.
        _ = unsafe { call!(self.net, dereg_mr(self.connection, self.key.0)) };
    }
}

/// Ends the registrations of freed memory that touch `pages`.
fn end_stale(pages: &Range<u64>) {
    lock(&KEPT).retain(|Kept { range, allocation, standing }| {
        let Some(standing) = standing.upgrade() else { return false };
        let is_stale = range.start < pages.end
            && pages.start < range.end
            && Extent::around(range.start).is_none_or(|extent| extent.id != *allocation);
        if is_stale {
            *lock(&standing) = None;
        }
        !is_stale
    });
}

pub(super) struct Registration {
    pub key: Key,
    standing: Arc<Mutex<Option<Standing>>>,
}

impl Registration {
    /// # Safety
    /// The region is valid for its tenure, and the result drops before `comm` closes.
    pub unsafe fn new(comm: &Comm, region: &Region) -> Result<Self, LinkError> {
        let (nic, connection, mut key) = (comm.nic, comm.raw, Object::default());
        let length = |range: &Range<u64>| (range.end - range.start) as usize;
        let (address, bytes) = (region.range.start, length(&region.range));
        let pages = placement::aligned(address, bytes, os::page_size()).unwrap_or(region.range.clone());
        end_stale(&pages);
        let _current = region.device.map(Device::enter).transpose()?;
        let dma_buf =
            region.device.filter(|_| nic.takes_dma_buf).and_then(|gpu| gpu.dma_buf(pages.clone()).ok()?);
        let kind = if region.device.is_some() { net::PTR_CUDA } else { net::PTR_HOST };
        // SAFETY: the caller vouches for the memory. A plugin keeps a reference of its own to a DMA-BUF.
        unsafe {
            // Whole pages: NCCL's InfiniBand code rounds the address down, but not the offset.
            let by_descriptor = dma_buf.is_some_and(|file| {
                let (data, bytes) = (pages.start as *mut u8, length(&pages));
                call!(nic.net, reg_mr_dma_buf(connection, data, bytes, kind, 0, file.as_raw_fd(), &mut key))
                    .is_ok()
            });
            if !by_descriptor {
                call!(nic.net, reg_mr(connection, address as *mut u8, bytes, kind, &mut key))?;
            }
        }
        let mut listed = Buffer::default();
        (listed.owner, listed.device) = (nic.net.name.clone(), region.device.is_some());
        (listed.address, listed.bytes) = (address, bytes as u64);
        let (_listed, key) = (Arc::new(listed), Key(key));
        oxcl_trace::mapper::list(&_listed);
        let standing = Arc::new(Mutex::new(Some(Standing { net: nic.net, connection, key, _listed })));
        if let Tenure::Allocation(allocation) = region.tenure {
            lock(&KEPT).push(Kept {
                range: region.range.clone(),
                allocation,
                standing: Arc::downgrade(&standing),
            });
        }
        let registration = Self { key, standing };
        if region.device.is_some() && comm.unpack_handle().is_some() && nic.net.functions.has_get_device_mr()
        {
            // The plugin may ready its side on the GPU here. As in NCCL, the unpack kernel needs no handle.
            // SAFETY: the registration is the connection's, and the last is a valid place for the answer.
            unsafe { call!(nic.net, get_device_mr(connection, key.0, &mut Object::default())) }?;
        }
        Ok(registration)
    }
}

/// If another thread is ending it as stale, this waits for that.
impl Drop for Registration {
    fn drop(&mut self) {
        *lock(&self.standing) = None;
    }
}
