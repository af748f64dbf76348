//! Where an address lies, and what it takes to register its memory with a network.
//!
//! Asking never initialises CUDA: until the program has, it has no device memory.

use std::ffi::c_int;
use std::ops::Range;

use oxcl_core::Result;
use oxcl_core::fd::{FromRawFd, OwnedFd};

use crate::Device;
use crate::driver::{Driver, cuda};

const MEMORY_TYPE: c_int = 2;
const BUFFER_ID: c_int = 7;
const DEVICE_ORDINAL: c_int = 9;
const RANGE_START: c_int = 11;
const RANGE_SIZE: c_int = 12;
const HOST_MEMORY: u64 = 1;
const DMA_BUF_SUPPORTED: c_int = 124;
const DMA_BUF: c_int = 1;

/// What the driver knows about `address`. The answers mean something only if its type of memory is not 0.
fn ask<const N: usize>(attributes: [c_int; N], address: u64) -> [u64; N] {
    let mut answers = [0; N];
    if let Ok(driver) = Driver::loaded() {
        let places = answers.each_mut().map(std::ptr::from_mut);
        // SAFETY: the driver only looks the address up. No answer is over 8 bytes, and all are little-endian.
        unsafe { (driver.cuPointerGetAttributes)(N as u32, attributes.as_ptr(), places.as_ptr(), address) };
    }
    answers
}

/// Whether `address` is in a GPU's memory. Pinned memory counts as the host's.
pub fn is_on_device(address: u64) -> bool {
    ask([MEMORY_TYPE], address)[0] > HOST_MEMORY
}

/// The smallest range that holds `bytes` bytes at `address` and has both ends at multiples of `alignment`.
pub fn aligned(address: u64, bytes: usize, alignment: u64) -> Option<Range<u64>> {
    let end = address.checked_add(bytes as u64)?.checked_next_multiple_of(alignment)?;
    Some(address - address % alignment..end)
}

/// Whether a buffer should be registered with the network, or be copied through one that is registered.
///
/// Registering costs system calls, and a copy on the device costs a launch as well as its bytes.
pub fn is_worth_registering(bytes: usize, on_device: bool) -> bool {
    bytes >= if on_device { 16 << 10 } else { 256 << 10 }
}

/// One allocation of the driver's: device memory, or pinned host memory.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Extent {
    /// Its addresses.
    pub range: Range<u64>,
    /// A number that no other allocation of this process has had, even at the same addresses.
    pub id: u64,
}

impl Extent {
    /// The allocation that holds `address`.
    pub fn around(address: u64) -> Option<Self> {
        let [kind, start, bytes, id] = ask([MEMORY_TYPE, RANGE_START, RANGE_SIZE, BUFFER_ID], address);
        (kind != 0).then(|| Self { range: start..start + bytes, id })
    }
}

impl Device {
    /// The GPU whose memory holds `address`; `None` for host memory, pinned or not.
    pub fn holding(address: u64) -> Result<Option<&'static Self>> {
        Driver::get()?;
        let [kind, ordinal] = ask([MEMORY_TYPE, DEVICE_ORDINAL], address);
        (kind > HOST_MEMORY).then(|| Self::open(ordinal as usize)).transpose()
    }

    /// A DMA-BUF for `range` of its memory, which must be whole pages; `None` if the GPU has none.
    pub fn dma_buf(&'static self, range: Range<u64>) -> Result<Option<OwnedFd>> {
        if !self.has(DMA_BUF_SUPPORTED) {
            return Ok(None);
        }
        let (_current, mut descriptor): (_, c_int) = (self.enter()?, -1);
        let (place, bytes) = ((&raw mut descriptor).cast(), range.end.saturating_sub(range.start) as usize);
        // SAFETY: the driver checks the range. On success it has stored a new descriptor, which nothing else owns.
        unsafe {
            cuda!(self.driver, cuMemGetHandleForAddressRange(place, range.start, bytes, DMA_BUF, 0))?;
            Ok(Some(OwnedFd::from_raw_fd(descriptor)))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_grow_outwards_and_never_wrap() {
        assert_eq!(aligned(4097, 4096, 4096), Some(4096..12288));
        assert_eq!(aligned(8192, 4096, 4096), Some(8192..12288));
        assert_eq!(aligned(u64::MAX - 8, 4, 4096), None);
        assert_eq!(aligned(1, 1, 0), None);
    }

    #[test]
    fn the_heap_is_not_on_a_device() {
        assert!(!is_on_device(vec![0u8; 64].as_ptr() as u64));
    }
}
