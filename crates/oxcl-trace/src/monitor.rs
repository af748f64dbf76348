//! All communicators of the process, alive or dead, for any thread to look at.
//!
//! Nothing here waits for a call, so it answers while one is stuck.

use std::sync::{Arc, Mutex, Weak};

use oxcl_core::fork::Maker;
use oxcl_core::lock;

use crate::dump::{self, Dump, Id, Reason, Statistics, Status};
use crate::{Ticks, mapper, training};

/// How many closed communicators are remembered.
pub const MOST_CLOSED: usize = 32;

/// An open communicator.
pub trait Source: Send + Sync {
    /// Its state now.
    fn dump(&self) -> dump::Communicator;
}

#[derive(Clone)]
enum State {
    Open(Weak<dyn Source>),
    Closed(Arc<dump::Communicator>),
}

#[derive(Clone)]
struct Entry {
    id: Id,
    rank: usize,
    maker: Maker,
    state: State,
}

impl Entry {
    fn dump(&self) -> Option<dump::Communicator> {
        match &self.state {
            State::Open(source) => source.upgrade().map(|source| source.dump()),
            State::Closed(last) => Some(dump::Communicator::clone(last)),
        }
    }

    fn is_closed(&self) -> bool {
        matches!(self.state, State::Closed(_))
    }
}

static ALL: Mutex<Vec<Entry>> = Mutex::new(Vec::new());

fn entries() -> impl Iterator<Item = Entry> {
    lock(&ALL).clone().into_iter().filter(|entry| entry.maker.is_this_process())
}

/// Adds `rank`'s side of communicator `id`.
pub fn register(id: Id, rank: usize, source: Weak<dyn Source>) {
    lock(&ALL).push(Entry { id, rank, maker: Maker::this_process(), state: State::Open(source) });
}

/// Keeps `last` in place of the open communicator that it describes.
pub fn retire(mut last: dump::Communicator) {
    (last.status, last.closed) = (Status::Closed, Some(Ticks::now().unix_ns()));
    let mut all = lock(&ALL);
    if let Some(entry) = all.iter_mut().find(|entry| (entry.id, entry.rank) == (last.id, last.rank)) {
        entry.state = State::Closed(Arc::new(last));
    }
    let mut excess = all.iter().filter(|entry| entry.is_closed()).count().saturating_sub(MOST_CLOSED);
    all.retain(|entry| {
        let forgotten = excess > 0 && entry.is_closed();
        excess -= usize::from(forgotten);
        !forgotten
    });
}

/// How many communicators are known: the open ones, and the last 32 that were closed.
pub fn count() -> usize {
    entries().count()
}

/// Communicator `id`. If the process holds several of its ranks, the one that was made first.
pub fn lookup(id: Id) -> Option<dump::Communicator> {
    entries().filter(|entry| entry.id == id).find_map(|entry| entry.dump())
}

/// The statistics of each known communicator, with its id and this process's rank in it.
pub fn statistics() -> Vec<(Id, usize, Vec<Statistics>)> {
    entries().filter_map(|entry| Some((entry.id, entry.rank, entry.dump()?.statistics))).collect()
}

/// Everything that the process knows.
pub fn dump_all() -> Dump {
    let (mapped, communicators) = (mapper::all(), entries().filter_map(|entry| entry.dump()));
    let communicators: Vec<_> = communicators.collect();
    Dump {
        version: dump::VERSION,
        oxcl: env!("CARGO_PKG_VERSION").to_owned(),
        reason: Reason::Request,
        rank: communicators.first().map_or(0, |first| first.job_rank),
        world_size: communicators.first().map_or(1, |first| first.job_size),
        launch: String::new(),
        host: communicators.first().map_or("", |first| first.host()).to_owned(),
        pid: std::process::id(),
        time: Ticks::now().unix_ns(),
        started: Ticks(0).unix_ns(),
        training: training::current(),
        startups: Vec::new(),
        communicators,
        buffers: mapped.iter().flat_map(|mapped| mapped.buffers()).collect(),
        one_sided: mapped.iter().flat_map(|mapped| mapped.unfinished()).collect(),
    }
}
