//! Sleeping until a socket is ready, or another thread rings.

use std::time::Duration;

use oxcl_core::{Error, Result};
use rustix::event::{self, PollFd, PollFlags, Timespec};

use super::Socket;
use super::system::bell::Bell;
use crate::Interest;

/// Some systems count a timeout in milliseconds, in 32 bits.
const LONGEST: Duration = Duration::from_secs(24 * 3600);

/// Wakes one thread from [`sleep`](crate::sleep). A ring is kept until a sleep has seen it.
#[derive(Debug)]
pub struct Doorbell(Bell);

impl Doorbell {
    /// A doorbell that has not rung.
    pub fn new() -> Result<Self> {
        Bell::new().map(Self).map_err(|error| Error::system("make a doorbell", &error))
    }

    /// Ends the current or next sleep.
    pub fn ring(&self) {
        self.0.ring();
    }

    /// Forgets the rings so far.
    pub(crate) fn clear(&self) {
        self.0.clear();
    }
}

/// The sockets of one sleep.
pub(crate) struct PollSet<'a> {
    doorbell: &'a Doorbell,
    fds: smallvec::SmallVec<[PollFd<'a>; 32]>,
}

impl<'a> PollSet<'a> {
    pub fn new(doorbell: &'a Doorbell) -> Self {
        Self {
            doorbell,
            fds: smallvec::smallvec![PollFd::from_borrowed_fd(doorbell.0.pollable(), PollFlags::IN)],
        }
    }

    pub fn add(&mut self, socket: &'a Socket, interest: Interest) {
        let mut flags = PollFlags::empty();
        flags.set(PollFlags::IN, interest.read);
        flags.set(PollFlags::OUT, interest.write);
        self.fds.push(PollFd::new(socket.raw(), flags));
    }

    /// Adds one more doorbell, which counts as a socket. Its ring is left for its owner to clear.
    pub fn add_doorbell(&mut self, doorbell: &'a Doorbell) {
        self.fds.push(PollFd::from_borrowed_fd(doorbell.0.pollable(), PollFlags::IN));
    }

    /// Sleeps, and says for each socket whether it is ready. It may end early.
    pub fn wait(mut self, timeout: Duration) -> smallvec::SmallVec<[bool; 32]> {
        match event::poll(&mut self.fds, Timespec::try_from(timeout.min(LONGEST)).ok().as_ref()) {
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
