//! Hands a collective to its backend.

#![allow(unsafe_code)]

use oxcl_core::lock;
use oxcl_engine::Work;
use oxcl_engine::wait::Patience;

use crate::backend::Runner;
use crate::backend::gloo;
use crate::call::Request;
use crate::dispatch::Dispatcher;
use crate::planner::Route;
use crate::turn::{Runners, Turn};
use crate::{Backend, CallKind, Cause, Memory, Result, Signature};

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
    #[inline]
    fn destination(&self, request: &Request<'_>, route: &Route) -> Destination {
        // Only `native` can honour an algorithm, a protocol or channels that the user named.
        let wanted =
            request.spec.options.backend.or(self.backend).or(route.is_named.then_some(Backend::Native));
        match wanted {
            Some(Backend::Gloo) if gloo::covers(&request.signature) => Destination::Gloo,
            Some(Backend::Nccl) if request.spec.kind == CallKind::Barrier => Destination::Device(wanted),
            _ if request.input.memory == Memory::Host => Destination::Host,
            _ => Destination::Device(wanted),
        }
    }
}

impl Turn<'_> {
    /// Whether the host executor runs `request`.
    pub fn is_for_host(&mut self, request: &Request<'_>) -> bool {
        let route = self.runners.routes.get(&self.dispatcher.planner, request);
        self.dispatcher.destination(request, route) == Destination::Host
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
        let (dispatcher, Runners { host, devices, routes, .. }) = (self.dispatcher, &mut *self.runners);
        let route = planned.unwrap_or_else(|| routes.get(&dispatcher.planner, request));
        let destination = dispatcher.destination(request, route);
        let recorded = std::mem::replace(&mut call.backend, Backend::Native);
        let mut work = work(request, call, route, self.patience);
        // Gloo has no place in the order of the device's calls, so it waits for them.
        if call.kind == CallKind::Barrier || call.device && destination == Destination::Gloo {
            devices.drain(self.patience)?;
        }
        let mut held;
        let runner: &mut dyn Runner = match destination {
            Destination::Host => host,
            Destination::Device(wanted) => devices.route(&work, wanted)?,
            Destination::Gloo => {
                (held, work.signature.backend) = (lock(&dispatcher.gloo), Backend::Gloo);
                &mut *held
            }
        };
        if runner.name() != recorded {
            dispatcher.context.collectives.reroute(runner.name());
        }
        // SAFETY: the caller vouches for the buffers.
        unsafe { runner.run(&work, request.input.memory, &mut self.done) }
    }
}
