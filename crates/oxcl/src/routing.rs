//! Hands a collective to its backend.

#![allow(unsafe_code)]

use oxcl_engine::Work;
use oxcl_engine::wait::Patience;

use crate::backend::Runner;
use crate::call::Request;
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

impl Turn<'_> {
    fn wanted(&self, request: &Request<'_>) -> Option<Backend> {
        request.spec.options.backend.or(self.dispatcher.backend)
    }

    pub fn is_for_host(&self, request: &Request<'_>) -> bool {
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
