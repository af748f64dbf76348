//! Calls that are planned once and started many times.

#![allow(unsafe_code)]

use crate::call::Spec;
use crate::pending::{Flight, Parked};
use crate::planner::Route;
use crate::{Call, CallKind, Communicator, Error, RawBuffer, Result, Signature, Status};

/// A call whose algorithm and schedule are fixed, and which keeps its buffers `B` between runs.
///
/// ```
/// use oxcl::{Call, Communicator, ReduceOp};
///
/// let comm = Communicator::from_env()?;
/// let mut sum = comm.plan(Call::all_reduce(vec![0u32; 4], ReduceOp::Sum))?;
/// for step in 0..3 {
///     sum.buffers()?.fill(step);
///     sum.start()?;
///     // ... compute ...
///     assert_eq!(sum.buffers()?[0], step * comm.world_size() as u32);
/// }
/// let (sums, outcome) = sum.into_buffers();
/// assert!(outcome.is_ok() && sums.len() == 4);
/// # Ok::<(), oxcl::Error>(())
/// ```
pub struct Persistent<'c, B: Send + 'static> {
    comm: &'c Communicator,
    /// `None` only while it is dropped or taken apart.
    buffers: Option<Parked<B>>,
    locate: fn(&mut B) -> [RawBuffer; 2],
    spec: Spec,
    signature: Signature,
    /// Sends and receives have none.
    route: Option<Route>,
    flight: Option<Flight>,
}

impl Communicator {
    /// Checks and plans `call`, which can then be run any number of times. This takes no communication.
    pub fn plan<B: Send + 'static>(&self, call: Call<B>) -> Result<Persistent<'_, B>> {
        let Call { buffers, locate, mut spec } = call;
        spec.options.registered = true;
        let mut buffers = Parked::new(buffers);
        let request = self.dispatcher.admit(&spec, locate(buffers.get()))?;
        let is_collective = !matches!(spec.kind, CallKind::Send | CallKind::Recv);
        let (signature, route) =
            (request.signature, is_collective.then(|| self.dispatcher.planner.route(&request)));
        Ok(Persistent { comm: self, buffers: Some(buffers), locate, spec, signature, route, flight: None })
    }
}

impl<B: Send + 'static> Persistent<'_, B> {
    /// Starts the call, after waiting for its last start.
    pub fn start(&mut self) -> Result<()> {
        let buffers = (self.locate)(self.buffers()?);
        let dispatcher = &self.comm.dispatcher;
        let request = self.check(buffers)?;
        // SAFETY: the buffers are parked, and are neither lent nor freed before the flight has ended.
        let start = |done| unsafe { dispatcher.start(&request, self.route.clone(), done) };
        self.flight = Some(Flight::new(dispatcher, self.spec.options, start));
        Ok(())
    }

    /// Runs the call on this thread, after waiting for its last start.
    pub fn run(&mut self) -> Result<Status> {
        let buffers = (self.locate)(self.buffers()?);
        // SAFETY: `self` owns the buffers, and is borrowed until the call returns.
        unsafe { self.comm.dispatcher.run(&self.check(buffers)?, self.route.as_ref()) }
    }

    /// The buffers may have been replaced since the call was planned.
    fn check(&self, buffers: [RawBuffer; 2]) -> Result<crate::call::Request<'_>> {
        let request = self.comm.dispatcher.admit(&self.spec, buffers)?;
        if request.signature != self.signature {
            let (planned, now) = (self.signature, request.signature);
            return Err(Error::invalid(format!(
                "the call was planned as {planned}, but its buffers make it {now}"
            )));
        }
        Ok(request)
    }

    /// Whether the last start has finished, well or badly.
    pub fn is_finished(&self) -> bool {
        self.flight.as_ref().is_none_or(|flight| flight.done.poll(None).is_some())
    }

    /// Waits for the last start.
    pub fn wait(&mut self) -> Result<Status> {
        self.flight.take().map_or(Ok(Status::default()), |flight| flight.wait())
    }

    /// The buffers, after waiting for the last start. They may be replaced by others of the same length.
    pub fn buffers(&mut self) -> Result<&mut B> {
        self.wait()?;
        Ok(self.buffers.as_mut().expect("present until the end").get())
    }

    /// Waits for the last start, and hands the buffers back, after a failure too.
    pub fn into_buffers(mut self) -> (B, Result<Status>) {
        let outcome = self.wait();
        (self.buffers.take().expect("present until the end").into_inner(), outcome)
    }
}

impl<B: Send + 'static> Drop for Persistent<'_, B> {
    fn drop(&mut self) {
        if let (Some(buffers), Some(flight)) = (self.buffers.take(), self.flight.take()) {
            drop(crate::Pending::new(buffers, flight));
        }
    }
}

impl<B: Send + 'static> std::fmt::Debug for Persistent<'_, B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Persistent").field("call", &self.signature).finish_non_exhaustive()
    }
}
