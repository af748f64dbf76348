//! Matches sends with receives, and moves their bytes over one link at a time.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use oxcl_core::{CallKind, Cause, Protocol, Result, Signature};
use oxcl_transport::{Doorbell, Link, LinkError, Message};

use super::direct::Route;
use super::frame::{Frame, Kind};
use super::operation::Operation;
use super::pair::{Pair, Pairs};
use super::{Direction, Transfer};
use crate::Context;

/// A send of up to this many bytes finishes without waiting for its receive, while the link has room.
pub const EAGER_BYTES: usize = 8 << 10;
/// The most messages that may have arrived with no receive to match them.
pub const MOST_UNMATCHED: usize = 16_384;
/// Messages per link and turn, so that a long transfer holds up neither other peers nor new calls.
const BURST: usize = 8;
/// How many copies of early messages are kept for their memory.
const SPARE_COPIES: usize = 256;

/// The call that failed, if it was one in particular, and why.
pub(super) type Failure = (Option<Signature>, Cause);

enum Content {
    Whole(Vec<u8>),
    Offered,
    /// A large send from this rank to itself.
    Own(Box<Operation>),
}

struct Unmatched {
    peer: usize,
    frame: Frame,
    content: Content,
}

/// Everything but the links, so that it can change while a message is borrowed from one.
pub(super) struct Ledger {
    pub context: Arc<Context>,
    pub pairs: Pairs,
    pub posted: VecDeque<Operation>,
    /// Matched, and in the carrier's hands.
    pub carried: Vec<Operation>,
    doorbell: Arc<Doorbell>,
    unmatched: VecDeque<Unmatched>,
    spare_copies: Vec<Vec<u8>>,
    pub finished: Vec<Operation>,
    pub failure: Option<Failure>,
}

fn take_number(number: &mut u64) -> u64 {
    std::mem::replace(number, *number + 1)
}

impl Ledger {
    pub fn new(context: Arc<Context>, doorbell: Arc<Doorbell>) -> Self {
        let (posted, carried, unmatched, spare_copies, finished, failure) = Default::default();
        let pairs = Pairs::new(context.peers.size());
        Self { context, pairs, posted, carried, doorbell, unmatched, spare_copies, finished, failure }
    }

    pub fn admit(&mut self, mut operation: Operation) {
        match operation.transfer.direction {
            Direction::To(peer) => {
                let pair = self.pairs.with(peer);
                operation.seq = take_number(&mut pair.sent);
                match peer == self.context.rank() {
                    true => self.send_to_self(operation),
                    false => pair.unannounced.push_back(operation),
                }
            }
            Direction::From(_) => {
                match self.find_early(&operation.transfer).and_then(|at| self.unmatched.remove(at)) {
                    Some(unmatched) => self.claim(operation, unmatched),
                    None => self.posted.push_back(operation),
                }
            }
        }
    }

    /// The oldest unmatched message that `receive` wants.
    #[inline]
    pub fn find_early(&self, receive: &Transfer) -> Option<usize> {
        self.unmatched.iter().position(|sent| receive.wants(sent.peer, sent.frame.tag))
    }

    /// A copy of a small message, in the memory of an earlier one.
    fn keep(&mut self, message: Message<'_>) -> Content {
        let mut copy = self.spare_copies.pop().unwrap_or_default();
        copy.resize(message.bytes(), 0);
        // SAFETY: the payload is readable while `message` lives, and `copy` is a private buffer of its length.
        unsafe { message.as_ptr().copy_to_nonoverlapping(copy.as_mut_ptr(), copy.len()) };
        Content::Whole(copy)
    }

    pub fn listens_to(&self, peer: usize) -> bool {
        self.pairs.is_busy(peer)
            || self.posted.iter().any(|receive| receive.transfer.wants(peer, receive.transfer.tag))
    }

    fn take_receive(&mut self, peer: usize, tag: u32) -> Option<Operation> {
        self.posted.remove(self.posted.iter().position(|receive| receive.transfer.wants(peer, tag))?)
    }

    /// Joins a receive with the send that `frame` announces. `store` fills it, unless that is an offer.
    fn pair_up(
        &mut self,
        mut receive: Operation,
        peer: usize,
        frame: Frame,
        store: impl FnOnce(&mut Operation) -> Result<()>,
    ) {
        let rank = self.context.rank();
        (receive.transfer.direction, receive.seq) = (Direction::From(Some(peer)), frame.seq);
        if frame.carried {
            receive.seek_carrier(&self.context);
        }
        let ours = Frame { carried: frame.carried, direct: frame.direct, ..receive.frame(frame.kind) };
        let cause = if ours != frame {
            let mut send = Signature::new(CallKind::Send, frame.dtype, frame.count);
            (send.seq, send.root) = (frame.seq, rank as u32);
            Cause::mismatch([(peer, send), (rank, receive.signature())])
        } else if frame.kind == Kind::Offer {
            receive.route = if frame.direct { Route::Undecided } else { Route::Chunks };
            return self.pairs.with(peer).unannounced.push_back(receive);
        } else if let Err(error) = store(&mut receive) {
            Cause::broken(rank, error)
        } else {
            return self.finished.push(receive);
        };
        self.failure.get_or_insert((Some(receive.signature()), cause));
        self.posted.push_back(receive);
    }

    fn claim(&mut self, receive: Operation, Unmatched { peer, frame, content }: Unmatched) {
        match content {
            Content::Whole(bytes) => {
                self.pair_up(receive, peer, frame, |into| into.store(Message::new([0; 3], &bytes)).map(drop));
                if self.spare_copies.len() < SPARE_COPIES {
                    self.spare_copies.push(bytes);
                }
            }
            Content::Offered => self.pair_up(receive, peer, frame, |_| Ok(())),
            Content::Own(mut send) => {
                self.pair_up(receive, peer, frame, |into| into.store_own(&mut send));
                match send.left() {
                    0 => self.finished.push(*send),
                    // It fails along with its receive.
                    _ => self.unmatched.push_back(Unmatched { peer, frame, content: Content::Own(send) }),
                }
            }
        }
    }

    fn send_to_self(&mut self, mut send: Operation) {
        let (peer, frame) = (self.context.rank(), send.frame(Kind::Whole));
        if let Some(receive) = self.take_receive(peer, frame.tag) {
            return self.claim(receive, Unmatched { peer, frame, content: Content::Own(send.into()) });
        }
        let eager = send.left() <= EAGER_BYTES && self.unmatched.len() < MOST_UNMATCHED;
        let content = match eager
            .then(|| send.unsent(EAGER_BYTES).map(|bytes| self.keep(Message::new([0; 3], bytes))))
        {
            Some(Ok(copy)) => {
                send.advance(send.left());
                self.finished.push(send);
                copy
            }
            Some(Err(error)) => {
                self.failure.get_or_insert((Some(send.signature()), Cause::broken(peer, error)));
                Content::Own(send.into())
            }
            None => Content::Own(send.into()),
        };
        self.unmatched.push_back(Unmatched { peer, frame, content });
    }

    fn receive(&mut self, peer: usize, message: Message<'_>) -> Result<(), LinkError> {
        let malformed = LinkError::Malformed("a message that fits no send");
        let frame = Frame::decode(message.header).ok_or(malformed.clone())?;
        match frame.kind {
            Kind::Accept => {
                let pair = self.pairs.with(peer);
                let mut send = pair.take_offered(frame.seq).ok_or(malformed)?;
                send.carrier.take_if(|_| !frame.carried);
                send.hand_over(&self.doorbell);
                let queue =
                    if send.go_direct(frame.direct) { &mut pair.direct[0] } else { &mut pair.sending };
                if frame.carried { self.carried.push(send) } else { queue.push_back(send) }
            }
            Kind::Chunk => {
                let Pair { receiving, moved, .. } = self.pairs.with(peer);
                *moved = true;
                let receive = receiving.front_mut().filter(|receive| receive.seq == frame.seq);
                if !receive.map_or(Ok(false), |receive| receive.store(message))? {
                    return Err(malformed);
                }
                self.finished.extend(receiving.pop_front_if(|receive| receive.left() == 0));
            }
            Kind::Whole | Kind::Offer => {
                let whole = frame.kind == Kind::Whole;
                let bytes = frame.count.saturating_mul(frame.dtype.size() as u64);
                let in_order = frame.seq == take_number(&mut self.pairs.with(peer).heard);
                if !in_order
                    || whole != (bytes <= EAGER_BYTES as u64)
                    || whole && bytes != message.bytes() as u64
                {
                    return Err(malformed);
                }
                if let Some(receive) = self.take_receive(peer, frame.tag) {
                    self.pair_up(receive, peer, frame, |into| into.store(message).map(drop));
                } else if self.unmatched.len() < MOST_UNMATCHED {
                    let content = if whole { self.keep(message) } else { Content::Offered };
                    self.unmatched.push_back(Unmatched { peer, frame, content });
                } else {
                    let message =
                        format!("{MOST_UNMATCHED} messages, the limit, have arrived that no receive matches");
                    return Err(oxcl_core::Error::System { message }.into());
                }
            }
        }
        Ok(())
    }

    pub fn push(&mut self, peer: usize, link: &mut dyn Link) -> Result<bool, LinkError> {
        let pair = self.pairs.with(peer);
        if !pair.is_busy() {
            return link.flush().map(|_| false);
        }
        let (mut progress, mut sent) = (false, 0);
        while let Some(mut next) = pair.unannounced.pop_front() {
            let kind = match next.is_send() {
                true if next.left() <= EAGER_BYTES => Kind::Whole,
                true => Kind::Offer,
                false => Kind::Accept,
            };
            if kind == Kind::Offer {
                next.seek_carrier(&self.context);
            }
            let len = if kind == Kind::Whole { next.left() } else { 0 };
            let routed = if kind == Kind::Whole { Ok(true) } else { next.choose_route(link) };
            let header = next.frame(kind).encode();
            let taken = routed
                .and_then(|routed| Ok(routed && link.try_send(header, next.unsent(len)?, Protocol::Simple)?));
            if !matches!(taken, Ok(true)) {
                pair.unannounced.push_front(next);
                taken?;
                break;
            }
            next.advance(len);
            (progress, sent, next.stalled) = (true, sent + len, None);
            match kind {
                Kind::Offer => pair.offered.push_back(next),
                Kind::Accept if next.carrier.is_some() => {
                    next.hand_over(&self.doorbell);
                    pair.accepted.push(next);
                }
                Kind::Accept if next.go_direct(true) => pair.direct[1].push_back(next),
                Kind::Accept => pair.receiving.push_back(next),
                _ => pair.unflushed.push(next),
            }
        }
        for _ in 0..BURST {
            let Some(send) = pair.sending.front_mut() else { break };
            let header = send.frame(Kind::Chunk).encode();
            let chunk = send.unsent(self.context.peers.max_payload())?;
            if !link.try_send(header, chunk, Protocol::Simple)? {
                break;
            }
            let len = chunk.len();
            send.advance(len);
            (progress, pair.moved, sent) = (true, true, sent + len);
            pair.unflushed.extend(pair.sending.pop_front_if(|send| send.left() == 0));
        }
        for queue in &mut pair.direct {
            while let Some(oldest) = queue.front_mut()
                && let passed @ 1.. = oldest.advance_direct()?
            {
                (progress, pair.moved, sent) = (true, true, sent + if oldest.is_send() { passed } else { 0 });
                self.finished.extend(queue.pop_front_if(|oldest| oldest.left() == 0));
            }
        }
        if sent > 0 {
            self.context.bytes_sent.fetch_add(sent as u64, Relaxed);
        }
        if link.flush()? {
            self.finished.append(&mut pair.unflushed);
            self.carried.append(&mut pair.accepted);
        }
        Ok(progress)
    }

    /// Reads only while something is wanted of `peer`, so that a sender who runs ahead is held back.
    pub fn pull(&mut self, peer: usize, link: &mut dyn Link) -> Result<bool, LinkError> {
        let mut read = 0;
        while read < BURST && self.listens_to(peer) {
            let Some(message) = link.peek()? else { break };
            self.receive(peer, message)?;
            link.release();
            read += 1;
            // The pair may now be idle, and its peer free to leave.
            self.push(peer, link)?;
        }
        Ok(read > 0)
    }

    pub fn operations(&mut self) -> impl Iterator<Item = &mut Operation> {
        let own = self.unmatched.iter_mut().filter_map(|unmatched| match &mut unmatched.content {
            Content::Own(send) => Some(&mut **send),
            _ => None,
        });
        let paired = self.pairs.all().flat_map(Pair::operations);
        paired.chain(&mut self.posted).chain(&mut self.carried).chain(own)
    }

    /// Drops every transfer that has not finished, and every early message.
    pub fn clear(&mut self) {
        self.pairs.clear();
        self.posted.clear();
        self.carried.clear();
        self.unmatched.clear();
    }
}
