//! Non-blocking stream sockets, TCP or Unix.

use std::fmt;
use std::io::{self, ErrorKind, IoSlice};
use std::net::{Shutdown, SocketAddr};

use oxcl_core::fd::{BorrowedFd, OwnedFd};
use oxcl_core::fork::Private;
use rustix::io::Errno;
use socket2::SockAddr;

use super::system::socket as system;

/// Where a rank listens.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Address {
    /// An abstract Unix socket, which vanishes with its process. Only Linux has them.
    Local(u128),
    Tcp(SocketAddr),
}

impl Address {
    fn open(&self) -> io::Result<(socket2::Socket, SockAddr)> {
        let address = match self {
            Self::Local(name) => SockAddr::unix(format!("\0oxcl-{name:032x}"))?,
            Self::Tcp(address) => SockAddr::from(*address),
        };
        Ok((system::open(address.domain())?, address))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(_) => f.write_str("its local socket"),
            Self::Tcp(address) => address.fmt(f),
        }
    }
}

/// A stream socket whose calls never block, never raise SIGPIPE, and are not ended by signals.
///
/// Where a call would block, it returns `Ok(None)`.
#[derive(Debug)]
pub struct Socket {
    inner: Private<socket2::Socket>,
    local: bool,
}

fn attempt<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<Option<T>> {
    loop {
        match call() {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
            result => return result.map(Some),
        }
    }
}

/// The end of the stream is an error, because no reader of ours expects it.
fn nonzero(read: Option<usize>) -> io::Result<Option<usize>> {
    if read == Some(0) { Err(ErrorKind::UnexpectedEof.into()) } else { Ok(read) }
}

impl Socket {
    fn stream(socket: socket2::Socket, local: bool) -> io::Result<Self> {
        if !local {
            socket.set_tcp_nodelay(true)?;
        }
        Ok(Self { inner: Private::new(socket), local })
    }

    pub(crate) fn listen(address: &Address) -> io::Result<Self> {
        let (socket, name) = address.open()?;
        if name.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.bind(&name)?;
        socket.listen(system::BACKLOG)?;
        Ok(Self { inner: Private::new(socket), local: name.is_unix() })
    }

    pub(crate) fn port(&self) -> io::Result<u16> {
        Ok(self.inner.local_addr()?.as_socket().map_or(0, |address| address.port()))
    }

    pub(crate) fn accept(&self) -> io::Result<Option<Self>> {
        let Some((socket, _)) = attempt(|| self.inner.accept())? else { return Ok(None) };
        socket.set_nonblocking(true)?;
        Self::stream(socket, self.local).map(Some)
    }

    /// Starts to connect; a failure may instead show at the first send. `None` if the listener's queue is full.
    pub(crate) fn connect(address: &Address) -> io::Result<Option<Self>> {
        let (socket, name) = address.open()?;
        let socket = Self::stream(socket, name.is_unix())?;
        Ok(attempt(|| system::connect(&socket.inner, &name))?.map(|()| socket))
    }

    pub(super) fn raw(&self) -> &socket2::Socket {
        &self.inner
    }

    /// Whether this is a Unix socket, which can pass descriptors.
    pub fn is_local(&self) -> bool {
        self.local
    }

    /// Sends as much of `parts` as fits, with `file` attached to the first byte.
    pub fn send(&self, parts: &[IoSlice<'_>], file: Option<BorrowedFd<'_>>) -> io::Result<Option<usize>> {
        attempt(|| system::send(&self.inner, parts, file))
    }

    /// Has the peer find the end of the stream, after all that was sent.
    pub fn stop_sending(&self) {
        _ = self.inner.shutdown(Shutdown::Write);
    }

    /// Reads at least one byte into `buffer`, which must not be empty.
    pub fn recv(&self, buffer: &mut [u8]) -> io::Result<Option<usize>> {
        nonzero(attempt(|| system::recv(&self.inner, buffer))?)
    }

    /// As [`Socket::recv`], and stores a descriptor that came with the bytes in `file`.
    pub fn recv_with_file(&self, buffer: &mut [u8], file: &mut Option<OwnedFd>) -> io::Result<Option<usize>> {
        nonzero(attempt(|| system::recv_with_file(&self.inner, buffer, file))?)
    }

    /// Whether `error` means that this process ran out of something, and says nothing of the peer.
    pub(crate) fn is_shortage(error: &io::Error) -> bool {
        Errno::from_io_error(error).is_some_and(|errno| system::SHORTAGES.contains(&errno))
    }
}
