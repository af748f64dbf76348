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
    /// Bytes a second in the last flight of data that was timed, unless that may have been a few packets.
    pub rate: Option<u64>,
}

impl Departed {
    /// The kernel counts time in ticks, which as a rule are no longer than this.
    pub const TICK: Duration = Duration::from_millis(4);

    /// `None` unless the socket is TCP, on Linux 4.10 or later.
    pub fn of(socket: &Socket) -> Option<Self> {
        // Offsets in `struct tcp_info`, since the C library's copy of it ends before most of these fields.
        const SND_MSS: usize = 16;
        const BYTES_ACKED: usize = 120;
        const MIN_RTT: usize = 148;
        const DELIVERY_RATE: usize = 160;
        const BUSY_TIME: usize = 168;
        const RWND_LIMITED: usize = 176;
        let mut info = [0u8; RWND_LIMITED + 8];
        let (fd, mut len) = (socket.as_fd().as_raw_fd(), size_of_val(&info) as libc::socklen_t);
        // SAFETY: `info` has room for `len` bytes, and any bytes are valid there.
        let status = unsafe {
            libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, info.as_mut_ptr().cast(), &mut len)
        };
        let short = |at: usize| u64::from(u32::from_ne_bytes(info[at..].as_chunks().0[0]));
        let long = |at: usize| u64::from_ne_bytes(info[at..].as_chunks().0[0]);
        let few_packets = 2 * short(SND_MSS) * 1_000_000 / short(MIN_RTT).max(1);
        (status == 0 && len as usize == info.len()).then(|| Self {
            bytes: long(BYTES_ACKED),
            busy: Duration::from_micros(long(BUSY_TIME).saturating_sub(long(RWND_LIMITED))),
            rate: Some(long(DELIVERY_RATE)).filter(|&rate| rate > few_packets),
        })
    }
}
