//! The server's side of one connection: letting the client in, and then serving it.

use std::io::{ErrorKind, Read};
use std::time::Instant;

use mio::Interest;
use mio::net::TcpStream;
use oxcl_core::fork::Private;

use super::outbox::Outbox;
use super::table::{ClientId, Table};
use crate::auth::{self, Nonce, Secret};
use crate::wire::{Request, Unparsed};

/// The longest request from a client that has not been let in.
const MAX_GREETING: usize = 256;
/// Reads and requests in one turn, after which the other clients get theirs.
const TURN: usize = 64;
const MAX_REFUSED_RANKS: usize = 1024;

enum Stage {
    New,
    Validated,
    Challenged { nonce: Nonce, challenge: Nonce },
    Admitted,
}

/// How a turn ended.
pub enum Turn {
    Blocked(Interest),
    Unfinished,
    Closed,
    Refused(String),
}

pub struct Session {
    pub stream: Private<TcpStream>,
    pub outbox: Outbox,
    pub opened: Instant,
    /// What its socket is watched for.
    pub interest: Interest,
    /// Whether it has made a request since it was let in.
    pub has_worked: bool,
    stage: Stage,
    inbox: Vec<u8>,
    /// How much of the inbox has been served, and how much more the next request needs at least.
    served: usize,
    needs: usize,
}

impl Session {
    pub fn new(stream: Private<TcpStream>) -> Self {
        let (outbox, opened, inbox) = (Outbox::default(), Instant::now(), Vec::new());
        Self {
            stream,
            outbox,
            opened,
            interest: Interest::READABLE,
            has_worked: false,
            stage: Stage::New,
            inbox,
            served: 0,
            needs: 1,
        }
    }

    pub fn is_admitted(&self) -> bool {
        matches!(self.stage, Stage::Admitted)
    }

    /// Whether it speaks the store's protocol, but has not begun to prove the secret.
    pub fn owes_proof(&self) -> bool {
        matches!(self.stage, Stage::Validated)
    }

    pub fn buffered(&self) -> usize {
        self.inbox.len() + self.outbox.copied()
    }

    pub fn turn(
        &mut self,
        id: ClientId,
        table: &mut Table,
        secret: Option<&Secret>,
        scratch: &mut [u8],
    ) -> Turn {
        for _ in 0..TURN {
            // A client that does not take its replies gets no more. One that has left may have sent
            // requests before it did, and those still count.
            match self.outbox.flush(&*self.stream) {
                Ok(true) => {}
                Ok(false) => return Turn::Blocked(Interest::WRITABLE),
                Err(_) => self.outbox = Outbox::default(),
            }
            if self.inbox.len() - self.served >= self.needs {
                if let Err(why) = self.serve_one(id, table, secret) {
                    _ = self.outbox.flush(&*self.stream);
                    return Turn::Refused(why);
                }
                // The server must tell them before this client, which may be one of them, goes on.
                if !table.woken.is_empty() {
                    return Turn::Unfinished;
                }
                continue;
            }
            if self.served > 0 {
                self.inbox = self.inbox.split_off(std::mem::take(&mut self.served));
            }
            let room = if self.is_admitted() { scratch.len() } else { MAX_GREETING };
            match (&*self.stream).read(&mut scratch[..room]) {
                Ok(0) => return Turn::Closed,
                Ok(read) => self.inbox.extend_from_slice(&scratch[..read]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    return Turn::Blocked(Interest::READABLE);
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(_) => return Turn::Closed,
            }
        }
        Turn::Unfinished
    }

    fn serve_one(&mut self, id: ClientId, table: &mut Table, secret: Option<&Secret>) -> Result<(), String> {
        let (request, len) = match Request::parse(&self.inbox[self.served..]) {
            Ok(parsed) => parsed,
            Err(Unparsed::Needs(needs)) if needs <= MAX_GREETING || self.is_admitted() => {
                self.needs = needs;
                return Ok(());
            }
            Err(Unparsed::Needs(_)) => return Err("a request before the greeting".into()),
            Err(Unparsed::Refused(why)) => return Err(why),
        };
        (self.served, self.needs) = (self.served + len, 1);
        match (&self.stage, request, secret) {
            (Stage::Admitted, request, _) => {
                self.has_worked = true;
                table.apply(id, request, &mut self.outbox)?;
            }
            (Stage::New, Request::Validate, None) => self.stage = Stage::Admitted,
            (Stage::New, Request::Validate, Some(_)) => self.stage = Stage::Validated,
            (Stage::Validated, Request::Ping(nonce), _) => self.outbox.raw(&nonce),
            (Stage::Validated, Request::CompareSet { key: auth::KEY, expected, .. }, _) => {
                let nonce = expected.try_into().map_err(|_| "a malformed nonce")?;
                let challenge = auth::nonce().map_err(|error| error.to_string())?;
                self.outbox.bytes(&challenge);
                self.stage = Stage::Challenged { nonce, challenge };
            }
            (
                Stage::Challenged { nonce, challenge },
                Request::CompareSet { key: auth::KEY, expected, .. },
                Some(secret),
            ) => {
                let (proof, rank) = expected.split_at_checked(32).ok_or("a malformed proof")?;
                if !secret.verify(&[auth::CLIENT, nonce, challenge], proof) {
                    note_refusal(table, rank);
                    self.outbox.bytes(&[]);
                    return Err("a wrong secret".into());
                }
                self.outbox.bytes(&secret.tag(&[auth::SERVER, nonce, challenge]));
                self.stage = Stage::Admitted;
            }
            _ => return Err("a request before the greeting, or without proof of the secret".into()),
        }
        Ok(())
    }
}

fn note_refusal(table: &mut Table, rank: &[u8]) {
    let key = super::raw_key(super::REFUSED_RANKS);
    if rank.len() == 4 && table.value(&key).len() < 4 * MAX_REFUSED_RANKS {
        _ = table.append(&key, rank);
    }
}
