//! Gives each link its turn, keeps the transfers' deadlines, and ends them. One thread at a time drives it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use oxcl_core::{Cause, Result};
use oxcl_trace::dump::Waiting;
use oxcl_trace::{Listing, Traffic};
use oxcl_transport::{Doorbell, Lane, LinkError, Links};

use super::ledger::{Failure, Ledger};
use super::operation::Operation;
use crate::trace::LISTED_AFTER;
use crate::{Completion, Context, Status};

/// How long after the news of a rank's end its last messages may still arrive.
const LAST_WORDS: Duration = Duration::from_millis(100);
/// Turns between two looks for new links, which take a lock. A new link ends a sleep, so a look follows each.
const LOOK_EVERY: u32 = 64;

pub(super) struct Exchange {
    pub links: Links,
    pub ledger: Ledger,
    pub traffic: Traffic,
    /// The turns since the last sleep.
    turns: u32,
    /// Whether anything has happened since the transfers were listed for dumps, and when they next will be.
    has_news: bool,
    listing_due: Option<Instant>,
}

impl Exchange {
    pub fn new(context: Arc<Context>, doorbell: Arc<Doorbell>) -> Self {
        Self {
            links: Links::new(&context.peers, Lane::PointToPoint, doorbell.clone()),
            traffic: context.traffic(),
            ledger: Ledger::new(context, doorbell),
            turns: 0,
            has_news: false,
            listing_due: None,
        }
    }

    pub fn admit(&mut self, operation: Operation) {
        self.has_news = true;
        let peer = operation.peer().filter(|&peer| peer != self.ledger.context.rank());
        peer.into_iter().for_each(|peer| self.links.request(peer));
        self.ledger.admit(operation);
    }

    /// Does what can be done without waiting. True if that was anything.
    pub fn advance(&mut self) -> Result<bool, Failure> {
        let Self { links, ledger, turns, has_news, .. } = self;
        ledger.context.health.check().map_err(|cause| (None, cause))?;
        if *turns % LOOK_EVERY == 0 {
            links.collect();
        }
        *turns = turns.wrapping_add(1);
        let mut progress = false;
        for at in 0..links.known().len() {
            let peer = links.known()[at];
            if !ledger.listens_to(peer) {
                continue;
            }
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
        if !ledger.carried.is_empty() {
            ledger.finished.extend(ledger.carried.extract_if(.., |operation| operation.was_carried()));
        }
        *has_news |= progress;
        ledger.failure.take().map_or(Ok(progress || !ledger.finished.is_empty()), Err)
    }

    /// Sleeps for at most `nap`, or fails if a transfer has waited too long.
    pub fn sleep(&mut self, doorbell: &Doorbell, mut nap: Duration) -> Result<(), Failure> {
        let context = self.ledger.context.clone();
        let (now, rank, size) = (Instant::now(), context.rank(), context.peers.size());
        for pair in self.ledger.pairs.all() {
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
        self.turns = 0;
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
        let offered = self.ledger.pairs.all().flat_map(|pair| &mut pair.offered);
        offered.chain(&mut self.ledger.posted).for_each(|unmatched| unmatched.list(context, Waiting::Peer));
    }

    /// Hands over the outcome of each transfer that has finished.
    pub fn deliver(&mut self, mut settle: impl FnMut(&Completion, Result<Status>)) {
        let Ledger { context, finished, .. } = &mut self.ledger;
        for mut operation in finished.drain(..) {
            operation.conclude(context, &self.traffic);
            settle(&operation.done, Ok(operation.transfer.status()));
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
        ledger.clear();
        failed.into_iter().for_each(|(_, done)| settle(&done, Err(error.clone())));
    }
}
