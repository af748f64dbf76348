//! The calling side of a connection: it races a peer's addresses until one proves to be that peer.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use oxcl_core::Error;
use oxcl_core::fd::AsFd;

use super::Connection;
use super::handshake::{Greeting, Hello, Key, NONCE, Purpose, TAG, Verdict};
use crate::os::{self, Address, Socket};
use crate::shm::Region;
use crate::{Interest, LinkError};

/// How long one address has to itself before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);
/// A listener flooded with strangers may drop us too, so hanging up is forgiven this often.
const RETRIES: u32 = 3;
/// How long to wait for a call that crossed ours, before looking whether its rank has died meanwhile.
const CALL_AGAIN: Duration = Duration::from_millis(50);

enum Stage {
    Connecting,
    AwaitingAnswer,
    AwaitingVerdict(Option<Region>),
}

struct Attempt {
    address: Address,
    greeting: Greeting,
    hello: Vec<u8>,
    stage: Stage,
}

pub enum Outcome {
    Done(Result<Connection, LinkError>),
    /// The peer is calling us instead.
    Crossed,
}

pub struct Dial {
    pub hello: Hello,
    untried: VecDeque<Address>,
    attempts: Vec<Attempt>,
    next_attempt: Instant,
    retries: u32,
    failures: Vec<(Address, io::Error)>,
}

impl Dial {
    pub fn new(hello: Hello, routes: Vec<Address>) -> Self {
        let (untried, next_attempt) = (routes.into(), Instant::now());
        Self { hello, untried, attempts: Vec::new(), next_attempt, retries: RETRIES, failures: Vec::new() }
    }

    /// The sockets to wait on, in the order in which `advance` asks about them.
    pub fn sockets(&self) -> impl Iterator<Item = (&Socket, Interest)> {
        self.attempts.iter().map(|attempt| {
            let write = matches!(attempt.stage, Stage::Connecting);
            (&attempt.greeting.socket, Interest { read: !write, write })
        })
    }

    /// When `advance` has something to do even if no socket is ready.
    pub fn alarm(&self) -> Option<Instant> {
        (!self.untried.is_empty() && !self.is_committed()).then_some(self.next_attempt)
    }

    fn is_committed(&self) -> bool {
        self.attempts.iter().any(|attempt| matches!(attempt.stage, Stage::AwaitingVerdict(_)))
    }

    pub fn advance(&mut self, ready: &[bool], key: &Key) -> Option<Outcome> {
        self.try_advance(ready, key).unwrap_or_else(|error| Some(Outcome::Done(Err(error))))
    }

    fn try_advance(&mut self, ready: &[bool], key: &Key) -> Result<Option<Outcome>, LinkError> {
        for at in (0..ready.len()).rev().filter(|&at| ready[at]) {
            match self.step(at, key)? {
                Ok(Some(verdict)) => return self.conclude(at, verdict).map(Some),
                Ok(None) if self.is_committed() => {
                    self.attempts = vec![self.attempts.swap_remove(at)];
                    break;
                }
                Ok(None) => {}
                Err(error) => {
                    let address = self.attempts.remove(at).address;
                    self.note_failure(address, error)?;
                }
            }
        }
        while self.alarm().is_some_and(|alarm| alarm <= Instant::now()) {
            self.start_next(key)?;
        }
        if self.attempts.is_empty() && self.untried.is_empty() { Err(self.give_up()) } else { Ok(None) }
    }

    fn start_next(&mut self, key: &Key) -> Result<(), LinkError> {
        let Some(address) = self.untried.pop_front() else { return Ok(()) };
        match Socket::connect(&address) {
            Ok(Some(socket)) => {
                let buffer_bytes = self.hello.buffer_bytes.filter(|_| socket.is_local());
                let hello = Hello { buffer_bytes, ..self.hello }.encode(os::random()?, key);
                // A local socket that connects is the peer's own, so a slow answer is no reason to use TCP.
                let head_start =
                    if socket.is_local() { oxcl_core::settings::parse::LONGEST_WAIT } else { HEAD_START };
                self.next_attempt = Instant::now() + head_start;
                self.attempts.push(Attempt {
                    address,
                    greeting: Greeting::new(socket),
                    hello,
                    stage: Stage::Connecting,
                });
            }
            Ok(None) => {
                self.untried.push_front(address);
                self.next_attempt = Instant::now() + Duration::from_millis(5);
            }
            Err(error) => self.note_failure(address, error)?,
        }
        Ok(())
    }

    /// The outer error ends the whole dial; the inner one, this attempt.
    fn step(&mut self, at: usize, key: &Key) -> Result<io::Result<Option<Verdict>>, LinkError> {
        let Attempt { greeting, hello, stage, .. } = &mut self.attempts[at];
        let stranger = || io::Error::other("something else answered");
        Ok(match stage {
            Stage::Connecting => {
                *stage = Stage::AwaitingAnswer;
                greeting.write(hello, None).map(|()| None)
            }
            Stage::AwaitingAnswer => match greeting.read(NONCE + TAG) {
                Ok(Some(answer))
                    if key.verify(Purpose::Answer, [hello, &answer[..NONCE]], &answer[NONCE..]) =>
                {
                    let buffer_bytes = self.hello.buffer_bytes.filter(|_| greeting.socket.is_local());
                    let (region, file) = buffer_bytes.map(Region::create).transpose()?.unzip();
                    *stage = Stage::AwaitingVerdict(region);
                    let proof = key.sign(Purpose::Proof, [hello, &answer[..NONCE]]);
                    greeting.write(&proof, file.as_ref().map(AsFd::as_fd)).map(|()| None)
                }
                Ok(Some(_)) => Err(stranger()),
                other => other.map(|_| None),
            },
            Stage::AwaitingVerdict(_) => greeting
                .read(1)
                .and_then(|byte| byte.map(|byte| Verdict::decode(byte[0]).ok_or_else(stranger)).transpose()),
        })
    }

    fn conclude(&mut self, at: usize, verdict: Verdict) -> Result<Outcome, LinkError> {
        let Attempt { address, greeting, stage, .. } = self.attempts.swap_remove(at);
        match (verdict, stage) {
            (Verdict::Keep, Stage::AwaitingVerdict(region)) => {
                Ok(Outcome::Done(Ok(Connection::new(greeting.socket, region))))
            }
            (Verdict::Crossed, _) => {
                *self = Self::new(self.hello, vec![address]);
                self.next_attempt += CALL_AGAIN;
                Ok(Outcome::Crossed)
            }
            (Verdict::Retired, _) => Err(LinkError::Retired),
            _ => Err(LinkError::Unreachable(
                "it has reached its limit on open files (ulimit -n) or memory (ulimit -v)".to_owned(),
            )),
        }
    }

    fn note_failure(&mut self, address: Address, error: io::Error) -> Result<(), LinkError> {
        if Socket::is_shortage(&error) {
            return Err(Error::system("connect to a peer", &error).into());
        }
        self.next_attempt = Instant::now();
        let hung_up = matches!(crate::stream::classify(&error), LinkError::Closed);
        if hung_up && self.retries > 0 {
            self.retries -= 1;
            // The local socket keeps its place in front, because TCP is only its last resort.
            let place = if matches!(address, Address::Local(_)) { 0 } else { self.untried.len() };
            self.untried.insert(place, address);
        } else {
            self.failures.push((address, error));
        }
        Ok(())
    }

    fn give_up(&self) -> LinkError {
        // Nobody listens where the peer said that it would. A local socket is the peer's own, whereas one TCP
        // address of several may lead to another host.
        let refusals = self.failures.iter().filter(|(_, error)| error.kind() == ErrorKind::ConnectionRefused);
        let local = refusals.clone().any(|(address, _)| matches!(address, Address::Local(_)));
        if local || !self.failures.is_empty() && refusals.count() == self.failures.len() {
            return LinkError::Closed;
        }
        let tried: Vec<_> =
            self.failures.iter().map(|(address, error)| format!("{address} ({error})")).collect();
        LinkError::Unreachable(format!("tried {}", tried.join(", ")))
    }
}
