//! The listening side of a connection, until the caller has proved who it is.

use std::io;
use std::time::Instant;

use oxcl_core::Error;

use super::Connection;
use super::handshake::{Greeting, HELLO, Hello, Key, NONCE, Purpose, TAG, Verdict};
use crate::os::{self, Socket};
use crate::shm::Region;

pub struct Answer {
    greeting: Greeting,
    pub since: Instant,
    /// Set if it has the spare descriptor, and so is taken only to be turned down.
    pub shortage: Option<Error>,
    /// The caller's hello, and the bytes that its proof must cover.
    challenge: Option<(Hello, Vec<u8>, [u8; NONCE])>,
}

pub enum Progress {
    Waiting,
    /// It hung up, or is not of this job.
    Dropped,
    /// It is a peer. The error is this process's own.
    Proved(Hello, Result<Option<Region>, Error>),
}

impl Answer {
    pub fn new(socket: Socket, shortage: Option<Error>) -> Self {
        Self { greeting: Greeting::new(socket), since: Instant::now(), shortage, challenge: None }
    }

    pub fn socket(&self) -> &Socket {
        &self.greeting.socket
    }

    /// Whether it has yet to send a hello under the job's key.
    pub fn is_stranger(&self) -> bool {
        self.challenge.is_none()
    }

    pub fn advance(&mut self, rank: u32, key: &Key) -> Progress {
        self.try_advance(rank, key).unwrap_or_else(|error| match &self.challenge {
            Some((hello, ..)) if Socket::is_shortage(&error) => {
                Progress::Proved(*hello, Err(Error::system("take a peer's shared memory", &error)))
            }
            _ => Progress::Dropped,
        })
    }

    fn try_advance(&mut self, rank: u32, key: &Key) -> io::Result<Progress> {
        let Some(message) = self.greeting.read(if self.is_stranger() { HELLO } else { TAG })? else {
            return Ok(Progress::Waiting);
        };
        let Some((hello, signed, nonce)) = &self.challenge else {
            let hello = Hello::decode(&message, key).filter(|hello| hello.to == rank && hello.from != rank);
            let (Some(hello), Ok(nonce)) = (hello, os::random()) else { return Ok(Progress::Dropped) };
            self.greeting
                .write(&[&nonce[..], &key.sign(Purpose::Answer, [&message, &nonce])].concat(), None)?;
            self.challenge = Some((hello, message, nonce));
            return Ok(Progress::Waiting);
        };
        let proved = key.verify(Purpose::Proof, [signed, nonce], &message);
        if let (Some(shortage), true) = (&self.shortage, proved) {
            return Ok(Progress::Proved(*hello, Err(shortage.clone())));
        }
        Ok(match (hello.buffer_bytes, self.greeting.file.take()) {
            (None, _) if proved => Progress::Proved(*hello, Ok(None)),
            (Some(bytes), Some(file)) if proved => {
                Progress::Proved(*hello, Region::open(file, bytes).map(Some))
            }
            _ => Progress::Dropped,
        })
    }

    /// Gives the verdict. If the caller is gone by now, the link finds out.
    pub fn conclude(self, verdict: Verdict, region: Option<Region>) -> Connection {
        _ = self.greeting.write(&[verdict as u8], None);
        Connection::new(self.greeting.socket, region)
    }
}
