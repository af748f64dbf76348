//! What all parts of one communicator share.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock, Weak};

use oxcl_core::settings::Config;
use oxcl_core::{Result, Signature, lock};
use oxcl_cuda::Device;
use oxcl_schedule::Topology;
use oxcl_trace::{Enqueued, Recorder};
use oxcl_transport::{Doorbell, Peers};

use crate::Health;
use crate::device::Board;
use crate::trace::Trace;

/// What all parts of one communicator share.
pub struct Context {
    /// Its ranks, and links to them.
    pub peers: Peers,
    /// Which of them share a host.
    pub topology: Topology,
    /// Its settings.
    pub config: Config,
    /// Whether it has failed, and why.
    pub health: Health,
    /// Its last collectives.
    pub collectives: Arc<Recorder>,
    /// Its last sends and receives.
    pub transfers: Arc<Recorder>,
    /// Its windows.
    pub windows: crate::window::Registry,
    /// The payload that this rank has sent, in bytes.
    pub bytes_sent: AtomicU64,
    pub(crate) trace: Arc<Trace>,
    /// The library that can carry its large messages, once one is set up.
    pub carrier: OnceLock<Weak<dyn crate::p2p::Carrier>>,
    /// From its first device collective on, its GPU and how far that has come.
    pub(crate) gpu: OnceLock<(&'static Device, Board)>,
}

impl Context {
    /// The context of a communicator that has made no call yet.
    pub fn new(peers: Peers, config: Config) -> Arc<Self> {
        let trace = Arc::new(Trace::new(&peers, &config));
        let recorders = [(); 2].map(|()| Arc::new(Recorder::new(peers.size(), trace.slow.clone())));
        Self::with_trace(peers, config, trace, recorders)
    }

    /// A context for the same ranks on other links, whose transfers and waits count as this one's.
    pub(crate) fn twin(&self, peers: Peers) -> Arc<Self> {
        let recorders = [self.collectives.clone(), self.transfers.clone()];
        Self::with_trace(peers, self.config.clone(), self.trace.clone(), recorders)
    }

    fn with_trace(
        peers: Peers,
        config: Config,
        trace: Arc<Trace>,
        recorders: [Arc<Recorder>; 2],
    ) -> Arc<Self> {
        let [collectives, transfers] = recorders;
        Arc::new(Self {
            topology: Topology::from_labels((0..peers.size()).map(|rank| peers.card(rank).host())),
            health: Health::new(peers.rank()),
            peers,
            config,
            collectives,
            trace,
            transfers,
            windows: Default::default(),
            bytes_sent: AtomicU64::new(0),
            carrier: OnceLock::new(),
            gpu: OnceLock::new(),
        })
    }

    /// This rank's number.
    #[inline]
    pub fn rank(&self) -> usize {
        self.peers.rank()
    }

    /// The GPU that its collectives run on, once one has.
    pub fn device(&self) -> Option<&'static Device> {
        self.gpu.get().map(|(device, _)| *device)
    }

    /// Whether the GPU has calls to finish just now. The ring counts them as ended once they are queued.
    pub fn device_is_busy(&self) -> bool {
        self.gpu.get().is_some_and(|(_, board)| board.is_busy())
    }

    /// Records a call between two ranks that has just ended. Any thread may.
    pub fn record_transfer(&self, call: Signature, enqueued: Enqueued) {
        let (_alone, words) = (lock(&self.trace.recording), call.to_words());
        self.transfers.begin(words, enqueued, enqueued.at);
        self.transfers.finish(words, enqueued.at);
    }

    /// Records a send or receive of `buffer` as another library is given it, and tells a profiler.
    pub fn record_queued_transfer(&self, call: Signature, buffer: *mut u8) {
        self.record_transfer(call, Enqueued::now());
        self.trace
            .profiler
            .get()
            .and_then(|session| session.point_to_point(call, buffer.expose_provenance()));
    }

    /// A doorbell that rings when the communicator fails.
    pub fn doorbell(&self) -> Result<Arc<Doorbell>> {
        let doorbell = Arc::new(Doorbell::new()?);
        let copy = doorbell.clone();
        self.health.on_failure(move || copy.ring());
        Ok(doorbell)
    }
}
