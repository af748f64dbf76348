//! One collective's turn: it is numbered, recorded and routed, and a failure becomes an error.

#![allow(unsafe_code)]

use std::sync::{Arc, MutexGuard};

use oxcl_engine::host::{Arguments, HostExecutor, Program};
use oxcl_engine::wait::Patience;
use oxcl_engine::{Completion, Context, Work};
use oxcl_trace::{Enqueued, Ticks};

use crate::backend::Runner;
use crate::backend::device::Devices;
use crate::builder::Origin;
use crate::call::{Request, Spec};
use crate::dispatch::{Dispatcher, Job};
use crate::planner::{RecentRoutes, Route};
use crate::queue::Ticket;
use crate::repeats::{Key, Repeats};
use crate::{Backend, CallKind, Cause, Memory, RawBuffer, Result, Signature};

/// What only the collective whose turn it is may touch.
pub(crate) struct Runners {
    host: HostExecutor,
    pub devices: Devices,
    routes: RecentRoutes,
    repeats: Repeats,
    /// The number of the call under way, or else of the next.
    seq: u64,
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

/// Records the call whose signature is `words`, around `run`.
#[inline(always)]
fn recorded<T>(
    context: &Context,
    words: [u64; 3],
    enqueued: &Option<Enqueued>,
    run: impl FnOnce() -> Result<T, Cause>,
) -> Result<T> {
    context.health.result()?;
    let now = Enqueued::now();
    context.collectives.begin(words, enqueued.unwrap_or(now), now.at);
    let value = run().map_err(|cause| context.health.fail(Signature::from_words(words), cause))?;
    context.collectives.end(Ticks::now());
    Ok(value)
}

fn work<'a>(request: &Request<'a>, signature: Signature, route: &'a Route, patience: Patience) -> Work<'a> {
    let (plan, op, input, output) = (&*route.plan, request.spec.op, request.input.data, request.output.data);
    let [input_layout, output_layout] = request.layouts(plan.schedule.blocks);
    Work { signature, plan, op, input, input_layout, output, output_layout, patience }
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

    /// Numbers `call`, and records it as this turn's, around `run`.
    pub fn record<T>(
        &mut self,
        mut call: Signature,
        run: impl FnOnce(&mut Self) -> Result<T, Cause>,
    ) -> Result<T> {
        call.seq = self.seq();
        let (dispatcher, enqueued) = (self.dispatcher, self.enqueued);
        let outcome = recorded(&dispatcher.context, call.to_words(), &enqueued, || run(self));
        self.runners.seq += 1;
        outcome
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
        recorded(&self.dispatcher.context, repeat.program.words(arguments.seq), &self.enqueued, || {
            if spec.kind == CallKind::Barrier {
                devices.drain(self.patience)?;
            }
            // SAFETY: the caller vouches for the buffers, and the key says that they have the program's lengths.
            unsafe { host.run_program(&repeat.program, &arguments) }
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

    fn wanted(&self, request: &Request<'_>) -> Option<Backend> {
        request.spec.options.backend.or(self.dispatcher.backend)
    }

    fn is_for_host(&self, request: &Request<'_>) -> bool {
        let by_nccl = request.spec.kind == CallKind::Barrier && self.wanted(request) == Some(Backend::Nccl);
        request.input.memory == Memory::Host && !by_nccl
    }

    /// Runs `request` as this turn's collective.
    ///
    /// # Safety
    /// Its buffers are as [`RawBuffer::new`] requires.
    pub unsafe fn run(&mut self, request: &Request<'_>, planned: Option<&Route>) -> Result<()> {
        let call = planned
            .unwrap_or_else(|| self.runners.routes.get(&self.dispatcher.planner, request))
            .sign(request);
        // SAFETY: the caller vouches for the buffers.
        self.record(call, |turn| unsafe { turn.execute(request, call, planned) })
    }

    /// Runs `request` as one step of a call of another `kind`, inside [`Turn::record`].
    ///
    /// # Safety
    /// As for [`Turn::run`].
    pub unsafe fn step(&mut self, kind: CallKind, request: &Request<'_>) -> Result<(), Cause> {
        let mut call = self.runners.routes.get(&self.dispatcher.planner, request).sign(request);
        call.kind = kind;
        let done = self.done.take();
        // SAFETY: the caller vouches for the buffers.
        let outcome = unsafe { self.execute(request, call, None) };
        self.done = done;
        outcome
    }

    unsafe fn execute(
        &mut self,
        request: &Request<'_>,
        mut call: Signature,
        planned: Option<&Route>,
    ) -> Result<(), Cause> {
        call.seq = self.seq();
        let (wanted, is_for_host) = (self.wanted(request), self.is_for_host(request));
        let (dispatcher, Runners { host, devices, routes, .. }) = (self.dispatcher, &mut *self.runners);
        let route = planned.unwrap_or_else(|| routes.get(&dispatcher.planner, request));
        // Only `native` can honour an algorithm, a protocol or channels that the user named.
        let wanted = wanted.or(route.is_named.then_some(Backend::Native));
        let recorded = std::mem::replace(&mut call.backend, Backend::Native);
        let work = work(request, call, route, self.patience);
        if call.kind == CallKind::Barrier {
            devices.drain(self.patience)?;
        }
        let runner: &mut dyn Runner = if is_for_host { host } else { devices.route(&work, wanted)? };
        if runner.name() != recorded {
            dispatcher.context.collectives.reroute(runner.name());
        }
        // SAFETY: the caller vouches for the buffers.
        unsafe { runner.run(&work, request.input.memory, &mut self.done) }
    }
}
