//! The calls on a socket that differ between systems, made to fail as Linux's do.

use std::io::{self, ErrorKind, IoSlice, Read};

use oxcl_core::fd::{BorrowedFd, OwnedFd};
use rustix::io::Errno;
use socket2::{Domain, SockAddr, Socket, Type};

pub use super::family::{BACKLOG, SHORTAGES};
use super::family::{CONNECTING, accept_first_refusal};
use crate::os::Departed;

/// On macOS, `socket2` turns SIGPIPE off for every socket that it makes or accepts.
pub fn open(domain: Domain) -> io::Result<Socket> {
    let socket = Socket::new(domain, Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

pub fn connect(socket: &Socket, address: &SockAddr) -> io::Result<()> {
    // Loopback loses no SYN.
    if address.as_socket().is_some_and(|address| address.ip().is_loopback()) {
        accept_first_refusal(socket);
    }
    match socket.connect(address) {
        Err(error) if Errno::from_io_error(&error) == Some(CONNECTING) => Ok(()),
        result => result,
    }
}

/// The cause behind `error`. After a failed connect, a call says only that the socket is not connected.
fn explain(socket: &Socket, error: io::Error) -> io::Error {
    if error.kind() == ErrorKind::WouldBlock {
        return error;
    }
    let error = socket.take_error().ok().flatten().unwrap_or(error);
    if error.kind() == ErrorKind::ConnectionAborted { ErrorKind::ConnectionReset.into() } else { error }
}

pub fn send(socket: &Socket, parts: &[IoSlice<'_>], file: Option<BorrowedFd<'_>>) -> io::Result<usize> {
    match file {
        Some(_) => Err(ErrorKind::Unsupported.into()),
        None => socket.send_vectored(parts).map_err(|error| explain(socket, error)),
    }
}

pub fn recv(mut socket: &Socket, buffer: &mut [u8]) -> io::Result<usize> {
    socket.read(buffer).map_err(|error| explain(socket, error))
}

pub fn recv_with_file(socket: &Socket, buffer: &mut [u8], _: &mut Option<OwnedFd>) -> io::Result<usize> {
    recv(socket, buffer)
}

pub fn departed(_: &Socket) -> Option<Departed> {
    None
}

/// Closing a socket with unread data resets it, and Windows then drops what the peer has yet to read.
impl Drop for crate::Socket {
    fn drop(&mut self) {
        // Only so much, because the peer may keep sending.
        _ = io::copy(&mut self.raw().take(1 << 20), &mut io::sink());
    }
}
