//! Memory that only this process reaches.

#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use oxcl_core::fd::{AsFd, OwnedFd};
use oxcl_core::{Error, Result, lock};

const PAGE: usize = super::machine::page_size() as usize;

/// All sleepers share one signal, since a sleep may end early.
static SLEEPERS: (Mutex<()>, Condvar) = (Mutex::new(()), Condvar::new());

/// Zeroed memory.
#[derive(Debug)]
pub struct Mapping {
    block: NonNull<u8>,
    layout: Layout,
}

// SAFETY: the memory belongs to the process, not to a thread, and only raw pointers are handed out.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

fn unavailable() -> Error {
    Error::Unavailable { what: "shared memory".to_owned(), reason: "it needs Linux".to_owned() }
}

impl Mapping {
    /// Makes `len` bytes that no peer will map.
    pub fn private(len: usize) -> Result<Self> {
        let refused = || Error::out_of_memory("a mapping", len);
        // Aligned by hand, because for a large alignment the allocator would touch every page.
        let layout = Layout::array::<u8>(len.saturating_add(PAGE)).map_err(|_| refused())?;
        // SAFETY: the layout is not empty.
        let block = NonNull::new(unsafe { alloc::alloc_zeroed(layout) }).ok_or_else(refused)?;
        Ok(Self { block, layout })
    }

    /// Fails: only Linux shares memory.
    pub fn create(_len: usize) -> Result<(Self, OwnedFd)> {
        Err(unavailable())
    }

    /// Fails: only Linux shares memory.
    pub fn open(_file: impl AsFd, _len: usize) -> Result<Self> {
        Err(unavailable())
    }

    /// The first byte, aligned to a page.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.block.as_ptr().map_addr(|address| address.next_multiple_of(PAGE))
    }

    /// Sleeps while `word` is `seen`, until a thread wakes it or `timeout` passes. It may end sooner.
    pub fn sleep(word: &AtomicU32, seen: u32, timeout: Duration) {
        let asleep = lock(&SLEEPERS.0);
        if word.load(Ordering::Acquire) == seen {
            drop(SLEEPERS.1.wait_timeout(asleep, timeout));
        }
    }

    /// Ends every [`Mapping::sleep`] on a word that has changed.
    pub fn wake(_word: &AtomicU32) {
        // Whoever saw the old word is waiting by the time that we get the lock.
        drop(lock(&SLEEPERS.0));
        SLEEPERS.1.notify_all();
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the block that `private` allocated, and pointers into it may not outlive `self`.
        unsafe { alloc::dealloc(self.block.as_ptr(), self.layout) };
    }
}
