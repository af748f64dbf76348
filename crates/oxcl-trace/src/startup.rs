//! Who this process is, and its attempts to join a job that are waiting or have failed.

use std::collections::VecDeque;
use std::sync::{LazyLock, Mutex};

use oxcl_core::fork::Maker;
use oxcl_core::{Error, lock};

use crate::dump::{Failure, Reason, Startup};
use crate::{Listing, Roster, Ticks, files};

/// How many failed start-ups are remembered.
const MOST_FAILED: usize = 16;

/// What the head of a dump says of the process.
#[derive(Debug, Clone, Default)]
pub struct Identity {
    /// The launcher's rank, or else the one first asked for.
    pub rank: usize,
    /// How many such ranks there are.
    pub world_size: usize,
    /// What tells this run from others.
    pub launch: String,
    /// The host that it counts as being on.
    pub host: String,
}

static IDENTITY: Mutex<Option<(Maker, Identity)>> = Mutex::new(None);
static WAITING: LazyLock<Roster<(Maker, Startup)>> = LazyLock::new(Roster::default);
static FAILED: Mutex<VecDeque<(Maker, Startup)>> = Mutex::new(VecDeque::new());

/// Says who this process is, unless that is known.
pub fn introduce(identity: impl FnOnce() -> Identity) {
    let mut known = lock(&IDENTITY);
    if !known.as_ref().is_some_and(|(maker, _)| maker.is_this_process()) {
        *known = Some((Maker::this_process(), identity()));
    }
}

pub(crate) fn identity() -> Identity {
    lock(&IDENTITY).clone().map(|(_, identity)| identity).unwrap_or_default()
}

/// Those that failed, and those that are waiting, oldest first.
pub(crate) fn all() -> Vec<Startup> {
    let both = lock(&FAILED).clone().into_iter().chain(WAITING.entries());
    let mut all: Vec<_> = both.filter(|(maker, _)| maker.is_this_process()).map(|(_, one)| one).collect();
    all.sort_by_key(|startup| startup.began);
    all
}

/// A start-up that is under way.
pub struct Joining {
    startup: Startup,
    listing: Listing<(Maker, Startup)>,
}

impl Joining {
    /// Lists the start-up of `rank`, of `world_size`, as waiting.
    pub fn begin(rank: usize, world_size: usize, name: Option<String>, host: String) -> Self {
        let startup = Startup { rank, world_size, name, host, began: Ticks::now().unix_ns(), failure: None };
        Self { listing: WAITING.list((Maker::this_process(), startup.clone())), startup }
    }

    /// Takes it off the list. If it has failed, that is dumped before the program hears of it.
    pub fn end(self, error: Option<&Error>) {
        let Self { mut startup, listing } = self;
        let Some(error) = error else {
            drop(listing);
            // Otherwise a dump would show it as waiting for ever.
            return files::replace_since(startup.began);
        };
        startup.failure = Some(Failure {
            cause: "startup".to_owned(),
            ranks: if let Error::Startup { ranks, .. } = error { ranks.clone() } else { Vec::new() },
            message: error.to_string(),
            time: Ticks::now().unix_ns(),
            settled: true,
            ..Failure::default()
        });
        let mut failed = lock(&FAILED);
        if failed.len() == MOST_FAILED {
            failed.pop_front();
        }
        failed.push_back((Maker::this_process(), startup));
        drop((listing, failed));
        _ = files::write(Reason::Failure);
    }
}
