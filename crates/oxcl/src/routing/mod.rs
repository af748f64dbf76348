//! Hands a collective to its backend.

#![allow(unsafe_code)]

mod streams;

use oxcl_core::lock;
use oxcl_engine::Work;
use oxcl_engine::device::Admitted;
use oxcl_engine::wait::Patience;

use crate::backend::Runner;
use crate::backend::gloo;
use crate::call::Request;
use crate::dispatch::Dispatcher;
use crate::planner::Route;
use crate::turn::{Runners, Turn};
use crate::{Backend, CallKind, Cause, Result, Signature};

pub(crate) fn work<'a>(
    request: &Request<'a>,
    signature: Signature,
    route: &'a Route,
    patience: Patience,
) -> Work<'a> {
    let (plan, op, input, output) = (&*route.plan, request.spec.op, request.input.data, request.output.data);
    let [input_layout, output_layout] = request.layouts(plan.schedule.blocks);
    Work { signature, plan, op, input, input_layout, output, output_layout, patience }
}

/// Who is handed a collective.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Destination {
    Host,
    Gloo,
    /// The device side, with the backend that the user named.
    Device(Option<Backend>),
}

impl Dispatcher {
    /// `call` is the signature of `request`, or of the call that it is a step of.
    #[inline]
    fn destination(&self, request: &Request<'_>, call: &Signature, route: &Route) -> Destination {
        let named = request.spec.options.backend.or(route.backend).or(self.backend);
        // Only `native` can honour an algorithm, a protocol or channels that the user named.
        match named.or(route.is_named.then_some(Backend::Native)) {
            wanted if call.device => Destination::Device(wanted),
            Some(Backend::Gloo) if gloo::covers(call) => Destination::Gloo,
            wanted @ Some(Backend::Nccl) if call.kind == CallKind::Barrier => Destination::Device(wanted),
            _ => Destination::Host,
        }
    }
}

impl Turn<'_> {
    /// Whether the host executor runs `request`, under the very signature that its route gives it.
    pub fn is_for_host(&mut self, request: &Request<'_>) -> bool {
        let route = self.runners.routes.get(&self.dispatcher.planner, request);
        let call = route.sign(request);
        call.backend == Backend::Native
            && self.dispatcher.destination(request, &call, route) == Destination::Host
    }

    /// Refuses a call that could be made only if other backends were set up. Nothing has changed by then.
    pub fn vet(&mut self, request: &Request<'_>, planned: Option<&Route>) -> Result<()> {
        let (dispatcher, Runners { devices, routes, .. }) = (self.dispatcher, &mut *self.runners);
        if request.is_transfer() {
            return devices
                .transfer_backend(request, dispatcher.planner.backend(&request.signature))
                .map(drop);
        }
        if !request.is_captured() {
            return Ok(());
        }
        let route = planned.unwrap_or_else(|| routes.get(&dispatcher.planner, request));
        match dispatcher.destination(request, &request.signature, route) {
            Destination::Device(wanted) if devices.can_capture(&request.signature, wanted) => Ok(()),
            _ => Err(Admitted::capture_refusal()),
        }
    }

    /// Runs `request` as this turn's collective, or queues it as a send or receive.
    ///
    /// # Safety
    /// Its buffers are as [`RawBuffer::new`] requires.
    pub unsafe fn run(&mut self, request: &Request<'_>, planned: Option<&Route>) -> Result<()> {
        if request.is_transfer() {
            // SAFETY: the caller's promise.
            return unsafe { self.queue_transfer(request) };
        }
        if request.is_captured() {
            self.vet(request, planned)?;
        }
        let call = planned
            .unwrap_or_else(|| self.runners.routes.get(&self.dispatcher.planner, request))
            .sign(request);
        self.record(call, |turn| {
            if call.uneven {
                let own = request.input.count.max(request.output.count).saturating_mul(call.dtype.size());
                turn.dispatcher.context.collectives.note_bytes(own as u64);
            }
            // SAFETY: the caller vouches for the buffers.
            unsafe { turn.execute(request, call, planned) }
        })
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
        let (dispatcher, Runners { host, devices, routes, .. }) = (self.dispatcher, &mut *self.runners);
        let route = planned.unwrap_or_else(|| routes.get(&dispatcher.planner, request));
        let destination = dispatcher.destination(request, &call, route);
        let recorded = std::mem::replace(&mut call.backend, Backend::Native);
        let mut work = work(request, call, route, self.patience);
        if call.kind == CallKind::Barrier {
            devices.drain(self.patience)?;
        } else if !call.device {
            devices.flush()?;
        }
        // A broadcast's schedule leaves the root's output alone.
        if call.kind == CallKind::Broadcast
            && destination == Destination::Host
            && work.input != work.output
            && request.bytes > 0
        {
            // SAFETY: the caller vouches for both buffers, which are that long and apart.
            unsafe { work.input.copy_to_nonoverlapping(work.output, request.bytes) };
        }
        let mut held;
        let runner: &mut dyn Runner = match destination {
            Destination::Host => host,
            Destination::Device(wanted) => devices.route(request, &work, wanted)?,
            Destination::Gloo => {
                (held, work.signature.backend) = (lock(&dispatcher.gloo), Backend::Gloo);
                &mut *held
            }
        };
        if runner.name() != recorded {
            dispatcher.context.collectives.reroute(runner.name());
        }
        call.backend = runner.name();
        let _event = dispatcher.context.profile(|| call, work.input, work.output);
        // SAFETY: the caller vouches for the buffers.
        unsafe { runner.run(&work, request.input.memory, &mut self.done) }
    }
}
