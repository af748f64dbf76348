//! Host memory that streams, kernels and CPU threads all reach.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use oxcl_core::Result;
use oxcl_core::fd::{AsFd, OwnedFd};
use oxcl_cuda::Pinned;
use oxcl_transport::Mapping;

use super::Timeline;

/// The largest page size of any supported system. The driver pins whole pages.
const PAGE: usize = 64 << 10;

/// Pinned memory, zeroed at first. CPU threads may use it for as long as they hold it, and the device for as
/// long as the timeline that pinned it has work.
#[derive(Debug, Clone)]
pub(super) struct Words {
    mapping: Arc<Mapping>,
    len: usize,
    address: u64,
}

impl Words {
    /// At least `bytes` bytes, and the descriptor by which a peer can [`Words::open`] them.
    pub fn create(timeline: &Timeline, bytes: usize) -> Result<(Self, OwnedFd)> {
        let (mapping, file) = Mapping::create(bytes.next_multiple_of(PAGE))?;
        let (words, pin) = Self::pin(timeline.device(), mapping, bytes)?;
        timeline.keep(pin);
        Ok((words, file))
    }

    /// Maps what a peer made.
    pub fn open(timeline: &Timeline, file: impl AsFd, bytes: usize) -> Result<Self> {
        let mapping = Mapping::open(file, bytes.next_multiple_of(PAGE))?;
        let (words, pin) = Self::pin(timeline.device(), mapping, bytes)?;
        timeline.keep(pin);
        Ok(words)
    }

    /// At least `bytes` bytes that no timeline keeps. The device may use them while the pin lives.
    pub fn private(device: &'static oxcl_cuda::Device, bytes: usize) -> Result<(Self, Pinned<Arc<Mapping>>)> {
        Self::pin(device, Mapping::create(bytes.next_multiple_of(PAGE))?.0, bytes)
    }

    fn pin(
        device: &'static oxcl_cuda::Device,
        mapping: Mapping,
        bytes: usize,
    ) -> Result<(Self, Pinned<Arc<Mapping>>)> {
        let (mapping, len) = (Arc::new(mapping), bytes.next_multiple_of(PAGE));
        // SAFETY: the mapping is not null, is `len` bytes of whole pages, and lives as long as its clone.
        let pin = unsafe {
            let memory = NonNull::slice_from_raw_parts(NonNull::new_unchecked(mapping.as_ptr()), len);
            Pinned::new(device, memory, mapping.clone())
        }?;
        Ok((Self { mapping, len, address: pin.address() }, pin))
    }

    /// One word, for the CPU.
    #[inline]
    pub fn get(&self, index: usize) -> &AtomicU64 {
        assert!(index < self.len / 8);
        // SAFETY: the word is in bounds and aligned, and the device writes such words whole.
        unsafe { AtomicU64::from_ptr(self.mapping.as_ptr().cast::<u64>().add(index)) }
    }

    /// The address of one word, for the device.
    #[inline]
    pub fn address(&self, index: usize) -> u64 {
        self.address + 8 * index as u64
    }

    /// The first byte, for the CPU.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.mapping.as_ptr()
    }
}
