//! What this rank keeps for each peer of its sends and receives.

use std::collections::VecDeque;

use super::operation::Operation;

/// The transfers under way with one peer, by what each waits for. Its queues keep their room.
#[derive(Default)]
pub(super) struct Pair {
    /// The number of the next send to the peer.
    pub sent: u64,
    /// The number of the next send from it.
    pub heard: u64,
    /// Sends, and receives that accept an offer, whose first message has yet to go.
    pub unannounced: VecDeque<Operation>,
    /// In the order of their numbers.
    pub offered: VecDeque<Operation>,
    pub sending: VecDeque<Operation>,
    pub unflushed: Vec<Operation>,
    /// Receives in the carrier's hands, whose answer has yet to leave.
    pub accepted: Vec<Operation>,
    /// In the order accepted, which is the order of their chunks.
    pub receiving: VecDeque<Operation>,
    /// Sends, and receives, that go from buffer to buffer, each in the order accepted.
    pub direct: [VecDeque<Operation>; 2],
    /// Whether a chunk has passed since the last sleep. That is progress for the transfers behind it too.
    pub moved: bool,
}

impl Pair {
    pub fn operations(&mut self) -> impl Iterator<Item = &mut Operation> {
        let queues = self.unannounced.iter_mut().chain(&mut self.sending).chain(&mut self.receiving);
        let queues = queues.chain(self.direct.iter_mut().flatten());
        queues.chain(&mut self.offered).chain(&mut self.unflushed).chain(&mut self.accepted)
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        let Self { unannounced, offered, sending, receiving, direct: [outward, inward], .. } = self;
        [unannounced, offered, sending, receiving, outward, inward].iter().any(|queue| !queue.is_empty())
            || !(self.unflushed.is_empty() && self.accepted.is_empty())
    }

    /// Takes out the send that made the offer `seq`.
    pub fn take_offered(&mut self, seq: u64) -> Option<Operation> {
        self.offered.remove(self.offered.binary_search_by_key(&seq, |send| send.seq).ok()?)
    }
}

/// The pairs by peer, each made at its first use.
pub(super) struct Pairs(Vec<Option<Box<Pair>>>);

impl Pairs {
    pub fn new(ranks: usize) -> Self {
        Self(std::iter::repeat_with(|| None).take(ranks).collect())
    }

    #[inline]
    pub fn with(&mut self, peer: usize) -> &mut Pair {
        self.0[peer].get_or_insert_default()
    }

    #[inline]
    pub fn is_busy(&self, peer: usize) -> bool {
        self.0[peer].as_ref().is_some_and(|pair| pair.is_busy())
    }

    pub fn all(&mut self) -> impl Iterator<Item = &mut Pair> {
        self.0.iter_mut().flatten().map(|pair| &mut **pair)
    }

    /// Drops every transfer.
    pub fn clear(&mut self) {
        self.0.fill_with(|| None);
    }
}
