//! The thread that serves this rank's part to the ranks that cannot map it, whatever the program is doing.
//!
//! It trusts nothing in a frame, and its memory is one piece of a get, however large the calls are.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::time::Duration;

use oxcl_core::{Protocol, settings};
use oxcl_transport::{Connection, Link, LinkError, Message};

use super::frame::Frame;
use super::line::{Lines, say_goodbye};
use super::{Shared, Signal};
use crate::wait::{Patience, Waiter};

/// Messages per link and turn, so that one long transfer does not hold up the other ranks.
const BURST: usize = 8;

/// What an origin is owed. Its link is not read meanwhile.
#[derive(Clone, Copy)]
enum Debt {
    Data { offset: usize, bytes: usize },
    Flush,
}

struct Origin {
    rank: usize,
    link: Box<dyn Link>,
    debt: Option<Debt>,
}

struct Server<'a> {
    shared: &'a Shared,
    /// How long a copy to or from the GPU may take.
    timeout: Duration,
    /// A link takes a slice, which the part's own bytes must never be.
    piece: Vec<u8>,
}

impl Server<'_> {
    fn check_range(&self, offset: usize, bytes: usize) -> Result<(), LinkError> {
        match offset.checked_add(bytes).is_some_and(|end| end <= self.shared.peers[self.shared.rank].bytes) {
            true => Ok(()),
            false => Err(LinkError::Malformed("a put or get that lies outside its window")),
        }
    }

    fn obey(&self, origin: usize, message: Message<'_>) -> Result<Option<Debt>, LinkError> {
        let (shared, own) = (self.shared, self.shared.own());
        match Frame::decode(message.header) {
            Some(Frame::Put { offset }) => {
                self.check_range(offset, message.bytes())?;
                // SAFETY: the range was just checked.
                unsafe { own.store(&shared.context, offset, message, self.timeout) }?;
            }
            Some(Frame::Signal(Signal::Count)) => {
                own.signals.count(origin).fetch_add(1, Release);
                own.signals.wake();
            }
            Some(Frame::Signal(Signal::Store { slot, value })) => {
                if slot >= shared.peers[shared.rank].slots {
                    return Err(LinkError::Malformed("a signal for a slot that its window lacks"));
                }
                own.signals.slot(slot).store(value, Release);
                own.signals.wake();
            }
            Some(Frame::Get { offset, bytes }) => {
                self.check_range(offset, bytes)?;
                shared.context.bytes_sent.fetch_add(bytes as u64, Relaxed);
                return Ok((bytes > 0).then_some(Debt::Data { offset, bytes }));
            }
            Some(Frame::Flush) => return Ok(Some(Debt::Flush)),
            Some(Frame::Goodbye) => return Err(LinkError::Retired),
            Some(Frame::Data) | None => {
                return Err(LinkError::Malformed("a message that is no call on a window"));
            }
        }
        Ok(None)
    }

    /// Sends the next part of what is owed. False if the link has no room.
    fn pay(&mut self, origin: &mut Origin, debt: Debt) -> Result<bool, LinkError> {
        let Debt::Data { offset, bytes } = debt else {
            let sent = origin.link.try_send(Frame::Flush.encode(), &[], Protocol::Simple)?;
            origin.debt = origin.debt.filter(|_| !sent);
            return Ok(sent);
        };
        let (shared, len) = (self.shared, bytes.min(self.shared.lines.max_payload));
        if self.piece.len() < len {
            self.piece.resize(len, 0);
        }
        // SAFETY: the get's range was checked, and the piece is long enough.
        unsafe { shared.own().load(&shared.context, offset, self.piece.as_mut_ptr(), len, self.timeout) }?;
        let sent = origin.link.try_send(Frame::Data.encode(), &self.piece[..len], Protocol::LowLatency)?;
        if sent {
            origin.debt = (len < bytes).then_some(Debt::Data { offset: offset + len, bytes: bytes - len });
        }
        Ok(sent)
    }

    /// Does what can be done for one origin without waiting. True if that was anything.
    fn serve(&mut self, origin: &mut Origin) -> Result<bool, LinkError> {
        for turn in 0..BURST {
            let moved = match origin.debt {
                Some(debt) => self.pay(origin, debt)?,
                None => match origin.link.peek()? {
                    Some(message) => {
                        origin.debt = self.obey(origin.rank, message)?;
                        origin.link.release();
                        true
                    }
                    None => false,
                },
            };
            origin.link.flush()?;
            if !moved {
                return Ok(turn > 0);
            }
        }
        Ok(true)
    }

    /// A link's end is no fault until a wait needs that rank. Anything else is.
    fn lose(&self, rank: usize, error: LinkError) {
        let is_fault = matches!(error, LinkError::Malformed(_) | LinkError::Local(_));
        let cause = self.shared.blame(rank, error);
        match is_fault {
            true => self.shared.context.health.report(None, cause),
            false => _ = self.shared.peers[rank].ended.set(cause),
        }
        self.shared.own().signals.wake();
    }

    fn take_in(&self, origins: &mut Vec<Origin>) {
        let shared = self.shared;
        for (lane, port) in shared.lines.ports.iter().enumerate() {
            for (rank, outcome) in port.arrivals() {
                match outcome.map(Connection::into_link) {
                    outcome if lane == Lines::lane(shared.rank, rank) => {
                        shared.peers[rank].line.give(outcome)
                    }
                    Ok(link) => origins.push(Origin { rank, link, debt: None }),
                    Err(error) => self.lose(rank, error),
                }
            }
        }
    }
}

pub(super) fn run(shared: Arc<Shared>) {
    let (context, doorbell) = (&*shared.context, &*shared.lines.doorbell);
    let mut server =
        Server { shared: &shared, timeout: context.config.get(&settings::TIMEOUT), piece: Vec::new() };
    let patience = Patience { timeout: Duration::MAX, interrupt: None, background: true };
    let (mut waiter, mut origins) = (Waiter::new(context, &patience, shared.crowded), Vec::new());
    let mut look_for_links = true;
    while !shared.stopping.load(SeqCst) {
        if context.health.has_failed() {
            // The links stay open, so that nobody takes this for a death.
            oxcl_transport::sleep(std::iter::empty(), doorbell, Duration::MAX);
            continue;
        }
        if look_for_links {
            server.take_in(&mut origins);
        }
        let mut progress = false;
        origins.retain_mut(|origin| {
            let outcome = server.serve(origin).map(|moved| progress |= moved);
            outcome.map_err(|error| server.lose(origin.rank, error)).is_ok() || context.health.has_failed()
        });
        look_for_links = progress;
        if progress {
            waiter.reset();
            continue;
        }
        // A get whose link is full would copy its piece again at every try.
        if origins.iter().any(|origin| origin.debt.is_some()) {
            waiter.stop_spinning();
        }
        if let Ok(Some(nap)) = waiter.pause(Vec::new) {
            oxcl_transport::sleep(origins.iter_mut().map(|origin| &mut origin.link), doorbell, nap);
            look_for_links = true;
        }
    }
    origins.into_iter().for_each(|origin| say_goodbye(origin.link));
}
