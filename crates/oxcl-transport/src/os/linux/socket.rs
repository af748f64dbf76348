//! The calls on a socket that differ between systems. Any of them may fail with `WouldBlock`.

#![allow(unsafe_code)]

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::os::Departed;

pub const BACKLOG: i32 = 4096;
pub const SHORTAGES: &[Errno] = &[Errno::MFILE, Errno::NFILE, Errno::NOMEM, Errno::NOBUFS];

pub fn open(domain: Domain) -> io::Result<Socket> {
    Socket::new(domain, Type::STREAM.nonblocking(), None)
}

pub fn connect(socket: &Socket, address: &SockAddr) -> io::Result<()> {
    match socket.connect(address) {
        Err(error) if Errno::from_io_error(&error) == Some(Errno::INPROGRESS) => Ok(()),
        result => result,
    }
}

#[inline]
pub fn send(socket: &Socket, parts: &[IoSlice<'_>], file: Option<BorrowedFd<'_>>) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if file.is_some() {
        control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
    }
    Ok(rustix::net::sendmsg(socket, parts, &mut control, SendFlags::NOSIGNAL)?)
}

#[inline]
pub fn recv(mut socket: &Socket, buffer: &mut [u8]) -> io::Result<usize> {
    io::Read::read(&mut socket, buffer)
}

pub fn recv_with_file(socket: &Socket, buffer: &mut [u8], file: &mut Option<OwnedFd>) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let parts = &mut [IoSliceMut::new(buffer)];
    let received = rustix::net::recvmsg(socket, parts, &mut control, RecvFlags::CMSG_CLOEXEC)?;
    // The kernel drops a descriptor that this process has no room for.
    if received.flags.contains(ReturnFlags::CTRUNC) {
        return Err(Errno::MFILE.into());
    }
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(mut files) = message {
            *file = files.next();
        }
    }
    Ok(received.bytes)
}

pub fn departed(socket: &Socket) -> Option<Departed> {
    // Offsets in `struct tcp_info`, since the C library's copy of it ends before most of these fields.
    const SND_MSS: usize = 16;
    const BYTES_ACKED: usize = 120;
    const MIN_RTT: usize = 148;
    const DELIVERY_RATE: usize = 160;
    const BUSY_TIME: usize = 168;
    const RWND_LIMITED: usize = 176;
    let mut info = [0u8; RWND_LIMITED + 8];
    let (fd, mut len) = (socket.as_raw_fd(), size_of_val(&info) as libc::socklen_t);
    // SAFETY: `info` has room for `len` bytes, and any bytes are valid there.
    let status = unsafe {
        libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, info.as_mut_ptr().cast(), &mut len)
    };
    let short = |at: usize| u64::from(u32::from_ne_bytes(info[at..].as_chunks().0[0]));
    let long = |at: usize| u64::from_ne_bytes(info[at..].as_chunks().0[0]);
    let few_packets = 2 * short(SND_MSS) * 1_000_000 / short(MIN_RTT).max(1);
    (status == 0 && len as usize == info.len()).then(|| Departed {
        bytes: long(BYTES_ACKED),
        busy: Duration::from_micros(long(BUSY_TIME).saturating_sub(long(RWND_LIMITED))),
        rate: Some(long(DELIVERY_RATE)).filter(|&rate| rate > few_packets),
    })
}
