//! All communicators of the process, alive or dead, for any thread to look at.
//!
//! Nothing here waits for a call, so it answers while one is stuck.

use std::sync::{Arc, Mutex, Weak};

use oxcl_core::fork::Maker;
use oxcl_core::lock;

use crate::dump::{self, Dump, Id, Reason, Statistics, Status};
use crate::lines::{Batch, Cursor};
use crate::startup::{self, Identity};
use crate::{Ticks, files, mapper, training};

/// How many closed communicators are remembered.
pub const MOST_CLOSED: usize = 32;

/// An open communicator.
pub trait Source: Send + Sync {
    /// Its state now.
    fn dump(&self) -> dump::Communicator;

    /// Its statistics alone.
    fn statistics(&self) -> Vec<Statistics>;

    /// The calls that have ended since `cursor`, which it moves on. The `last` batch has unfinished ones too.
    fn batch(&self, cursor: &mut Cursor, last: bool) -> Batch;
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
    cursor: Arc<Mutex<Cursor>>,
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

    /// For a closed one, what orders it among those to forget: a failure is kept longest, then the latest.
    fn worth(&self) -> Option<(bool, Option<u64>)> {
        let State::Closed(last) = &self.state else { return None };
        Some((last.failure.is_some(), last.closed))
    }
}

static ALL: Mutex<Vec<Entry>> = Mutex::new(Vec::new());

fn entries() -> impl Iterator<Item = Entry> {
    lock(&ALL).clone().into_iter().filter(|entry| entry.maker.is_this_process())
}

/// Adds `rank`'s side of communicator `id`.
pub fn register(id: Id, rank: usize, source: Weak<dyn Source>) {
    lock(&ALL).push(Entry {
        id,
        rank,
        maker: Maker::this_process(),
        cursor: Arc::default(),
        state: State::Open(source),
    });
}

/// Keeps the last state of `source` in its place.
pub fn retire(source: &dyn Source) {
    let mut last = source.dump();
    (last.status, last.closed) = (Status::Closed, Some(Ticks::now().unix_ns()));
    let mut all = lock(&ALL);
    // Room is made first, so that this one is in the dump of its own close.
    let closed: Vec<_> =
        all.iter().enumerate().filter_map(|(at, entry)| Some((entry.worth()?, at))).collect();
    if let Some(&(_, least)) = closed.iter().min().filter(|_| closed.len() >= MOST_CLOSED) {
        all.remove(least);
    }
    let mut cursor = None;
    if let Some(entry) = all.iter_mut().rfind(|entry| (entry.id, entry.rank) == (last.id, last.rank)) {
        cursor = Some(entry.cursor.clone());
        entry.state = State::Closed(Arc::new(last));
    }
    drop(all);
    if let Some(cursor) = cursor.filter(|_| files::streams()) {
        files::stream(source.batch(&mut lock(&cursor), true));
    }
    _ = files::write(Reason::Close);
}

/// The calls that have ended on each open communicator since the last time.
pub(crate) fn batches(last: bool) -> Vec<Batch> {
    let batch = |entry: Entry| match &entry.state {
        State::Open(source) => Some(source.upgrade()?.batch(&mut lock(&entry.cursor), last)),
        State::Closed(_) => None,
    };
    entries().filter_map(batch).collect()
}

/// Whether any communicator is open.
pub(crate) fn any_is_open() -> bool {
    entries().any(|entry| !entry.is_closed())
}

/// How many communicators are known: the open ones, and the last 32 that were closed, failed ones by preference.
pub fn count() -> usize {
    entries().count()
}

/// Communicator `id`. If the process holds several of its ranks, the one that was made first.
pub fn lookup(id: Id) -> Option<dump::Communicator> {
    entries().filter(|entry| entry.id == id).find_map(|entry| entry.dump())
}

/// The statistics of each known communicator, with its id and this process's rank in it.
pub fn statistics() -> Vec<(Id, usize, Vec<Statistics>)> {
    let of = |entry: &Entry| match &entry.state {
        State::Open(source) => Some(source.upgrade()?.statistics()),
        State::Closed(last) => Some(last.statistics.clone()),
    };
    entries().filter_map(|entry| Some((entry.id, entry.rank, of(&entry)?))).collect()
}

/// Everything that the process knows. Any thread may ask, also while a call is stuck.
pub fn dump_all() -> Dump {
    let (mapped, Identity { rank, world_size, launch, host }) = (mapper::all(), startup::identity());
    let communicators = entries().filter_map(|entry| entry.dump()).collect();
    Dump {
        version: dump::VERSION,
        oxcl: env!("CARGO_PKG_VERSION").to_owned(),
        reason: Reason::Request,
        rank,
        world_size,
        launch,
        host,
        pid: std::process::id(),
        time: Ticks::now().unix_ns(),
        started: Ticks(0).unix_ns(),
        training: training::current(),
        startups: startup::all(),
        communicators,
        buffers: mapped.iter().flat_map(|mapped| mapped.buffers()).collect(),
        one_sided: mapped.iter().flat_map(|mapped| mapped.unfinished()).collect(),
    }
}
