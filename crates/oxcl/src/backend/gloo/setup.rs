//! Connects the ranks in Gloo, inside a collective.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use oxcl_core::settings;
use oxcl_engine::device::Gathering;
use oxcl_engine::wait::{INTERRUPT_INTERVAL, Patience};
use oxcl_engine::{Context, Work};
use oxcl_gloo::{Directory, Mesh, Network};

use super::session::blame;
use crate::Cause;
use crate::builder::Origin;
use crate::store::Store;

/// How long the store may take over a key that it has. After a shrink, its host may be frozen or gone.
const STORE_ANSWER: Duration = Duration::from_secs(2);
/// How long Gloo may take over one connection. Every rank is known to be at work on its own by then.
const CONNECT: Duration = Duration::from_secs(30);
const PIECE: usize = 1024;

/// Gloo's keys. They go through the job's store while every rank can use it, and else over our links.
struct Rendezvous {
    rank: usize,
    ranks: usize,
    /// Its waits, unlike those in a store, end when the communicator fails.
    gathering: Gathering,
    store: Option<(Arc<dyn Store>, String)>,
    rounds: usize,
    known: HashMap<String, Vec<u8>>,
    trouble: Option<Cause>,
}

impl Rendezvous {
    fn holds_everywhere(&mut self, here: bool) -> Result<bool, Cause> {
        Ok(self.gathering.share([u8::from(here)])?.iter().all(|&[there]| there == 1))
    }

    fn through_store(&mut self, own: &[u8]) -> Result<Option<Vec<Vec<u8>>>, Cause> {
        let Some((store, prefix)) = self.store.take() else { return Ok(None) };
        let round = self.rounds;
        let key = |rank: usize| format!("{prefix}/{round}/{rank}");
        let read = |rank| store.get(&key(rank), STORE_ANSWER).ok();
        // Reading it back shows that the store has it, since a write gets no answer.
        if !self.holds_everywhere(store.set(&key(self.rank), own).is_ok() && read(self.rank).is_some())? {
            return Ok(None);
        }
        let all: Option<Vec<_>> = (0..self.ranks).map(read).collect();
        if !self.holds_everywhere(all.is_some())? {
            return Ok(None);
        }
        _ = store.delete(&key(self.rank));
        (self.store, self.rounds) = (Some((store, prefix)), round + 1);
        Ok(all)
    }

    fn over_links(&mut self, own: &[u8]) -> Result<Vec<Vec<u8>>, Cause> {
        let lengths = self.gathering.share((own.len() as u32).to_le_bytes())?;
        let longest = lengths.into_iter().map(u32::from_le_bytes).max().unwrap_or(0) as usize;
        let mut all = vec![Vec::new(); self.ranks];
        for start in (0..longest).step_by(PIECE) {
            let piece: [u8; PIECE] = std::array::from_fn(|at| own.get(start + at).copied().unwrap_or(0));
            all.iter_mut().zip(self.gathering.share(piece)?).for_each(|(entry, piece)| entry.extend(piece));
        }
        Ok(all)
    }

    fn swap(&mut self, key: &str, value: &[u8]) -> Result<(), Cause> {
        let own = postcard::to_stdvec(&(key, value)).map_err(|error| Cause::broken(self.rank, error))?;
        let all = self.through_store(&own)?.map_or_else(|| self.over_links(&own), Ok)?;
        for (rank, entry) in all.iter().enumerate() {
            let damaged = |_| Cause::broken(rank, "its address for Gloo cannot be read");
            let (key, value) = postcard::from_bytes(entry).map_err(damaged)?;
            self.known.insert(key, value);
        }
        Ok(())
    }
}

impl Directory for Rendezvous {
    fn set(&mut self, key: &str, value: &[u8]) -> bool {
        self.trouble = self.swap(key, value).err();
        self.trouble.is_none()
    }

    fn get(&self, key: &str) -> Option<&[u8]> {
        self.known.get(key).map(Vec::as_slice)
    }
}

/// Gloo listens on one address, and lets anyone in. So that is loopback wherever loopback will do, unless
/// the user has named an interface.
fn tcp(context: &Context) -> Network {
    let (peers, own) = (&context.peers, context.peers.card(context.rank()));
    let is_local = (0..peers.size()).all(|rank| peers.card(rank).shares_network_with(own));
    let wants_loopback = is_local && context.config.get(&settings::INTERFACES).is_none();
    let best = own.addresses().first().filter(|address| !wants_loopback || address.is_loopback());
    Network::Tcp(best.copied().unwrap_or(Ipv4Addr::LOCALHOST.into()))
}

/// Gloo's own wait for a connection cannot be ended, so it happens on a thread that may be left behind.
pub(super) fn connect(
    context: &Arc<Context>,
    origin: &Origin,
    name: &str,
    work: &Work<'_>,
) -> Result<Mesh, Cause> {
    let (rank, ranks, patience) = (context.rank(), context.peers.size(), work.patience);
    let own_fault = |error| Cause::broken(rank, error);
    let (gloo, over_ibverbs) = super::load(&context.config).map_err(own_fault)?;
    let network = if over_ibverbs { Network::Ibverbs } else { tcp(context) };
    let aside = Work { patience: Patience { interrupt: None, ..patience }, ..*work };
    let place = |(store, prefix)| (store, format!("{prefix}{name}/{:x}", context.peers.id()));
    let mut rendezvous = Rendezvous {
        rank,
        ranks,
        gathering: Gathering::new(context, &format!("{name} addresses"), &aside)?,
        store: origin.store.clone().map(place),
        rounds: 0,
        known: HashMap::new(),
        trouble: None,
    };
    let (sender, made) = mpsc::channel();
    let connect = move || {
        let mesh =
            Mesh::connect(gloo, [rank, ranks], network, &mut rendezvous, CONNECT.min(patience.timeout));
        _ = sender.send((mesh, rendezvous.trouble.take()));
    };
    oxcl_core::spawn("oxcl-gloo-init", connect).map_err(own_fault)?;

    let start = Instant::now();
    loop {
        match made.recv_timeout(INTERRUPT_INTERVAL) {
            Ok((_, Some(cause))) => return Err(cause),
            Ok((mesh, None)) => return mesh.map_err(|failure| blame(context, "set-up", &failure)),
            Err(RecvTimeoutError::Timeout) if start.elapsed() < patience.timeout => {}
            Err(_) => {
                // Gloo does not tell whom it waits for, so the watchdog has to ask them all.
                let ranks = (0..ranks).filter(|&other| other != rank).collect();
                return Err(Cause::Late { ranks, waited: patience.timeout });
            }
        }
        context.health.check()?;
        patience.check_interrupt(rank)?;
    }
}
