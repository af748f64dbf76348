//! What the parts of one communicator note for dumps and profilers.

mod device;
mod report;

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use oxcl_core::settings::{self, Config};
use oxcl_core::{Backend, Signature, lock};
use oxcl_trace::dump::{self, Id};
use oxcl_trace::profile::{self, Enqueuing, Grouping, Session, Span, State, Subject};
use oxcl_trace::{Enqueued, Listing, Roster, SlowReporter, Ticks, Traffic, files, monitor, startup};
use oxcl_transport::Peers;

use self::device::DeviceLog;
pub use self::device::time_gpu_calls;
use crate::Context;

/// A transfer is listed once it has waited this long, so that one that moves pays nothing for the list.
pub(crate) const LISTED_AFTER: Duration = Duration::from_millis(20);

/// A call that is not in the ring yet.
#[derive(Clone)]
pub struct Unrecorded {
    pub(crate) call: Signature,
    pub(crate) enqueued: Enqueued,
    /// For a send or receive, how far it has come.
    pub(crate) transfer: Option<dump::Transfer>,
}

/// What a communicator shares with its twins.
pub(crate) struct Trace {
    created: Ticks,
    threads: u32,
    pub slow: Arc<SlowReporter>,
    traffic: Mutex<Vec<Traffic>>,
    /// Held by the thread that records a call between two ranks.
    pub recording: Mutex<()>,
    /// Collectives that wait for their turn, and sends and receives that wait for their peers.
    pub unrecorded: Roster<Unrecorded>,
    /// The transfers of each collective that is held up.
    pub held_up: Roster<Vec<dump::Transfer>>,
    pub profiler: OnceLock<Arc<Session>>,
    device: DeviceLog,
}

impl Trace {
    pub fn new(peers: &Peers, config: &Config) -> Self {
        let mut name = config.get(&settings::NAME).unwrap_or_else(|| "world".to_owned());
        if peers.is_subgroup() {
            name += &format!("/{:06x}", peers.id() >> 40);
        }
        Self {
            created: Ticks::now(),
            threads: config.get(&settings::THREADS).unwrap_or(u32::MAX).min(oxcl_cuda::THREADS),
            slow: Arc::new(SlowReporter::new(config, &name, peers.rank(), peers.size())),
            traffic: Mutex::default(),
            recording: Mutex::default(),
            unrecorded: Roster::default(),
            held_up: Roster::default(),
            profiler: OnceLock::new(),
            device: DeviceLog::new(config),
        }
    }

    /// Threads per CUDA block, if our kernels may run `call`.
    fn threads(&self, call: &Signature) -> Option<u32> {
        (call.device && call.backend == Backend::Native && oxcl_trace::is_collective(call.kind))
            .then_some(self.threads)
    }

    /// Starts a profiler's event for the thread that drives transfers.
    #[inline]
    pub fn control(&self, state: State) -> Option<Span> {
        self.profiler.get()?.control(state)
    }

    /// Tells a profiler of `sleep`.
    pub fn sleeping(&self, sleep: impl FnOnce()) {
        let event = self.control(State::Sleep);
        sleep();
        event.inspect(|event| event.state(State::Wakeup));
    }
}

/// The host that a rank with these settings counts as being on.
pub fn host_name(config: &Config) -> String {
    config.get(&settings::HOST_ID).unwrap_or_else(oxcl_transport::host_name)
}

impl Context {
    /// Puts the communicator in the monitor, and gives it its profiler.
    pub(crate) fn open_trace(self: &Arc<Self>) -> oxcl_core::Result<()> {
        let (peers, config) = (&self.peers, &self.config);
        let (id, rank, ranks) = (Id(peers.id()), peers.rank(), peers.size());
        startup::introduce(|| startup::Identity {
            rank: peers.job_rank(rank),
            world_size: peers.job_size(),
            launch: String::new(),
            host: host_name(config),
        });
        oxcl_trace::log::configure(config);
        files::configure(config)?;
        let mut subject = Subject::default();
        (subject.id, subject.name, subject.rank) = (id, self.name(), rank);
        (subject.ranks, subject.hosts) = (ranks, self.topology.hosts().len());
        oxcl_core::info!("rank {rank} of {ranks} has made the communicator {:?}, {id}", subject.name);
        profile::attach(config, &subject).map(|session| self.trace.profiler.set(session));
        monitor::register(id, rank, Arc::downgrade(self) as _);
        Ok(())
    }

    /// Leaves its last state in the monitor.
    pub(crate) fn close_trace(&self) {
        monitor::retire(self);
        self.trace.profiler.get().inspect(|session| session.close());
    }

    /// What traces call it.
    pub fn name(&self) -> String {
        self.trace.slow.name()
    }

    /// Changes that.
    pub fn rename(&self, name: &str) {
        self.trace.slow.rename(name);
    }

    /// New counters for a set of links.
    pub(crate) fn traffic(&self) -> Traffic {
        let traffic = Traffic::new(self.peers.size());
        lock(&self.trace.traffic).push(traffic.clone());
        traffic
    }

    /// Shows a collective as queued, until the result is dropped.
    pub fn list_queued(&self, call: Signature) -> Listing<Unrecorded> {
        self.trace.unrecorded.list(Unrecorded { call, enqueued: Enqueued::now(), transfer: None })
    }

    /// Tells a profiler, if there is one, of a collective that runs until the result is dropped.
    #[inline]
    pub fn profile(
        &self,
        call: impl FnOnce() -> Signature,
        input: *const u8,
        output: *mut u8,
    ) -> Option<Enqueuing> {
        let (session, call) = (self.trace.profiler.get()?, call());
        let buffers = [input.expose_provenance(), output.expose_provenance()];
        session.collective(call, buffers, self.trace.threads(&call).unwrap_or(0))
    }

    /// Tells a profiler, if there is one, that this thread's calls are one group until the result is dropped.
    #[inline]
    pub fn profile_group(&self) -> Option<Grouping> {
        self.trace.profiler.get()?.group()
    }
}
