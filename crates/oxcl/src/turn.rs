//! One collective's turn, and the short way for a call that repeats an earlier one.

#![allow(unsafe_code)]

use std::sync::{Arc, MutexGuard};

use oxcl_engine::host::{Arguments, Begun, HostExecutor, Program};
use oxcl_engine::wait::Patience;
use oxcl_engine::{Completion, Context};
use oxcl_trace::Enqueued;

use crate::backend::device::Devices;
use crate::builder::Origin;
use crate::call::Spec;
use crate::dispatch::{Dispatcher, Job};
use crate::planner::RecentRoutes;
use crate::queue::Ticket;
use crate::record::recorded;
use crate::repeats::{Key, Repeats};
use crate::routing::work;
use crate::{CallKind, RawBuffer, Result};

/// What only the collective whose turn it is may touch.
pub(crate) struct Runners {
    pub host: HostExecutor,
    pub devices: Devices,
    pub routes: RecentRoutes,
    pub repeats: Repeats,
    /// The number of the call under way, or else of the next.
    pub seq: u64,
}

impl Runners {
    pub fn new(context: &Arc<Context>, origin: &Origin) -> Result<Self> {
        Ok(Self {
            host: HostExecutor::new(context.clone())?,
            devices: Devices::new(context.clone(), origin.clone()),
            routes: RecentRoutes::new(),
            repeats: Repeats::new(),
            seq: origin.first_seq,
        })
    }
}

/// One collective, while it has the communicator to itself.
pub(crate) struct Turn<'a> {
    pub dispatcher: &'a Dispatcher,
    pub runners: MutexGuard<'a, Runners>,
    _ticket: Ticket<'a, Job>,
    pub patience: Patience,
    /// When the call was made, if it has had to wait since.
    pub enqueued: Option<Enqueued>,
    /// Taken by a runner that finishes the call later.
    pub done: Option<Arc<Completion>>,
}

impl<'a> Turn<'a> {
    #[inline(always)]
    pub fn new(
        dispatcher: &'a Dispatcher,
        runners: MutexGuard<'a, Runners>,
        ticket: Ticket<'a, Job>,
        patience: Patience,
        enqueued: Option<Enqueued>,
    ) -> Self {
        Self { dispatcher, runners, _ticket: ticket, patience, enqueued, done: None }
    }

    pub fn seq(&self) -> u64 {
        self.runners.seq
    }

    /// Checks and runs a call on host memory, with what is known from the last call that had the same `key`.
    ///
    /// # Safety
    /// Its buffers are as [`RawBuffer::new`] requires.
    #[inline(always)]
    pub unsafe fn repeat(&mut self, key: &Key, spec: &Spec, buffers: &[RawBuffer; 2]) -> Result<()> {
        let Runners { host, devices, repeats, seq, .. } = &mut *self.runners;
        let Some(repeat) = repeats.get(key) else {
            // SAFETY: the caller vouches for the buffers.
            return unsafe { self.run_and_remember(key, spec, buffers) };
        };
        repeat.extent.check(buffers)?;
        let (input, output) = (buffers[0].data, buffers[1].data);
        let arguments = Arguments { seq: *seq, input, output, op: &spec.op, patience: &self.patience };
        *seq += 1;
        let context = &*self.dispatcher.context;
        context.health.result()?;
        let is_barrier = spec.kind == CallKind::Barrier;
        let begun = match is_barrier {
            true => Begun::default(),
            // SAFETY: the caller vouches for the buffers, and the key says that they have the program's lengths.
            false => unsafe { host.begin(&repeat.program, &arguments) },
        };
        recorded(context, repeat.program.words(arguments.seq), &self.enqueued, || {
            if is_barrier {
                devices.drain(self.patience)?;
            }
            let _event = context.profile(|| repeat.program.signature(arguments.seq), input, output);
            // SAFETY: as above.
            unsafe { host.run_program(&repeat.program, &arguments, begun) }
        })
    }

    #[inline(never)]
    unsafe fn run_and_remember(&mut self, key: &Key, spec: &Spec, buffers: &[RawBuffer; 2]) -> Result<()> {
        let dispatcher = self.dispatcher;
        let request = dispatcher.check(spec, *buffers)?;
        if self.is_for_host(&request) {
            let Runners { routes, repeats, .. } = &mut *self.runners;
            let route = routes.get(&dispatcher.planner, &request);
            let work = work(&request, route.sign(&request), route, self.patience);
            repeats.insert(*key, request.extent, |old| Program::new(&work, &dispatcher.context.peers, old));
        }
        // SAFETY: the caller vouches for the buffers.
        unsafe { self.run(&request, None) }
    }
}
