//! Shared memory that has no name, so that nothing outlives its processes.

#![allow(unsafe_code)]

use std::os::fd::{AsFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use oxcl_core::{Error, Result};
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::thread::futex;

/// Zeroed memory that other processes can map too. Pages cost nothing until they are touched.
#[derive(Debug)]
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping belongs to the process, not to a thread, and hands out only raw pointers.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

fn refused(error: rustix::io::Errno) -> Error {
    Error::system("set up shared memory", &error.into())
}

impl Mapping {
    /// Makes `len` bytes that no peer will map.
    pub fn private(len: usize) -> Result<Self> {
        Ok(Self::create(len)?.0)
    }

    /// Makes `len` bytes, and the descriptor by which a peer can map them.
    pub fn create(len: usize) -> Result<(Self, OwnedFd)> {
        // Growing a file past this limit raises SIGXFSZ, which would end the process.
        let limit = rustix::process::getrlimit(rustix::process::Resource::Fsize).current;
        if limit.is_some_and(|limit| limit < len as u64) {
            return Err(refused(rustix::io::Errno::FBIG));
        }
        // Pages are found only when touched, so the kernel would say yes now and kill a process later.
        let system = rustix::system::sysinfo();
        let memory = (system.totalram as u128 + system.totalswap as u128) * u128::from(system.mem_unit);
        if len as u128 > memory {
            let message =
                format!("cannot set up {len} bytes of shared memory: this host has {memory} in all");
            return Err(Error::System { message });
        }
        let file =
            fs::memfd_create("oxcl", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).map_err(refused)?;
        fs::ftruncate(&file, len as u64).map_err(refused)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL).map_err(refused)?;
        Ok((Self::open(&file, len)?, file))
    }

    /// Maps what a peer made, after checking that it is `len` bytes and cannot shrink under us.
    pub fn open(file: impl AsFd, len: usize) -> Result<Self> {
        let sealed = fs::fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        if !sealed || fs::fstat(&file).map_err(refused)?.st_size as u64 != len as u64 {
            return Err(Error::System { message: format!("a peer's memory is not {len} sealed bytes") });
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no existing memory is affected.
        let start = unsafe { mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file, 0) };
        let start = NonNull::new(start.map_err(refused)?.cast()).ok_or(refused(rustix::io::Errno::NOMEM))?;
        Ok(Self { start, len })
    }

    /// The first byte, aligned to a page.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// Sleeps while `word` is `seen`, until any process wakes it or `timeout` passes. It may end sooner.
    pub fn sleep(word: &AtomicU32, seen: u32, timeout: Duration) {
        _ = futex::wait(word, futex::Flags::empty(), seen, futex::Timespec::try_from(timeout).ok().as_ref());
    }

    /// Ends every [`Mapping::sleep`] on `word`.
    pub fn wake(word: &AtomicU32) {
        _ = futex::wake(word, futex::Flags::empty(), i32::MAX as u32);
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `open` mapped, and pointers into it may not outlive `self`.
        _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}
