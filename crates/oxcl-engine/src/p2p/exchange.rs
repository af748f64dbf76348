//! Matches sends with receives, and moves their bytes. One thread at a time drives it.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use oxcl_core::{CallKind, Cause, Protocol, Result, Signature};
use oxcl_trace::dump::Waiting;
use oxcl_trace::{Listing, Traffic};
use oxcl_transport::{Doorbell, Lane, Link, LinkError, Links, Message};

use super::Direction;
use super::direct::Route;
use super::frame::{Frame, Kind};
use super::operation::Operation;
use crate::trace::LISTED_AFTER;
use crate::{Completion, Context, Status};

/// A send of up to this many bytes finishes without waiting for its receive, while the link has room.
pub const EAGER_BYTES: usize = 8 << 10;
/// The most messages that may have arrived with no receive to match them.
pub const MOST_UNMATCHED: usize = 16_384;
/// Messages per link and turn, so that a long transfer holds up neither other peers nor new calls.
const BURST: usize = 8;
/// How long after the news of a rank's end its last messages may still arrive.
const LAST_WORDS: Duration = Duration::from_millis(100);

/// The call that failed, if it was one in particular, and why.
pub(super) type Failure = (Option<Signature>, Cause);

/// The transfers under way with one peer, by what each waits for.
#[derive(Default)]
struct Pair {
    /// Sends, and receives that accept an offer, whose first message has yet to go.
    unannounced: VecDeque<Operation>,
    offered: HashMap<u64, Operation>,
    sending: VecDeque<Operation>,
    unflushed: Vec<Operation>,
    /// Receives in the carrier's hands, whose answer has yet to leave.
    accepted: Vec<Operation>,
    /// In the order accepted, which is the order of their chunks.
    receiving: VecDeque<Operation>,
    /// Sends, and receives, that go from buffer to buffer, each in the order accepted.
    direct: [VecDeque<Operation>; 2],
    /// Whether a chunk has passed since the last sleep. That is progress for the transfers behind it too.
    moved: bool,
}

impl Pair {
    fn operations(&mut self) -> impl Iterator<Item = &mut Operation> {
        let queues = self.unannounced.iter_mut().chain(&mut self.sending).chain(&mut self.receiving);
        let queues = queues.chain(self.direct.iter_mut().flatten());
        queues.chain(self.offered.values_mut()).chain(&mut self.unflushed).chain(&mut self.accepted)
    }
}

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
struct Ledger {
    context: Arc<Context>,
    /// Only the peers with transfers under way.
    pairs: BTreeMap<usize, Pair>,
    /// Per peer, the numbers of the next send to it and from it.
    numbers: HashMap<usize, [u64; 2]>,
    posted: VecDeque<Operation>,
    /// Matched, and in the carrier's hands.
    carried: Vec<Operation>,
    doorbell: Arc<Doorbell>,
    unmatched: VecDeque<Unmatched>,
    finished: Vec<Operation>,
    failure: Option<Failure>,
}

pub(super) struct Exchange {
    links: Links,
    ledger: Ledger,
    turn: Vec<usize>,
    traffic: Traffic,
    /// Whether anything has happened since the transfers were listed for dumps, and when they next will be.
    has_news: bool,
    listing_due: Option<Instant>,
}

fn take_number(number: &mut u64) -> u64 {
    std::mem::replace(number, *number + 1)
}

impl Ledger {
    fn listens_to(&self, peer: usize) -> bool {
        self.pairs.contains_key(&peer)
            || self.posted.iter().any(|receive| receive.wants(peer, receive.transfer.tag))
    }

    fn take_receive(&mut self, peer: usize, tag: u32) -> Option<Operation> {
        self.posted.remove(self.posted.iter().position(|receive| receive.wants(peer, tag))?)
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
            return self.pairs.entry(peer).or_default().unannounced.push_back(receive);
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
                self.pair_up(receive, peer, frame, |into| into.store(Message::new([0; 3], &bytes)).map(drop))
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
        let content = match eager.then(|| send.unsent(EAGER_BYTES).map(<[u8]>::to_vec)) {
            Some(Ok(copy)) => {
                send.advance(copy.len());
                self.finished.push(send);
                Content::Whole(copy)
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
                let pair = self.pairs.get_mut(&peer).ok_or(malformed.clone())?;
                let mut send = pair.offered.remove(&frame.seq).ok_or(malformed)?;
                send.carrier.take_if(|_| !frame.carried);
                send.hand_over(&self.doorbell);
                let queue =
                    if send.go_direct(frame.direct) { &mut pair.direct[0] } else { &mut pair.sending };
                if frame.carried { self.carried.push(send) } else { queue.push_back(send) }
            }
            Kind::Chunk => {
                let Pair { receiving, moved, .. } = self.pairs.get_mut(&peer).ok_or(malformed.clone())?;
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
                let in_order = frame.seq == take_number(&mut self.numbers.entry(peer).or_default()[1]);
                if !in_order
                    || whole != (bytes <= EAGER_BYTES as u64)
                    || whole && bytes != message.bytes() as u64
                {
                    return Err(malformed);
                }
                if let Some(receive) = self.take_receive(peer, frame.tag) {
                    self.pair_up(receive, peer, frame, |into| into.store(message).map(drop));
                } else if self.unmatched.len() < MOST_UNMATCHED {
                    let content = if whole { Content::Whole(message.to_vec()) } else { Content::Offered };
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

    fn push(&mut self, peer: usize, link: &mut dyn Link) -> Result<bool, LinkError> {
        let Some(pair) = self.pairs.get_mut(&peer) else { return link.flush().map(|_| false) };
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
                Kind::Offer => _ = pair.offered.insert(next.seq, next),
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
        self.context.bytes_sent.fetch_add(sent as u64, Relaxed);
        if link.flush()? {
            self.finished.append(&mut pair.unflushed);
            self.carried.append(&mut pair.accepted);
        }
        if pair.operations().next().is_none() {
            self.pairs.remove(&peer);
        }
        Ok(progress)
    }

    /// Reads only while something is wanted of `peer`, so that a sender who runs ahead is held back.
    fn pull(&mut self, peer: usize, link: &mut dyn Link) -> Result<bool, LinkError> {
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

    fn operations(&mut self) -> impl Iterator<Item = &mut Operation> {
        let own = self.unmatched.iter_mut().filter_map(|unmatched| match &mut unmatched.content {
            Content::Own(send) => Some(&mut **send),
            _ => None,
        });
        let paired = self.pairs.values_mut().flat_map(Pair::operations);
        paired.chain(&mut self.posted).chain(&mut self.carried).chain(own)
    }
}

impl Exchange {
    pub fn new(context: Arc<Context>, doorbell: Arc<Doorbell>) -> Self {
        let links = Links::new(&context.peers, Lane::PointToPoint, doorbell.clone());
        let (pairs, numbers, posted, carried, unmatched, finished, failure) = Default::default();
        let ledger =
            Ledger { context, pairs, numbers, posted, carried, doorbell, unmatched, finished, failure };
        Self {
            traffic: ledger.context.traffic(),
            links,
            ledger,
            turn: Vec::new(),
            has_news: false,
            listing_due: None,
        }
    }

    pub fn admit(&mut self, mut operation: Operation) {
        self.has_news = true;
        let ledger = &mut self.ledger;
        let peer = operation.peer().filter(|&peer| peer != ledger.context.rank());
        peer.into_iter().for_each(|peer| self.links.request(peer));
        match operation.transfer.direction {
            Direction::To(to) => {
                operation.seq = take_number(&mut ledger.numbers.entry(to).or_default()[0]);
                match peer {
                    Some(peer) => ledger.pairs.entry(peer).or_default().unannounced.push_back(operation),
                    None => ledger.send_to_self(operation),
                }
            }
            Direction::From(_) => {
                let found =
                    ledger.unmatched.iter().position(|sent| operation.wants(sent.peer, sent.frame.tag));
                match found.and_then(|at| ledger.unmatched.remove(at)) {
                    Some(unmatched) => ledger.claim(operation, unmatched),
                    None => ledger.posted.push_back(operation),
                }
            }
        }
    }

    /// Does what can be done without waiting. True if that was anything.
    pub fn advance(&mut self) -> Result<bool, Failure> {
        let Self { links, ledger, turn, has_news, .. } = self;
        ledger.context.health.check().map_err(|cause| (None, cause))?;
        links.collect();
        turn.clear();
        turn.extend(links.known().iter().filter(|&&peer| ledger.listens_to(peer)));
        let mut progress = false;
        for &peer in &*turn {
            let outcome = links.get(peer).and_then(|link| match link {
                Some(link) => Ok(ledger.push(peer, link)? | ledger.pull(peer, link)?),
                None => Ok(false),
            });
            let Err(error) = outcome.map(|moved| progress |= moved) else { continue };
            let call = ledger.operations().find(|operation| operation.peer() == Some(peer));
            match call.map(|operation| operation.signature()) {
                // A rank that has left is no fault while only a receive from any rank could want it.
                None if matches!(error, LinkError::Closed | LinkError::Retired) => links.close(peer, error),
                call => return Err((call, error.blame(ledger.context.rank(), peer))),
            }
        }
        ledger.finished.extend(ledger.carried.extract_if(.., |operation| operation.was_carried()));
        *has_news |= progress;
        ledger.failure.take().map_or(Ok(progress || !ledger.finished.is_empty()), Err)
    }

    /// Sleeps for at most `nap`, or fails if a transfer has waited too long.
    pub fn sleep(&mut self, doorbell: &Doorbell, mut nap: Duration) -> Result<(), Failure> {
        let context = self.ledger.context.clone();
        let (now, rank, size) = (Instant::now(), context.rank(), context.peers.size());
        for pair in self.ledger.pairs.values_mut() {
            if std::mem::take(&mut pair.moved) {
                pair.operations().for_each(|operation| operation.stalled = None);
            }
        }
        for operation in self.ledger.operations() {
            let waited = operation.transfer.patience.timeout;
            let Some(left) = waited.checked_sub(now - *operation.stalled.get_or_insert(now)) else {
                let everyone = || (0..size).filter(|&other| other != rank || size == 1).collect();
                let ranks = operation.peer().map_or_else(everyone, |peer| vec![peer]);
                return Err((Some(operation.signature()), Cause::Late { ranks, waited }));
            };
            nap = nap.min(left);
            // No link's end tells a receive from any rank that it waits in vain.
            if operation.peer().is_none() {
                let stalled = waited - left >= LAST_WORDS;
                if let Some(cause) = context.health.loss(LAST_WORDS).filter(|_| stalled) {
                    return Err((Some(operation.signature()), cause));
                }
                nap = nap.min(LAST_WORDS);
            }
        }
        if self.has_news {
            match self.listing_due.get_or_insert(now + LISTED_AFTER).checked_duration_since(now) {
                Some(left) => nap = nap.min(left),
                None => self.list(),
            }
        }
        let open = self.links.open(|peer| self.ledger.listens_to(peer));
        context.trace.sleeping(|| oxcl_transport::sleep(open, doorbell, nap));
        Ok(())
    }

    /// Shows dumps what each transfer waits for.
    #[cold]
    fn list(&mut self) {
        (self.has_news, self.listing_due) = (false, None);
        let (context, linked) = (&self.ledger.context.clone(), self.links.known());
        for operation in self.ledger.operations() {
            let waiting = match operation.peer() {
                Some(peer) if peer == context.rank() => Waiting::Peer,
                Some(peer) if !linked.contains(&peer) => Waiting::Link,
                _ if operation.is_send() => Waiting::Room,
                _ => Waiting::Data,
            };
            operation.list(context, waiting);
        }
        let offered = self.ledger.pairs.values_mut().flat_map(|pair| pair.offered.values_mut());
        offered.chain(&mut self.ledger.posted).for_each(|unmatched| unmatched.list(context, Waiting::Peer));
    }

    /// Hands over the outcome of each transfer that has finished.
    pub fn deliver(&mut self, mut settle: impl FnMut(&Completion, Result<Status>)) {
        let Ledger { context, finished, .. } = &mut self.ledger;
        for mut operation in finished.drain(..) {
            operation.conclude(context, &self.traffic);
            settle(&operation.done, Ok(Status { source: operation.peer().filter(|_| !operation.is_send()) }));
        }
    }

    /// Fails the communicator, and hands its error to each transfer that has not finished.
    #[cold]
    pub fn fail_all(&mut self, (call, cause): Failure, mut settle: impl FnMut(&Completion, Result<Status>)) {
        self.list();
        let ledger = &mut self.ledger;
        ledger.operations().filter_map(|operation| operation.watch.listing.take()).for_each(Listing::keep);
        let failed: Vec<_> =
            ledger.operations().map(|operation| (operation.signature(), operation.done.clone())).collect();
        let error = ledger.context.health.fail(call.or(failed.first().map(|first| first.0)), cause);
        ledger.pairs.clear();
        ledger.posted.clear();
        ledger.carried.clear();
        ledger.unmatched.clear();
        failed.into_iter().for_each(|(_, done)| settle(&done, Err(error.clone())));
    }
}
