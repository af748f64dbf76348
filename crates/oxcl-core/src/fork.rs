//! Keeps a forked child from holding our sockets open, or using its parent's communicators.
//!
//! Peers learn of a death when its sockets close. A child that inherited them, such as a data
//! loader's worker, would hide that, so the child's copies are replaced as it starts.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

pub use self::system::AsSocket;
use self::system::{mark, unmark, watch_forks};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// Remembers which process made something. Cheaper to check than the process id.
#[derive(Debug, Clone, Copy)]
pub struct Maker(u32);

impl Maker {
    /// The calling process.
    pub fn this_process() -> Self {
        watch_forks();
        Self(FORKS.load(Relaxed))
    }

    /// False in a forked child, where the maker's threads and sockets do not exist.
    #[inline]
    pub fn is_this_process(self) -> bool {
        self.0 == FORKS.load(Relaxed)
    }
}

/// A socket that a forked child does not keep open.
#[derive(Debug)]
pub struct Private<T: AsSocket>(T);

impl<T: AsSocket> Private<T> {
    /// Marks `socket` for as long as it lives.
    pub fn new(socket: T) -> Self {
        watch_forks();
        mark(&socket);
        Self(socket)
    }
}

impl<T: AsSocket> Drop for Private<T> {
    fn drop(&mut self) {
        unmark(&self.0);
    }
}

impl<T: AsSocket> Deref for Private<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: AsSocket> DerefMut for Private<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

#[cfg(unix)]
#[allow(unsafe_code)]
mod system {
    pub use std::os::fd::AsFd as AsSocket;
    use std::os::fd::{AsRawFd, RawFd};
    use std::sync::Once;
    use std::sync::atomic::{AtomicU64, AtomicUsize};

    use super::{FORKS, Relaxed};

    /// One bit per descriptor, up to Linux's default `fs.nr_open`.
    static PRIVATE: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
    static WORDS_USED: AtomicUsize = AtomicUsize::new(0);

    extern "C" fn in_child() {
        FORKS.fetch_add(1, Relaxed);
        // Replaced and not closed, because the owners live on in the child's memory and may yet close them.
        // SAFETY: `open` is async-signal-safe, and the path is a C string.
        let null = unsafe { libc::open(c"/dev/null".as_ptr(), libc::O_RDWR | libc::O_CLOEXEC) };
        if null < 0 {
            return;
        }
        for (index, word) in PRIVATE[..WORDS_USED.load(Relaxed)].iter().enumerate() {
            let bits = word.swap(0, Relaxed);
            for fd in (0..64).filter(|bit| bits >> bit & 1 == 1).map(|bit| index as RawFd * 64 + bit) {
                // SAFETY: both calls are async-signal-safe. `fd` belongs to a `Private`, and stays open.
                unsafe {
                    libc::dup2(null, fd);
                    libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC);
                }
            }
        }
        // SAFETY: `null` was opened above, and nothing else refers to it.
        unsafe { libc::close(null) };
    }

    pub fn watch_forks() {
        static ONCE: Once = Once::new();
        // SAFETY: the handler only touches atomics and makes async-signal-safe calls.
        ONCE.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
    }

    pub fn mark(socket: &impl AsSocket) {
        let fd = socket.as_fd().as_raw_fd() as usize;
        if let Some(word) = PRIVATE.get(fd / 64) {
            WORDS_USED.fetch_max(fd / 64 + 1, Relaxed);
            word.fetch_or(1 << (fd % 64), Relaxed);
        }
    }

    pub fn unmark(socket: &impl AsSocket) {
        let fd = socket.as_fd().as_raw_fd() as usize;
        if let Some(word) = PRIVATE.get(fd / 64) {
            word.fetch_and(!(1 << (fd % 64)), Relaxed);
        }
    }
}

/// Windows has no fork, and its children inherit none of our sockets.
#[cfg(windows)]
mod system {
    pub use std::os::windows::io::AsSocket;

    pub fn watch_forks() {}

    pub fn mark(_: &impl AsSocket) {}

    pub fn unmark(_: &impl AsSocket) {}
}
