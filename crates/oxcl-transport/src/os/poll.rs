//! Sleeping until a socket is ready, or another thread rings.

use std::os::fd::OwnedFd;
use std::time::Duration;

use oxcl_core::{Error, Result};
use rustix::event::{self, EventfdFlags, PollFd, PollFlags, Timespec};

use super::Socket;
use crate::Interest;

/// Wakes one thread from [`sleep`](crate::sleep). A ring is kept until a sleep has seen it.
#[derive(Debug)]
pub struct Doorbell(OwnedFd);

impl Doorbell {
    /// A doorbell that has not rung.
    pub fn new() -> Result<Self> {
        event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map(Self)
            .map_err(|error| Error::system("make a doorbell", &error.into()))
    }

    /// Ends the current or next sleep.
    pub fn ring(&self) {
        _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Forgets the rings so far.
    pub(crate) fn clear(&self) {
        _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

/// The sockets of one sleep.
pub(crate) struct PollSet<'a> {
    doorbell: &'a Doorbell,
    fds: smallvec::SmallVec<[PollFd<'a>; 32]>,
}

impl<'a> PollSet<'a> {
    pub fn new(doorbell: &'a Doorbell) -> Self {
        Self { doorbell, fds: smallvec::smallvec![PollFd::new(&doorbell.0, PollFlags::IN)] }
    }

    pub fn add(&mut self, socket: &'a Socket, interest: Interest) {
        let mut flags = PollFlags::empty();
        flags.set(PollFlags::IN, interest.read);
        flags.set(PollFlags::OUT, interest.write);
        self.fds.push(PollFd::new(socket, flags));
    }

    /// Adds one more doorbell, which counts as a socket. Its ring is left for its owner to clear.
    pub fn add_doorbell(&mut self, doorbell: &'a Doorbell) {
        self.fds.push(PollFd::new(&doorbell.0, PollFlags::IN));
    }

    /// Sleeps, and says for each socket whether it is ready. A signal may end the sleep early.
    pub fn wait(mut self, timeout: Duration) -> smallvec::SmallVec<[bool; 32]> {
        match event::poll(&mut self.fds, Timespec::try_from(timeout).ok().as_ref()) {
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            // Out of memory, or past the limit on descriptors: fall back to trying everything now and then.
            Err(_) => {
                std::thread::sleep(timeout.min(Duration::from_millis(1)));
                return smallvec::smallvec![true; self.fds.len() - 1];
            }
        }
        if !self.fds[0].revents().is_empty() {
            self.doorbell.clear();
        }
        self.fds[1..].iter().map(|fd| !fd.revents().is_empty()).collect()
    }
}
