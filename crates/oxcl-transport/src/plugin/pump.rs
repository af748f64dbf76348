//! The thread that sets up a job's plugin links, and drives those that their users are not driving.
//!
//! A plugin has no descriptor to sleep on, and may move bytes only while it is asked. So the pump asks, less
//! and less often while a link is quiet, and a nudge on the link's socket makes it eager again.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, OnceLock, TryLockError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use oxcl_core::{Result, lock};
use oxcl_cuda::Device;

use super::link::Shared;
use crate::os::PollSet;
use crate::{Doorbell, Interest};

/// How long to stay away from a link whose user has its lock.
const BUSY: Duration = Duration::from_micros(200);

struct Inlet {
    doorbell: Doorbell,
    new: Mutex<Vec<Arc<Shared>>>,
    gpu: OnceLock<&'static Device>,
    stopping: AtomicBool,
}

pub(super) struct Pump {
    inlet: Arc<Inlet>,
    thread: Option<JoinHandle<()>>,
}

impl Pump {
    pub fn start() -> Result<Self> {
        let inlet = Arc::new(Inlet {
            doorbell: Doorbell::new()?,
            new: Mutex::default(),
            gpu: OnceLock::new(),
            stopping: false.into(),
        });
        let served = inlet.clone();
        Ok(Self { inlet, thread: Some(oxcl_core::spawn("oxcl-net", move || run(&served))?) })
    }

    pub fn add(&self, link: Arc<Shared>) {
        lock(&self.inlet.new).push(link);
        self.ring();
    }

    /// Has it work in the context of the first GPU that it is told of, as NCCL's proxy works in its rank's.
    pub fn use_gpu(&self, find: impl FnOnce() -> Option<&'static Device>) {
        if self.inlet.gpu.get().is_none() && find().is_some_and(|gpu| self.inlet.gpu.set(gpu).is_ok()) {
            self.ring();
        }
    }

    /// Has it look at every link now.
    pub fn ring(&self) {
        self.inlet.doorbell.ring();
    }
}

impl Drop for Pump {
    fn drop(&mut self) {
        self.inlet.stopping.store(true, Release);
        self.ring();
        self.thread.take().into_iter().for_each(oxcl_core::join);
    }
}

struct Tended {
    link: Arc<Shared>,
    /// Whether its socket has something to read, and whether it is worth watching for more.
    signalled: bool,
    open: bool,
}

impl Tended {
    /// Gives the time of its next turn.
    fn turn(&mut self) -> Instant {
        let mut state = match self.link.state.try_lock() {
            Ok(state) => state,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return Instant::now() + BUSY,
        };
        let due = state.tend(&self.link.socket, std::mem::take(&mut self.signalled));
        self.open = !state.hung_up;
        if state.news && std::mem::take(&mut state.asleep) {
            state.news = false;
            drop(state);
            self.link.doorbell.ring();
        }
        due
    }
}

fn run(inlet: &Inlet) {
    // In this order, so that the last links close in the context.
    let mut current = None;
    let mut links: Vec<Tended> = Vec::new();
    while !inlet.stopping.load(Acquire) {
        links.extend(lock(&inlet.new).drain(..).map(|link| Tended { link, signalled: false, open: true }));
        if current.is_none() {
            current = inlet.gpu.get().map(|gpu| gpu.enter());
        }
        links.retain(|tended| !tended.link.dropped.load(Acquire));
        let due = links.iter_mut().map(Tended::turn).min();
        let is_watched = |tended: &Tended| tended.open && !tended.signalled;
        let mut sockets = PollSet::new(&inlet.doorbell);
        for tended in links.iter().filter(|tended| is_watched(tended)) {
            sockets.add(&tended.link.socket, Interest { read: true, write: false });
        }
        let ready =
            sockets.wait(due.map_or(Duration::MAX, |due| due.saturating_duration_since(Instant::now())));
        let watched = links.iter_mut().filter(|tended| is_watched(tended));
        watched.zip(ready).for_each(|(tended, ready)| tended.signalled = ready);
    }
}
