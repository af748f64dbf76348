//! The server's thread: accepts clients, and gives each its turn.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, ErrorKind};
use std::time::Duration;

use mio::{Events, Interest, Poll, Token, Waker};
use oxcl_core::Error;
use oxcl_core::fork::Private;

use super::session::{Session, Turn};
use super::table::{ClientId, Table};
use super::{STARVED, ServerOptions, raw_key};
use crate::net::{self, Listener};
use crate::wire;

const STOP: Token = Token(0);
const ACCEPT: Token = Token(1);
/// How long a connection may go without greeting us, and how long when its place is needed.
const GREETING_TIME: Duration = Duration::from_secs(30);
const GREETING_TIME_WHEN_FULL: Duration = Duration::from_millis(200);
const ACCEPT_RETRY: Duration = Duration::from_millis(50);
const ACCEPTS_PER_TURN: usize = 256;

pub struct Reactor {
    poll: Poll,
    listeners: Vec<Listener>,
    options: ServerOptions,
    table: Table,
    sessions: HashMap<ClientId, Session>,
    /// The clients not yet let in. Ids only grow, so the first is the oldest.
    strangers: BTreeSet<ClientId>,
    ready: BTreeSet<ClientId>,
    last_id: ClientId,
    /// When to accept again without being told to: readiness is reported only once.
    accept_after: Option<Duration>,
    starved: bool,
    has_worked: bool,
    has_explained_secret: bool,
    buffered: usize,
    scratch: Vec<u8>,
}

impl Reactor {
    /// Waking the waker ends [`run`](Self::run).
    pub fn new(mut listeners: Vec<Listener>, options: ServerOptions) -> io::Result<(Self, Waker)> {
        let poll = Poll::new()?;
        let waker = Waker::new(poll.registry(), STOP)?;
        for listener in &mut listeners {
            poll.registry().register(&mut **listener, ACCEPT, Interest::READABLE)?;
        }
        let reactor = Self {
            poll,
            listeners,
            table: Table::new(options.max_bytes),
            options,
            sessions: HashMap::new(),
            strangers: BTreeSet::new(),
            ready: BTreeSet::new(),
            last_id: ACCEPT.0,
            accept_after: None,
            starved: false,
            has_worked: false,
            has_explained_secret: false,
            buffered: 0,
            scratch: vec![0; 256 << 10],
        };
        Ok((reactor, waker))
    }

    pub fn run(mut self) {
        let mut events = Events::with_capacity(1024);
        let mut stopping = false;
        while !stopping && !self.is_deserted() {
            let timeouts = [
                (!self.ready.is_empty()).then_some(Duration::ZERO),
                self.accept_after,
                (!self.strangers.is_empty()).then_some(GREETING_TIME / 4),
            ];
            match self.poll.poll(&mut events, timeouts.into_iter().flatten().min()) {
                Err(error) if error.kind() != ErrorKind::Interrupted => {
                    return oxcl_core::error!("the store's server stops: {error}");
                }
                _ => {}
            }
            for event in &events {
                match event.token() {
                    STOP => stopping = true,
                    ACCEPT => self.accept_after = Some(Duration::ZERO),
                    Token(id) => _ = self.ready.insert(id),
                }
            }
            for id in std::mem::take(&mut self.ready) {
                self.serve(id);
            }
            if self.accept_after.take().is_some() {
                (0..self.listeners.len()).for_each(|listener| self.accept(listener));
            }
            while self.evict_stranger(GREETING_TIME) {}
        }
        // First, so that a client that sees its connection close cannot reach this server again.
        self.listeners.clear();
        for session in self.sessions.values_mut() {
            _ = session.outbox.flush(&*session.stream);
        }
    }

    fn is_deserted(&self) -> bool {
        self.options.until_deserted && self.has_worked && self.sessions.len() == self.strangers.len()
    }

    fn accept(&mut self, listener: usize) {
        for _ in 0..ACCEPTS_PER_TURN {
            match self.listeners[listener].accept() {
                Ok((stream, _)) => {
                    self.recover();
                    self.admit(Session::new(Private::new(stream)));
                }
                Err(error) => match error.kind() {
                    ErrorKind::WouldBlock => return self.recover(),
                    ErrorKind::Interrupted | ErrorKind::ConnectionAborted => {}
                    _ if self.evict_stranger(GREETING_TIME_WHEN_FULL) => {}
                    _ => return self.starve(&error),
                },
            }
        }
        self.accept_after = Some(Duration::ZERO);
    }

    /// The clients stay in the kernel's queue until a descriptor is free.
    fn starve(&mut self, error: &io::Error) {
        self.accept_after = self.accept_after.or(Some(ACCEPT_RETRY));
        if !std::mem::replace(&mut self.starved, true) {
            let why = Error::system("accept a client of the store", error).to_string();
            oxcl_core::warn!("{why}");
            _ = self.table.set(&raw_key(STARVED), why.as_bytes());
        }
    }

    fn recover(&mut self) {
        if std::mem::take(&mut self.starved) {
            self.table.delete(&raw_key(STARVED));
        }
    }

    fn admit(&mut self, mut session: Session) {
        let limit = self.options.max_connections;
        if self.sessions.len() >= limit && !self.evict_stranger(Duration::ZERO) {
            return oxcl_core::warn!("the store refused a client: its limit is {limit} connections");
        }
        self.last_id += 1;
        let (id, interest) = (self.last_id, session.interest);
        _ = net::tune((&*session.stream).into());
        if self.poll.registry().register(&mut *session.stream, Token(id), interest).is_ok() {
            self.sessions.insert(id, session);
            self.strangers.insert(id);
            self.serve(id);
        }
    }

    fn evict_stranger(&mut self, older_than: Duration) -> bool {
        let oldest = self.strangers.first().copied();
        oldest
            .filter(|id| self.sessions[id].opened.elapsed() >= older_than)
            .map(|id| self.close(id))
            .is_some()
    }

    fn serve(&mut self, id: ClientId) {
        let Some(session) = self.sessions.get_mut(&id) else { return };
        let before = session.buffered();
        let mut turn = session.turn(id, &mut self.table, self.options.secret.as_ref(), &mut self.scratch);
        self.buffered = self.buffered - before + session.buffered();
        if self.buffered > self.options.max_bytes && session.buffered() > before.max(wire::MAX_KEY) {
            turn = Turn::Refused(format!("over {} bytes are in transit", self.options.max_bytes));
        }
        self.has_worked |= session.has_worked;
        if session.is_admitted() {
            self.strangers.remove(&id);
        }
        match turn {
            // Never both: Windows reports room to write again after every read that finds nothing.
            Turn::Blocked(interest) => {
                if std::mem::replace(&mut session.interest, interest) != interest
                    && self.poll.registry().reregister(&mut *session.stream, Token(id), interest).is_err()
                {
                    self.close(id);
                }
            }
            Turn::Unfinished => _ = self.ready.insert(id),
            Turn::Closed => self.close(id),
            Turn::Refused(why) => {
                let peer = session.stream.peer_addr().map_or("a client".into(), |peer| peer.to_string());
                if session.is_admitted() {
                    oxcl_core::warn!("the store hung up on {peer}: {why}");
                } else if session.owes_proof() && !std::mem::replace(&mut self.has_explained_secret, true) {
                    // PyTorch says only that it failed to receive. Once, so that no caller can fill the log.
                    oxcl_core::warn!(
                        "the store hung up on {peer}, which gave no proof of the secret (OXCL_SECRET). PyTorch's \
                         client cannot give one: start a PyTorch job that has a secret with torchrun"
                    );
                } else {
                    oxcl_core::debug!("the store hung up on {peer}: {why}");
                }
                self.close(id);
            }
        }
        for id in self.table.woken.drain(..) {
            if let Some(session) = self.sessions.get_mut(&id) {
                session.outbox.raw(&[wire::WAIT_OVER]);
                self.buffered += 1;
                self.ready.insert(id);
            }
        }
    }

    fn close(&mut self, id: ClientId) {
        if let Some(mut session) = self.sessions.remove(&id) {
            self.buffered -= session.buffered();
            _ = self.poll.registry().deregister(&mut *session.stream);
        }
        self.strangers.remove(&id);
        self.table.leave(id);
    }
}
