//! Runs schedules on device memory, in stream order.
//!
//! A call takes one of three paths, and all give the host's bits:
//! - `joint`: where all ranks are threads on one GPU, one kernel makes the all-reduce of them all.
//! - `kernels`: on one host, ranks read each other's outboxes with our kernels.
//! - `staged`: the stream copies the data to pinned memory, where a thread runs the host executor on it. This
//!   crosses hosts. It also serves small calls of processes that share a GPU, because any kernel there costs
//!   a switch between their contexts, and a copy does not.
//!
//! No kernel waits for a peer. Streams wait for words in host memory, which a CPU thread can always set.

#![allow(unsafe_code)]

mod admitted;
mod events;
mod exit;
mod gate;
mod joint;
mod kernels;
mod lockstep;
mod monitor;
mod outbox;
mod relay;
mod site;
mod staged;
mod ticket;
mod timeline;
mod words;

use std::sync::Arc;

use oxcl_core::settings::{self, DevicePath};
use oxcl_core::{CallKind, Cause, Error};
use oxcl_cuda::joint::MAX_SEATS;

pub use self::admitted::Admitted;
pub use self::gate::Gate;
use self::joint::JointPath;
use self::kernels::KernelPath;
use self::lockstep::Lockstep;
pub use self::monitor::Watched;
pub(crate) use self::relay::{Relay, catch_up};
pub use self::site::{Gathering, Sites};
pub use self::staged::Exchanger;
use self::staged::{Native, StagedPath};
pub use self::ticket::Ticket;
pub(crate) use self::timeline::Board;
pub use self::timeline::{Queue, Timeline};
use crate::wait::{Patience, doze};
use crate::{Context, Work};

/// Up to this size for each of up to four ranks, the host reduces a buffer in less time than the GPU takes to
/// switch between their processes.
const SMALL_CALL: usize = 256 << 10;
/// A count that satisfies every wait of a stream.
const RELEASED: u64 = 1 << 62;

/// Blames this rank for an error of the driver or the system.
fn own_fault(context: &Context) -> impl Fn(Error) -> Cause + Copy + use<> {
    let rank = context.rank();
    move |error| Cause::broken(rank, error)
}

/// The same ranks as a group of their own, whose links no host call shares. It fails when `context` does.
pub fn twin(context: &Arc<Context>, purpose: &str) -> Arc<Context> {
    let everyone: Vec<_> = (0..context.peers.size()).collect();
    let peers = context.peers.subgroup(&everyone, purpose).expect("this rank is one of all ranks");
    let twin = context.twin(peers);
    let (from, to) = (Arc::downgrade(context), Arc::downgrade(&twin));
    context.health.on_failure(move || {
        if let (Some(from), Some(to)) = (from.upgrade(), to.upgrade()) {
            _ = from.health.check().map_err(|cause| to.health.report(None, cause));
        }
    });
    twin
}

/// Runs one communicator's collectives on device memory.
pub struct DeviceExecutor {
    joint: Option<JointPath>,
    kernels: Option<KernelPath>,
    staged: Option<StagedPath>,
    lockstep: Lockstep,
}

impl DeviceExecutor {
    /// Sets up the paths that the ranks' places call for. Every rank must call it, and it waits for them.
    pub fn new(sites: &Sites, timeline: &Timeline, patience: Patience) -> Result<Self, Cause> {
        let context = timeline.context();
        let peers = &context.peers;
        let one_host = peers.size() == 1 || context.topology.hosts().len() == 1 && peers.uses_shared_memory();
        let named = context.config.get(&settings::DEVICE_PATH);
        let joint = one_host
            && named.is_none()
            && sites.are_threads_on_one_gpu()
            && (2..=MAX_SEATS).contains(&peers.size());
        let (kernels, staged) = match named {
            _ if !one_host => (false, true),
            Some(DevicePath::Host) => (false, true),
            Some(_) => (true, false),
            None => (true, sites.processes_share_a_gpu()),
        };
        let stage = || StagedPath::new(timeline, Box::new(Native::new(context)?));
        Ok(Self {
            lockstep: Lockstep::new(context.clone(), sites),
            // Before the next, in which the ranks meet.
            joint: joint.then(|| JointPath::new(timeline)).transpose().map_err(own_fault(context))?,
            kernels: kernels.then(|| KernelPath::new(sites, timeline, patience)).transpose()?,
            staged: staged.then(stage).transpose().map_err(own_fault(context))?,
        })
    }

    /// One that copies every call to the host, where `exchanger` runs it. It takes no communication.
    pub fn through(sites: &Sites, timeline: &Timeline, exchanger: Box<dyn Exchanger>) -> Result<Self, Cause> {
        let context = timeline.context();
        let staged = Some(StagedPath::new(timeline, exchanger).map_err(own_fault(context))?);
        Ok(Self { joint: None, kernels: None, staged, lockstep: Lockstep::new(context.clone(), sites) })
    }

    /// Queues `work` on a stream. If other threads of this process are ranks on the same GPU, it waits for
    /// them to queue the call too.
    ///
    /// # Safety
    /// The buffers of `work` are memory of the timeline's device, valid for their layouts until the stream has
    /// run the call, and so is the factor at `factor_at`, which replaces that of the op. The stream is not captured.
    pub unsafe fn run(
        &mut self,
        timeline: &mut Timeline,
        on: Admitted,
        work: &Work<'_>,
        factor_at: Option<u64>,
    ) -> Result<(), Cause> {
        let longest = work.input_layout.longest().max(work.output_layout.longest());
        let bytes = longest * work.plan.schedule.blocks as usize * work.signature.dtype.size();
        // The ranks of a pairwise call have different sizes, and must still take the same path.
        let limit = SMALL_CALL * timeline.context().peers.size().min(4);
        let small = bytes <= limit && !work.signature.is_pairwise();
        let own_fault = own_fault(timeline.context());
        timeline.submit(on, work.signature, work.patience.timeout, |queue| {
            queue.factor_at = factor_at;
            // A broadcast's schedule leaves the root's output alone.
            if work.signature.kind == CallKind::Broadcast && work.input != work.output {
                let bytes = work.signature.count as usize * work.signature.dtype.size();
                queue.flush().map_err(own_fault)?;
                // SAFETY: the caller vouches for both buffers, which are that long and apart.
                unsafe { queue.stream.copy(work.output as u64, work.input as u64, bytes) }
                    .map_err(own_fault)?;
            }
            // SAFETY: the caller's promise.
            unsafe {
                match (&self.joint, &mut self.kernels, &mut self.staged) {
                    (Some(joint), ..) if joint::covers(&work.signature) => joint.run(queue, work),
                    (_, Some(kernels), staged) if !small || staged.is_none() => {
                        kernels.run(queue, work, &self.lockstep)
                    }
                    (.., Some(staged)) => staged.run(queue, work, &self.lockstep),
                    (.., None) => unreachable!("`new` sets up at least one path"),
                }
            }
            .map_err(own_fault)?;
            self.lockstep.finish(work);
            Ok(())
        })
    }
}
