//! A doorbell's insides: a datagram socket on loopback, connected to itself so that it hears nobody else.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, UdpSocket};

use rustix::fd::{AsFd, BorrowedFd};

#[derive(Debug)]
pub struct Bell(UdpSocket);

impl Bell {
    pub fn new() -> io::Result<Self> {
        let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))
            .or_else(|_| UdpSocket::bind((Ipv6Addr::LOCALHOST, 0)))?;
        socket.connect(socket.local_addr()?)?;
        socket.set_nonblocking(true)?;
        Ok(Self(socket))
    }

    pub fn ring(&self) {
        // A full socket already holds a ring.
        _ = self.0.send(&[0]);
    }

    pub fn clear(&self) {
        while self.0.recv(&mut [0]).is_ok() {}
    }

    pub fn pollable(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
