//! The communicator: its life, and the ways to hand it a call.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use oxcl_core::settings::Config;
use oxcl_engine::{Context, Watchdog};
use oxcl_transport::Peers;

use crate::builder::Origin;
use crate::call::Options;
use crate::dispatch::Dispatcher;
use crate::pending::{Flight, Parked};
use crate::{Builder, Call, CallRecord, Cause, Pending, Result, Status};

/// How long after a rank's end [`Communicator::check`] still takes this rank to be finishing their last call.
const LAST_CALL: Duration = Duration::from_secs(1);

/// One rank's connection to the other ranks of a group.
///
/// All ranks must make the same collectives in the same order. Any thread may make calls; collectives match
/// in the order made, so a blocking call follows those that were started before it.
///
/// A call on device memory returns once it is queued on its stream. After a failure between ranks
/// ([`Error::Fault`](crate::Error::Fault)), every later call fails at once with the same cause.
///
/// ```
/// let comm = oxcl::Communicator::from_env()?;
/// let mut weights = vec![comm.rank() as f32; 16];
/// comm.broadcast(&mut weights[..], 0)?;
/// comm.barrier()?;
/// comm.close()?;
/// # Ok::<(), oxcl::Error>(())
/// ```
pub struct Communicator {
    pub(crate) dispatcher: Arc<Dispatcher>,
    /// How many groups each method has made of each list of ranks.
    pub(crate) subgroups: Mutex<HashMap<(&'static str, Vec<usize>), u64>>,
    pub(crate) watchdog: Watchdog,
    /// For one that a shrink made, the number that each rank had before.
    pub(crate) former_ranks: Option<Vec<usize>>,
}

impl Communicator {
    /// Joins the job that the launcher's variables describe. With none set, this is the only rank.
    pub fn from_env() -> Result<Self> {
        Self::builder().build()
    }

    /// Joins a job with other settings, or with no launcher.
    pub fn builder() -> Builder {
        Builder::default()
    }

    pub(crate) fn new(peers: Peers, config: Config, origin: Origin) -> Result<Self> {
        let context = Context::new(peers, config);
        crate::serving::start(&context)?;
        Ok(Self {
            dispatcher: Dispatcher::new(context.clone(), origin)?,
            subgroups: Mutex::default(),
            watchdog: Watchdog::start(context)?,
            former_ranks: None,
        })
    }

    /// This rank's number, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.dispatcher.context.rank()
    }

    /// How many ranks there are.
    #[inline]
    pub fn world_size(&self) -> usize {
        self.dispatcher.context.peers.size()
    }

    /// The launcher's `LOCAL_RANK`, or else this process's place among the job's ranks on its host.
    pub fn local_rank(&self) -> usize {
        self.dispatcher.origin.local_rank
    }

    /// How many hosts the ranks are on.
    pub fn hosts(&self) -> usize {
        self.dispatcher.context.topology.hosts().len()
    }

    /// Makes `call` on this thread.
    #[inline(always)]
    pub fn run<B>(&self, mut call: Call<B>) -> Result<Status> {
        let buffers = (call.locate)(&mut call.buffers);
        // SAFETY: `call` holds the buffers until this returns, and device buffers until their stream is done.
        unsafe { self.dispatcher.call(&call.spec, &buffers) }
    }

    /// Starts `call`, and returns at once. A refused call hands its error and buffers back through the handle.
    ///
    /// A collective on device memory first waits for any on host memory that were started before it.
    pub fn start<B: Send + 'static>(&self, call: Call<B>) -> Pending<B> {
        let Call { buffers, locate, spec } = call;
        let mut buffers = Parked::new(buffers);
        let flight = Flight::new(&self.dispatcher, spec.options, |done| {
            let request = self.dispatcher.admit(&spec, locate(buffers.get()))?;
            // SAFETY: the buffers are parked, and the handle frees or returns them only once `done` has finished.
            unsafe { self.dispatcher.start(&request, None, done) }
        });
        Pending::new(buffers, flight)
    }

    /// Fails the communicator, from any thread. Every call that waits returns an error, here and on the others.
    pub fn abort(&self, reason: &str) {
        if self.dispatcher.maker.is_this_process() {
            self.dispatcher
                .context
                .health
                .report(None, Cause::Aborted { rank: self.rank(), reason: reason.to_owned() });
            self.watchdog.call_off_election();
        }
    }

    /// The communicator's error, if it has failed. This makes no call.
    ///
    /// It also fails a communicator that has had a dead rank for a second, though no call has needed that rank.
    pub fn check(&self) -> Result<()> {
        self.dispatcher.check_usable()?;
        let context = &self.dispatcher.context;
        match context.health.loss(LAST_CALL) {
            Some(dead @ Cause::Dead { .. }) => Err(context.health.fail(None, dead)),
            _ => Ok(()),
        }
    }

    /// Waits for every call that was started, reports any failure, and leaves the group.
    ///
    /// It compares this rank's calls with other ranks', and waits up to a second for those that are behind.
    /// Dropping a communicator also leaves, but aborts unfinished calls and reports nothing.
    pub fn close(self) -> Result<()> {
        self.drain()?;
        self.watchdog.compare_calls();
        self.dispatcher.check_usable()
    }

    /// Waits for every call that was started, and reports any failure. Another thread may abort meanwhile.
    pub fn drain(&self) -> Result<()> {
        self.dispatcher.check_usable()?;
        self.dispatcher.drain(&Options::default())
    }

    /// The last collectives, then the last sends and receives: up to 512 of each, oldest first.
    pub fn recent_calls(&self) -> Vec<CallRecord> {
        let context = &self.dispatcher.context;
        [context.collectives.recent(), context.transfers.recent()].concat()
    }

    /// The payload that this rank has sent through the `native` and `gloo` backends so far, in bytes.
    pub fn bytes_sent(&self) -> u64 {
        self.dispatcher.context.bytes_sent.load(Relaxed)
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if self.dispatcher.maker.is_this_process() {
            self.dispatcher.context.health.stop_waiting();
            self.dispatcher.shut_down();
            // Before the data links close, so that nobody takes that for a death.
            self.watchdog.leave();
        } else {
            // In a forked child, the threads that would be joined do not exist.
            std::mem::forget(self.dispatcher.clone());
        }
    }
}

impl std::fmt::Debug for Communicator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = f.debug_struct("Communicator");
        fields.field("rank", &self.rank()).field("world_size", &self.world_size()).finish_non_exhaustive()
    }
}
