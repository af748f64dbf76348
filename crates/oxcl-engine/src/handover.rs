//! Passes descriptors between ranks on one host, each with one byte.

use std::io::{self, ErrorKind, IoSlice};
use std::time::Instant;

use oxcl_core::fd::{BorrowedFd, OwnedFd};
use oxcl_core::{Cause, Error};
use oxcl_transport::{LinkError, Port, Socket};

use crate::Context;
use crate::wait::{Patience, Waiter, doze};

/// Its methods wait for peers, and a failure names the rank at fault.
#[derive(Clone, Copy)]
pub(crate) struct Handover<'a> {
    pub context: &'a Context,
    pub patience: Patience,
}

impl Handover<'_> {
    /// A socket to each of `peers`, in rank order. Only a local one can take a descriptor, as both ends see.
    pub fn open(&self, port: &Port, mut peers: Vec<usize>) -> Result<Vec<(usize, Socket)>, Cause> {
        let mut sockets = Vec::new();
        peers.iter().for_each(|&peer| port.request(peer));
        self.until(|| {
            for (peer, outcome) in port.arrivals() {
                sockets.push((peer, outcome.map_err(|error| self.blame(peer, error))?.into_socket()));
                peers.retain(|&other| other != peer);
            }
            Ok(peers.clone())
        })?;
        sockets.sort_by_key(|&(peer, _)| peer);
        Ok(sockets)
    }

    pub fn give(
        &self,
        peer: usize,
        socket: &Socket,
        byte: u8,
        file: Option<BorrowedFd<'_>>,
    ) -> Result<(), Cause> {
        self.pass(peer, || socket.send(&[IoSlice::new(&[byte])], file))
    }

    pub fn take(&self, peer: usize, socket: &Socket) -> Result<(u8, Option<OwnedFd>), Cause> {
        let (mut byte, mut file) = ([0], None);
        self.pass(peer, || socket.recv_with_file(&mut byte, &mut file))?;
        Ok((byte[0], file))
    }

    /// The descriptor that `peer` should have given.
    pub fn expect(&self, peer: usize, file: Option<OwnedFd>) -> Result<OwnedFd, Cause> {
        file.ok_or_else(|| self.blame(peer, LinkError::Malformed("no descriptor for its memory")))
    }

    fn blame(&self, peer: usize, error: LinkError) -> Cause {
        error.blame(self.context.rank(), peer)
    }

    fn pass(&self, peer: usize, mut attempt: impl FnMut() -> io::Result<Option<usize>>) -> Result<(), Cause> {
        let explain = |error: io::Error| match error.kind() {
            ErrorKind::BrokenPipe | ErrorKind::ConnectionReset | ErrorKind::UnexpectedEof => {
                LinkError::Closed
            }
            _ => Error::system("hand memory over", &error).into(),
        };
        self.until(|| {
            let moved = attempt().map_err(|error| self.blame(peer, explain(error)))?;
            Ok(moved.map_or(vec![peer], |_| Vec::new()))
        })
    }

    /// Tries until `attempt` names no more ranks to wait for.
    fn until(&self, mut attempt: impl FnMut() -> Result<Vec<usize>, Cause>) -> Result<(), Cause> {
        let (mut waiter, start) = (Waiter::new(self.context, &self.patience, true), Instant::now());
        loop {
            let missing = attempt()?;
            if missing.is_empty() {
                return Ok(());
            }
            if waiter.pause(|| missing)?.is_some() {
                doze(start.elapsed());
            }
        }
    }
}
