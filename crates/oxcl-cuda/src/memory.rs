//! Device memory that lives in stream order, and host memory that the device can reach.

use std::ffi::c_uint;
use std::ptr::NonNull;
use std::sync::Arc;

use oxcl_core::Result;

use crate::driver::cuda;
use crate::{Device, OwnedStream};

const MAP_FOR_DEVICE: c_uint = 2;

/// Device memory for use on one stream.
///
/// It is freed in stream order, so dropping it neither waits for queued work nor takes memory from under it.
#[derive(Debug)]
pub struct Allocation {
    stream: Arc<OwnedStream>,
    address: u64,
}

impl Allocation {
    /// `bytes` bytes with any contents.
    pub fn new(stream: Arc<OwnedStream>, bytes: usize) -> Result<Self> {
        Ok(Self { address: stream.allocate(bytes)?, stream })
    }

    /// Its first byte.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The stream that it is for.
    pub fn stream(&self) -> &Arc<OwnedStream> {
        &self.stream
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and all its uses are earlier on this stream.
        _ = unsafe { self.stream.free(self.address) };
    }
}

/// Host memory, owned by an `M`, that is locked in place and mapped for one device.
///
/// Dropping it may wait for all of the device's streams.
#[derive(Debug)]
pub struct Pinned<M> {
    device: &'static Device,
    host: NonNull<u8>,
    address: u64,
    owner: M,
}

// SAFETY: the pointer is only handed to the driver, which any thread may call.
unsafe impl<M: Send> Send for Pinned<M> {}
// SAFETY: as above.
unsafe impl<M: Sync> Sync for Pinned<M> {}

impl<M> Pinned<M> {
    /// Pins `memory`.
    ///
    /// # Safety
    /// `memory` must be whole pages that stay mapped and writable for as long as `owner` lives.
    pub unsafe fn new(device: &'static Device, memory: NonNull<[u8]>, owner: M) -> Result<Self> {
        let (_current, host) = (device.enter()?, memory.cast::<u8>());
        // SAFETY: the caller's promise; `drop` undoes this before `owner` goes.
        unsafe {
            cuda!(device.driver, cuMemHostRegister_v2(host.as_ptr().cast(), memory.len(), MAP_FOR_DEVICE))
        }?;
        let mut pinned = Self { device, host, address: 0, owner };
        // SAFETY: the range is registered, and `address` is a valid place for the answer.
        unsafe {
            cuda!(device.driver, cuMemHostGetDevicePointer_v2(&mut pinned.address, host.as_ptr().cast(), 0))
        }?;
        Ok(pinned)
    }

    /// Its first byte, as the device addresses it.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// What owns it.
    pub fn owner(&self) -> &M {
        &self.owner
    }
}

impl<M> Drop for Pinned<M> {
    fn drop(&mut self) {
        if let Ok(_current) = self.device.enter() {
            // SAFETY: `new` registered this range.
            unsafe { (self.device.driver.cuMemHostUnregister)(self.host.as_ptr().cast()) };
        }
    }
}
