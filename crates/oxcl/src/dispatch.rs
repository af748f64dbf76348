//! Takes a checked call to its backend: numbers it, records it, routes it, and turns failure into an error.

#![allow(unsafe_code)]

use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use oxcl_core::fork::Maker;
use oxcl_core::lock;
use oxcl_core::settings::{self, parse::LONGEST_WAIT};
use oxcl_engine::host::HostExecutor;
use oxcl_engine::p2p::{Direction, PointToPoint, Transfer};
use oxcl_engine::wait::Patience;
use oxcl_engine::{Completion, Context, Work};
use oxcl_trace::{Enqueued, Ticks};

use crate::backend::Runner;
use crate::backend::device::Devices;
use crate::builder::Origin;
use crate::call::{Options, Request, Spec};
use crate::planner::{Planner, RecentRoutes, Route};
use crate::queue::{Queue, Ticket};
use crate::{Backend, CallKind, Cause, Error, Memory, RawBuffer, Result, Signature, Status};

/// What only the collective whose turn it is may touch.
struct Runners {
    host: HostExecutor,
    devices: Devices,
    routes: RecentRoutes,
}

type Body = Box<dyn FnOnce(&mut Turn<'_>) -> Result<()> + Send>;

/// An asynchronous collective that waits for its turn.
pub(crate) struct Job {
    run: Body,
    options: Options,
    enqueued: Enqueued,
    done: Arc<Completion>,
}

pub(crate) struct Dispatcher {
    pub context: Arc<Context>,
    pub origin: Origin,
    pub planner: Planner,
    pub maker: Maker,
    backend: Option<Backend>,
    timeout: Duration,
    queue: Queue<Job>,
    runners: Mutex<Runners>,
    /// The threads start when they are first needed.
    progress: Mutex<Option<JoinHandle<()>>>,
    transfers: OnceLock<Arc<PointToPoint>>,
}

/// One numbered collective, while it has the communicator to itself.
pub(crate) struct Turn<'a> {
    pub dispatcher: &'a Dispatcher,
    runners: MutexGuard<'a, Runners>,
    ticket: Ticket<'a, Job>,
    pub patience: Patience,
    /// When the call was made, if it has had to wait since.
    enqueued: Option<Enqueued>,
    /// Taken by a runner that finishes the call later.
    done: Option<Arc<Completion>>,
}

impl Turn<'_> {
    pub fn seq(&self) -> u64 {
        self.ticket.seq
    }

    /// Numbers `call`, and records it as this turn's, around `run`.
    #[inline]
    pub fn record<T>(
        &mut self,
        mut call: Signature,
        run: impl FnOnce(&mut Self) -> Result<T, Cause>,
    ) -> Result<T> {
        let context = &*self.dispatcher.context;
        context.health.result()?;
        call.seq = self.seq();
        let now = Enqueued::now();
        context.collectives.begin(&call, self.enqueued.unwrap_or(now), now.at);
        let value = run(self).map_err(|cause| context.health.fail(Some(call), cause))?;
        context.collectives.end(Ticks::now());
        Ok(value)
    }

    /// Runs `request` as this turn's collective.
    ///
    /// # Safety
    /// Its buffers are as [`RawBuffer::new`] requires.
    #[inline]
    unsafe fn run(&mut self, request: &Request<'_>, planned: Option<&Route>) -> Result<()> {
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

    #[inline]
    unsafe fn execute(
        &mut self,
        request: &Request<'_>,
        mut call: Signature,
        planned: Option<&Route>,
    ) -> Result<(), Cause> {
        call.seq = self.seq();
        let (dispatcher, Runners { host, devices, routes }) = (self.dispatcher, &mut *self.runners);
        let plan = &*planned.unwrap_or_else(|| routes.get(&dispatcher.planner, request)).plan;
        let [input_layout, output_layout] = request.layouts(plan.schedule.blocks);
        let (input, output, memory) = (request.input.data, request.output.data, request.input.memory);
        let (op, patience) = (request.spec.op, self.patience);
        let work = Work { signature: call, plan, op, input, input_layout, output, output_layout, patience };
        let wanted = request.spec.options.backend.or(dispatcher.backend);
        if call.kind == CallKind::Barrier {
            devices.drain(patience)?;
        }
        if memory == Memory::Host && (call.kind != CallKind::Barrier || wanted != Some(Backend::Nccl)) {
            // SAFETY: the caller vouches for the buffers.
            return unsafe { Runner::run(host, &work, memory, &mut self.done) };
        }
        let runner = devices.route(&work, wanted)?;
        if runner.name() != call.backend {
            dispatcher.context.collectives.reroute(runner.name());
        }
        // SAFETY: the caller vouches for the buffers.
        unsafe { runner.run(&work, memory, &mut self.done) }
    }
}

impl Dispatcher {
    pub fn new(context: Arc<Context>, origin: Origin) -> Result<Arc<Self>> {
        let runners = Runners {
            host: HostExecutor::new(context.clone())?,
            devices: Devices::new(context.clone(), origin.clone()),
            routes: RecentRoutes::new(),
        };
        Ok(Arc::new(Self {
            planner: Planner::new(context.clone()),
            maker: Maker::this_process(),
            backend: context.config.get(&settings::BACKEND),
            timeout: context.config.get(&settings::TIMEOUT),
            queue: Queue::starting_at(origin.first_seq),
            runners: Mutex::new(runners),
            progress: Mutex::new(None),
            transfers: OnceLock::new(),
            context,
            origin,
        }))
    }

    /// Refuses any call in a forked child, or after a failure.
    #[inline]
    pub fn check_usable(&self) -> Result<()> {
        if !self.maker.is_this_process() {
            return Err(Error::invalid(
                "this communicator was made before a fork, and belongs to the parent",
            ));
        }
        self.context.health.result()
    }

    /// Refuses a call that this rank cannot make. Nothing has changed by then.
    #[inline]
    pub fn check<'a>(&self, spec: &'a Spec, buffers: [RawBuffer; 2]) -> Result<Request<'a>> {
        self.check_usable()?;
        let request = Request::new(spec, buffers, self.context.rank(), self.context.peers.size())?;
        self.planner.check(&request)?;
        let wants_nccl = spec.options.backend.or(self.backend) == Some(Backend::Nccl);
        if request.signature.device || wants_nccl && spec.kind == CallKind::Barrier {
            Devices::check(&self.context, &self.origin, &request)?;
        } else if wants_nccl {
            return Err(Error::invalid("the nccl backend takes only device buffers; use auto or native"));
        }
        Ok(request)
    }

    #[inline]
    pub fn patience(&self, options: &Options) -> Patience {
        let timeout = options.timeout.map_or(self.timeout, |timeout| timeout.min(LONGEST_WAIT));
        Patience { timeout, interrupt: options.interrupt, background: false }
    }

    /// Waits for the calls made so far, and takes the next turn on this thread.
    #[inline]
    pub fn turn(&self, options: &Options) -> Turn<'_> {
        let (patience, mut enqueued) = (self.patience(options), None);
        let ticket = self.queue.enter(|| {
            enqueued.get_or_insert_with(Enqueued::now);
            patience.look_up(&self.context)
        });
        Turn { dispatcher: self, runners: lock(&self.runners), ticket, patience, enqueued, done: None }
    }

    /// Runs a call on this thread.
    ///
    /// # Safety
    /// Its buffers are as [`RawBuffer::new`] requires.
    #[inline]
    pub unsafe fn run(&self, request: &Request<'_>, planned: Option<&Route>) -> Result<Status> {
        let Some(transfer) = self.as_transfer(request) else {
            // SAFETY: the caller vouches for the buffers.
            return unsafe { self.turn(&request.spec.options).run(request, planned) }
                .map(|()| Status::default());
        };
        if request.input.memory == Memory::Host {
            // SAFETY: as above.
            return unsafe { self.transfers()?.run(transfer) };
        }
        let done = Completion::new();
        // SAFETY: as above, and this waits for `done`.
        unsafe { self.start_transfer(transfer, request.input.memory, done.clone()) }?;
        transfer.patience.until_finished(&self.context, &done)
    }

    /// Starts a call that finishes `done`, and returns its number if it was queued. An error means it never began.
    ///
    /// # Safety
    /// Its buffers are as [`RawBuffer::new`] requires, until `done` has finished.
    pub unsafe fn start(
        self: &Arc<Self>,
        request: &Request<'_>,
        planned: Option<Route>,
        done: Arc<Completion>,
    ) -> Result<Option<u64>> {
        if let Some(transfer) = self.as_transfer(request) {
            // SAFETY: the caller vouches for the buffer.
            return unsafe { self.start_transfer(transfer, request.input.memory, done) }.map(|()| None);
        }
        let (spec, buffers) = (request.spec.clone(), [request.input, request.output]);
        let run = move |turn: &mut Turn<'_>| {
            let peers = &turn.dispatcher.context.peers;
            // SAFETY: the caller of `start` vouches for the buffers.
            unsafe { turn.run(&Request::new(&spec, buffers, peers.rank(), peers.size())?, planned.as_ref()) }
        };
        self.submit(request.signature.device, request.spec.options, done, Box::new(run))
    }

    /// Has `run` make a collective in its turn, and then finishes `done`.
    ///
    /// A device call runs `at_once`, because its place in its stream is where the stream is now.
    pub fn submit(
        self: &Arc<Self>,
        at_once: bool,
        options: Options,
        done: Arc<Completion>,
        run: Body,
    ) -> Result<Option<u64>> {
        let job = Job { run, options, enqueued: Enqueued::now(), done };
        if at_once {
            job.finish(self.turn(&options));
            return Ok(None);
        }
        let mut progress = lock(&self.progress);
        if progress.is_none() {
            let this = self.clone();
            *progress = Some(oxcl_core::spawn("oxcl-progress", move || {
                while let Some((ticket, job)) = this.queue.take() {
                    this.run_job(ticket, job, true);
                }
            })?);
        }
        Ok(Some(self.queue.submit(job)))
    }

    fn run_job(&self, ticket: Ticket<'_, Job>, job: Job, background: bool) {
        let mut patience = self.patience(&job.options);
        (patience.background, patience.interrupt) = (background, patience.interrupt.filter(|_| !background));
        job.finish(Turn {
            dispatcher: self,
            runners: lock(&self.runners),
            ticket,
            patience,
            enqueued: None,
            done: None,
        });
    }

    /// Runs the queued calls up to number `last` on this thread, unless another thread is already at them.
    pub fn help(&self, last: u64) {
        while let Some((ticket, job)) = self.queue.take_ready(last) {
            self.run_job(ticket, job, false);
        }
    }

    #[inline]
    fn as_transfer(&self, request: &Request<'_>) -> Option<Transfer> {
        let (spec, RawBuffer { data, count, dtype, .. }) = (request.spec, request.input);
        let direction = match spec.kind {
            CallKind::Send => Direction::To(spec.rank?),
            CallKind::Recv => Direction::From(spec.rank),
            _ => return None,
        };
        Some(Transfer {
            direction,
            tag: spec.tag,
            data,
            count,
            dtype,
            patience: self.patience(&spec.options),
        })
    }

    fn transfers(&self) -> Result<&Arc<PointToPoint>> {
        if let Some(transfers) = self.transfers.get() {
            return Ok(transfers);
        }
        // The lane must have one owner, so two threads may not both make one.
        let _alone = lock(&self.progress);
        match self.transfers.get() {
            Some(transfers) => Ok(transfers),
            None => PointToPoint::new(self.context.clone())
                .map(|made| self.transfers.get_or_init(|| Arc::new(made))),
        }
    }

    unsafe fn start_transfer(&self, transfer: Transfer, memory: Memory, done: Arc<Completion>) -> Result<()> {
        let transfers = self.transfers()?;
        // SAFETY: the caller vouches for the buffer until `done` has finished.
        unsafe {
            match memory {
                Memory::Host => transfers.start(transfer, done),
                Memory::Device { stream } => {
                    Devices::transfer(transfers, &self.origin, transfer, stream, done)
                }
            }
        }
        Ok(())
    }

    /// Waits until everything that was started has ended.
    pub fn drain(&self, options: &Options) -> Result<()> {
        let patience = self.patience(options);
        self.queue.drain(|| patience.look_up(&self.context));
        self.transfers.get().into_iter().for_each(|transfers| transfers.drain(patience));
        let drained = lock(&self.runners).devices.drain(patience);
        drained.map_err(|cause| self.context.health.fail(None, cause))?;
        self.context.health.result()
    }

    /// Aborts whatever is unfinished and stops the progress thread, without waiting for any peer.
    pub fn shut_down(&self) {
        if !self.queue.is_idle() || self.transfers.get().is_some_and(|transfers| !transfers.is_idle()) {
            let reason = "its communicator was dropped with calls unfinished".to_owned();
            self.context.health.report(None, Cause::Aborted { rank: self.context.rank(), reason });
        }
        self.queue.stop();
        let progress = lock(&self.progress).take();
        progress.into_iter().for_each(oxcl_core::join);
    }
}

impl Job {
    fn finish(self, mut turn: Turn<'_>) {
        (turn.enqueued, turn.done) = (Some(self.enqueued), Some(self.done));
        let outcome = (self.run)(&mut turn);
        let done = turn.done.take();
        // The waker may make the next call, so the turn has to end first.
        drop(turn);
        done.into_iter().for_each(|done| done.finish(outcome.clone().map(|()| Status::default())));
    }
}
