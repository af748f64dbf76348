//! The links that collectives run on, by channel and peer.

use std::sync::Arc;
use std::time::Duration;

use oxcl_core::{Cause, Result};
use oxcl_trace::Traffic;
use oxcl_transport::{Doorbell, Lane, Link, Links, ShmLink};

use crate::Context;

/// The links of all channels, and which of them still have something to push.
pub(super) struct Channels {
    context: Arc<Context>,
    pub rank: usize,
    doorbell: Arc<Doorbell>,
    links: Vec<Links>,
    /// Shared memory gains nothing from more links, so those peers have one channel.
    on_this_host: Vec<bool>,
    pub unflushed: Vec<(usize, usize)>,
    /// Whether a link was needed that is not open yet.
    pub opening: bool,
    pub traffic: Traffic,
}

impl Channels {
    pub fn new(context: Arc<Context>) -> Result<Self> {
        Ok(Self {
            rank: context.rank(),
            doorbell: context.doorbell()?,
            links: Vec::new(),
            on_this_host: (0..context.peers.size())
                .map(|peer| context.peers.shares_memory_with(peer))
                .collect(),
            unflushed: Vec::new(),
            opening: false,
            traffic: context.traffic(),
            context,
        })
    }

    #[inline]
    pub fn ensure(&mut self, channels: usize) {
        while self.links.len() < channels {
            let lane = Lane::Collective(self.links.len() as u8);
            self.links.push(Links::new(&self.context.peers, lane, self.doorbell.clone()));
        }
    }

    #[inline(always)]
    pub fn get(&mut self, channel: usize, peer: usize) -> Result<Option<&mut dyn Link>, Cause> {
        let channel = if channel > 0 && self.on_this_host[peer] { 0 } else { channel };
        let link = self.links[channel].get(peer).map_err(|error| error.blame(self.rank, peer))?;
        if link.is_none() {
            self.opening = true;
        }
        Ok(link)
    }

    /// The link to `peer`, if it is open and runs over shared memory.
    #[inline(always)]
    pub fn shared(&mut self, peer: usize) -> Option<(&mut ShmLink, &Traffic)> {
        Some((self.links.first_mut()?.shared(peer)?, &self.traffic))
    }

    /// Opens every link that the call needs at once, because each takes a few round trips. True if any is new.
    #[cold]
    pub fn open(&mut self, peers: impl Iterator<Item = usize> + Clone, channels: usize) -> bool {
        self.opening = false;
        let mut news = false;
        for (channel, links) in self.links.iter_mut().enumerate().take(channels) {
            let known = links.known().len();
            links.collect();
            news |= links.known().len() > known;
            let needed = peers.clone().filter(|&peer| channel == 0 || !self.on_this_host[peer]);
            needed.for_each(|peer| links.request(peer));
        }
        news
    }

    #[cold]
    pub fn note_backlog(&mut self, channel: usize, peer: usize) {
        if !self.unflushed.contains(&(channel, peer)) {
            self.unflushed.push((channel, peer));
        }
    }

    /// Pushes on with what the sockets did not take at once. True if one of them has now taken all.
    #[inline(never)]
    pub fn flush_backlog(&mut self) -> Result<bool, Cause> {
        let (before, rank) = (self.unflushed.len(), self.rank);
        for at in (0..before).rev() {
            let (channel, peer) = self.unflushed[at];
            let flushed = self.get(channel, peer)?.map_or(Ok(true), |link| link.flush());
            if flushed.map_err(|error| error.blame(rank, peer))? {
                self.unflushed.swap_remove(at);
            }
        }
        Ok(self.unflushed.len() < before)
    }

    #[inline(never)]
    pub fn sleep(&mut self, nap: Duration) {
        let open = self.links.iter_mut().flat_map(|links| links.open(|_| true));
        self.context.trace.sleeping(|| oxcl_transport::sleep(open, &self.doorbell, nap));
    }

    /// Whether any link to `peer` has opened.
    pub fn knows(&self, peer: usize) -> bool {
        self.links.iter().any(|links| links.known().contains(&peer))
    }
}
