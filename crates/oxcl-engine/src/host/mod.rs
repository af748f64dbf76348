//! Runs schedules on host memory, over links, on the thread that calls.

#![allow(unsafe_code)]

mod pass;
mod tiling;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use oxcl_core::{Cause, Error, Result, reduce};
use oxcl_transport::{Doorbell, Lane, Link, Links};

use self::pass::Pass;
use self::tiling::Tiling;
use crate::wait::Waiter;
use crate::{Context, Work};

/// The most sockets per peer that a call uses.
pub const MOST_CHANNELS: usize = 8;

/// The links of all channels, and which of them still have something to push.
struct Channels {
    context: Arc<Context>,
    doorbell: Arc<Doorbell>,
    links: Vec<Links>,
    /// Shared memory gains nothing from more links, so those peers have one channel.
    on_this_host: Vec<bool>,
    unflushed: Vec<(usize, usize)>,
    /// Whether a link was needed that is not open yet.
    opening: bool,
}

impl Channels {
    fn ensure(&mut self, channels: usize) {
        while self.links.len() < channels {
            let lane = Lane::Collective(self.links.len() as u8);
            self.links.push(Links::new(&self.context.peers, lane, self.doorbell.clone()));
        }
    }

    #[inline]
    fn get(&mut self, channel: usize, peer: usize) -> Result<Option<&mut dyn Link>, Cause> {
        let channel = if channel > 0 && self.on_this_host[peer] { 0 } else { channel };
        let link = self.links[channel].get(peer).map_err(|error| error.blame(self.context.rank(), peer))?;
        self.opening |= link.is_none();
        Ok(link)
    }

    /// Opens every link that the call needs at once, because each takes a few round trips.
    #[cold]
    fn open(&mut self, peers: &[usize], channels: usize) -> bool {
        self.opening = false;
        let mut news = false;
        for (channel, links) in self.links.iter_mut().enumerate().take(channels) {
            let known = links.known().len();
            links.collect();
            news |= links.known().len() > known;
            let needed = peers.iter().filter(|&&peer| channel == 0 || !self.on_this_host[peer]);
            needed.for_each(|&peer| links.request(peer));
        }
        news
    }

    #[inline]
    fn flush(&mut self, channel: usize, peer: usize) -> Result<(), Cause> {
        let Some(link) = self.get(channel, peer)? else { return Ok(()) };
        match link.flush() {
            Ok(true) => {}
            Ok(false) if self.unflushed.contains(&(channel, peer)) => {}
            Ok(false) => self.unflushed.push((channel, peer)),
            Err(error) => return Err(error.blame(self.context.rank(), peer)),
        }
        Ok(())
    }

    /// Pushes on with what the sockets did not take at once. True if one of them has now taken all.
    #[inline]
    fn flush_backlog(&mut self) -> Result<bool, Cause> {
        let before = self.unflushed.len();
        for at in (0..before).rev() {
            let (channel, peer) = self.unflushed.swap_remove(at);
            self.flush(channel, peer)?;
        }
        Ok(self.unflushed.len() < before)
    }
}

/// Memory that calls reuse, so that a call allocates nothing once it is warm.
#[derive(Default)]
struct Workspace {
    scratch: Vec<u64>,
    /// For each peer of the round being sent, how many of its sends have gone.
    sent: Vec<usize>,
    operands: Vec<reduce::Input>,
}

// SAFETY: the pointers in `operands` are used only within the step that stores them.
unsafe impl Send for Workspace {}

impl Workspace {
    fn reserve(&mut self, bytes: usize) -> Result<()> {
        let missing = bytes.div_ceil(8).saturating_sub(self.scratch.len());
        if missing > 0 {
            self.scratch
                .try_reserve_exact(missing)
                .map_err(|_| Error::out_of_memory("scratch space", bytes))?;
            self.scratch.resize(self.scratch.len() + missing, 0);
        }
        Ok(())
    }
}

/// Runs one communicator's collectives on host memory, one at a time.
pub struct HostExecutor {
    context: Arc<Context>,
    channels: Channels,
    workspace: Workspace,
    crowded: bool,
}

impl HostExecutor {
    /// An executor that has opened no link yet.
    pub fn new(context: Arc<Context>) -> Result<Self> {
        let peers = &context.peers;
        let channels = Channels {
            context: context.clone(),
            doorbell: context.doorbell()?,
            links: Vec::new(),
            on_this_host: (0..peers.size()).map(|peer| peers.shares_memory_with(peer)).collect(),
            unflushed: Vec::new(),
            opening: false,
        };
        Ok(Self {
            crowded: peers.is_crowded(peers.rank()),
            context,
            channels,
            workspace: Workspace::default(),
        })
    }

    /// Runs `work` to its end. After an error, the executor must not be used again.
    ///
    /// # Safety
    /// The buffers of `work` are host memory, valid for their layouts, and nothing else writes the input or
    /// touches the output until this returns.
    pub unsafe fn run(&mut self, work: &Work<'_>) -> Result<(), Cause> {
        let Self { context, channels, workspace, crowded } = self;
        let tiling = Tiling::new(work, &context.peers);
        channels.ensure(tiling.channels);
        workspace.reserve(tiling.scratch_bytes()).map_err(|error| Cause::broken(context.rank(), error))?;
        // SAFETY: the caller vouches for the buffers, and the scratch space was just reserved.
        let mut pass = unsafe { Pass::new(work, &tiling, context, workspace) };
        let mut waiter = Waiter::new(context, work.patience, *crowded);
        loop {
            let progress = pass.send(channels)? | pass.compute(channels)? | channels.flush_backlog()?;
            if pass.is_done() && channels.unflushed.is_empty() {
                context.bytes_sent.fetch_add(pass.bytes_sent, Relaxed);
                return Ok(());
            }
            if channels.opening {
                if channels.open(&work.plan.peers, tiling.channels) {
                    continue;
                }
                waiter.stop_spinning();
            }
            if progress {
                context.health.check()?;
                waiter.reset();
            } else if let Some(nap) = waiter.pause(|| pass.awaited(channels))? {
                let links = channels.links.iter_mut().flat_map(|links| links.open(|_| true));
                oxcl_transport::sleep(links, &channels.doorbell, nap);
            }
        }
    }
}
