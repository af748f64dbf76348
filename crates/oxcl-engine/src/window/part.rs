//! One rank's part of a window, as mapped in this process.
//!
//! Peers may write it at any time, so its bytes are only ever copied, and never lent out.

use std::hint::black_box;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use oxcl_core::{Result, copy_bytes, lock, stream_bytes};
use oxcl_cuda::{Device, OwnedStream};
use oxcl_transport::Message;

use super::signals::Signals;
use super::{Access, Signal};
use crate::Context;
use crate::device::Relay;

/// From this size on, a copy's target would not stay in the cache.
const LARGE: usize = 8 << 20;
/// Up to this size, a put's data and its count leave the core together.
const SHORT: usize = 256;

/// Where a part's bytes start.
#[derive(Clone, Copy)]
pub(super) enum Data {
    Host(*mut u8),
    Device(&'static Device, u64),
}

// SAFETY: the memory belongs to the window, and is used only by raw copies.
unsafe impl Send for Data {}
// SAFETY: as above.
unsafe impl Sync for Data {}

impl Data {
    pub fn address(self) -> u64 {
        match self {
            Self::Host(start) => start as u64,
            Self::Device(_, address) => address,
        }
    }

    pub fn device(self) -> Option<&'static Device> {
        if let Self::Device(device, _) = self { Some(device) } else { None }
    }
}

/// This rank's copy of its line in a peer's signals, so that it never has to read that line.
#[derive(Default)]
pub(super) struct Sent {
    count: u64,
    offset: usize,
}

pub(super) struct Part {
    pub data: Data,
    pub signals: Signals,
}

/// # Safety
/// Both ranges are valid. They may overlap.
#[inline(always)]
unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        match len {
            _ if len <= SHORT || from.addr().abs_diff(to.addr()) < len => from.copy_to(to, len),
            LARGE.. => stream_bytes(from, to, len),
            _ => copy_bytes(from, to, len),
        }
    }
    // The source may be changing, so the optimiser must not read it again in place of the copy.
    black_box(to);
}

impl Part {
    /// Copies host memory into the part.
    ///
    /// # Safety
    /// The range at `offset` lies in the part, and the one at `from` is readable.
    #[inline]
    pub unsafe fn store(
        &self,
        context: &Arc<Context>,
        offset: usize,
        from: Message<'_>,
        timeout: Duration,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self.data {
                Data::Host(start) => copy(from.as_ptr(), start.add(offset), from.bytes()),
                Data::Device(..) if from.bytes() == 0 => {}
                Data::Device(device, start) => {
                    Relay::new(context.clone(), device, start + offset as u64, from.bytes(), timeout)
                        .write(0, from)?
                }
            }
        }
        Ok(())
    }

    /// Copies from the part to host memory.
    ///
    /// # Safety
    /// The range at `offset` lies in the part, and the one at `into` is writable.
    #[inline]
    pub unsafe fn load(
        &self,
        context: &Arc<Context>,
        offset: usize,
        into: *mut u8,
        bytes: usize,
        timeout: Duration,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self.data {
                Data::Host(start) => {
                    copy(start.add(offset), into, bytes);
                    Ok(())
                }
                Data::Device(device, start) => {
                    download(context, device, start + offset as u64, into, bytes, timeout)
                }
            }
        }
    }

    /// Signals the part's rank, for rank `from`. `sent` is that rank's one record for this part.
    #[inline]
    pub fn signal(&self, signal: Signal, from: usize, sent: &Mutex<Sent>) {
        match signal {
            Signal::Count => self.count(from, &mut lock(sent)),
            Signal::Store { slot, value } => self.signals.slot(slot).store(value, Release),
        }
        self.signals.wake();
    }

    #[inline]
    fn count(&self, from: usize, sent: &mut Sent) {
        sent.count += 1;
        self.signals.count(from).store(sent.count, Release);
    }

    /// A put and its signal, where the part starts at `start` in host memory.
    ///
    /// # Safety
    /// The range of `access` lies in the part, and its buffer is readable.
    #[inline(always)]
    pub unsafe fn put_on_host(
        &self,
        start: *mut u8,
        access: &Access,
        signal: Option<Signal>,
        from: usize,
        sent: &Mutex<Sent>,
    ) {
        // SAFETY: the caller's promise.
        let write = || unsafe { copy(access.data, start.add(access.offset), access.bytes) };
        if signal != Some(Signal::Count) || access.bytes > SHORT {
            write();
            return signal.into_iter().for_each(|signal| self.signal(signal, from, sent));
        }
        // Locking between the two stores would make the second cache line wait for the first.
        let mut sent = lock(sent);
        write();
        if sent.offset != access.offset {
            sent.offset = access.offset;
            self.signals.last_offset(from).store(access.offset as u64, Relaxed);
        }
        self.count(from, &mut sent);
        drop(sent);
        self.signals.wake();
    }

    /// Something for a waiter to call as it spins, so that a short put from `peer` to the same place as its last
    /// reaches this core along with its signal, and not after it.
    #[inline]
    pub fn prefetcher(&self, peer: Option<usize>) -> impl Fn() {
        let line = match (self.data, peer) {
            (Data::Host(start), Some(peer)) => {
                Some(start.wrapping_add(self.signals.last_offset(peer).load(Relaxed) as usize))
            }
            _ => None,
        };
        move || line.into_iter().for_each(prefetch)
    }
}

#[inline(always)]
fn prefetch(line: *mut u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch changes no memory and cannot fault, whatever the address.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(line.cast())
    };
    #[cfg(not(target_arch = "x86_64"))]
    let _ = line;
}

/// # Safety
/// Both ranges are valid.
unsafe fn download(
    context: &Arc<Context>,
    device: &'static Device,
    address: u64,
    into: *mut u8,
    bytes: usize,
    timeout: Duration,
) -> Result<()> {
    // SAFETY: the caller's promise, and each piece lies within both ranges.
    unsafe {
        if context.health.has_failed() {
            // A relay gives up after a failure, but the program may want to save what it has.
            return OwnedStream::urgent(device)?.copy_now(into as u64, address, bytes);
        }
        let (mut relay, mut done) = (Relay::new(context.clone(), device, address, bytes, timeout), 0);
        while done < bytes {
            let piece = relay.read(done)?;
            copy_bytes(piece.as_ptr(), into.add(done), piece.len());
            done += piece.len();
        }
    }
    Ok(())
}
