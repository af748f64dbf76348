//! What the kernel has counted of a TCP connection's outgoing data.

#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use super::Socket;

/// Totals since the connection was made.
#[derive(Debug, Clone, Copy, Default)]
pub struct Departed {
    /// The bytes that the peer's kernel has acknowledged.
    pub bytes: u64,
    /// The time with data on its way, less that in which the peer's program had left no room for more.
    pub busy: Duration,
}

impl Departed {
    /// The kernel counts time in ticks, which as a rule are no longer than this.
    pub const TICK: Duration = Duration::from_millis(4);

    /// `None` unless the socket is TCP, on Linux 4.10 or later.
    pub fn of(socket: &Socket) -> Option<Self> {
        // `struct tcp_info` in words of 8 bytes, since the C library's copy of it ends before these fields.
        const BYTES_ACKED: usize = 15;
        const BUSY_TIME: usize = 21;
        const RWND_LIMITED: usize = 22;
        let mut info = [0u64; RWND_LIMITED + 1];
        let (fd, mut len) = (socket.as_fd().as_raw_fd(), size_of_val(&info) as libc::socklen_t);
        // SAFETY: `info` has room for `len` bytes, and any bytes are valid there.
        let status = unsafe {
            libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, info.as_mut_ptr().cast(), &mut len)
        };
        (status == 0 && len as usize == size_of_val(&info)).then(|| Self {
            bytes: info[BYTES_ACKED],
            busy: Duration::from_micros(info[BUSY_TIME].saturating_sub(info[RWND_LIMITED])),
        })
    }
}
