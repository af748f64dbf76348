//! Checks a call, and gets it a thread to run on and its place in the order of calls.

#![allow(unsafe_code)]

use std::sync::{Arc, Mutex, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use oxcl_core::fork::Maker;
use oxcl_core::lock;
use oxcl_core::settings::{self, parse::LONGEST_WAIT};
use oxcl_engine::device::Admitted;
use oxcl_engine::p2p::{Direction, PointToPoint, Transfer};
use oxcl_engine::wait::{INTERRUPT_INTERVAL, Patience};
use oxcl_engine::{Completion, Context};
use oxcl_trace::Enqueued;

use crate::backend::device;
use crate::backend::gloo::GlooBackend;
use crate::builder::Origin;
use crate::call::{Extent, Options, Request, Spec};
use crate::planner::{Planner, Route};
use crate::queue::{Queue, Ticket};
use crate::repeats::Key;
use crate::turn::Runners;
pub(crate) use crate::turn::Turn;
use crate::{Backend, CallKind, Cause, Error, Memory, RawBuffer, Result, Signature, Status};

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
    pub backend: Option<Backend>,
    timeout: Duration,
    queue: Queue<Job>,
    runners: Mutex<Runners>,
    /// Locked only inside a turn.
    pub gloo: Mutex<GlooBackend>,
    /// The GPU that it has been prepared for.
    pub prepared: OnceLock<usize>,
    /// By backend, whether a call may name it.
    available: [OnceLock<Result<()>>; Backend::ALL.len()],
    /// The threads start when they are first needed.
    progress: Mutex<Option<JoinHandle<()>>>,
    transfers: OnceLock<Arc<PointToPoint>>,
}

impl Dispatcher {
    pub fn new(context: Arc<Context>, origin: Origin) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            planner: Planner::new(context.clone()),
            maker: Maker::this_process(),
            backend: context.config.get(&settings::BACKEND),
            timeout: context.config.get(&settings::TIMEOUT),
            queue: Queue::new(),
            runners: Mutex::new(Runners::new(&context, &origin)?),
            gloo: Mutex::new(GlooBackend::new(context.clone(), origin.clone())),
            prepared: OnceLock::new(),
            available: Default::default(),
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

    /// The backend that the user named is part of what the ranks must agree on.
    fn request<'a>(&self, spec: &'a Spec, buffers: [RawBuffer; 2]) -> Result<Request<'a>> {
        let mut request = Request::new(spec, buffers, self.context.rank(), self.context.peers.size())?;
        let hinted = if request.is_transfer() { self.planner.backend(&request.signature) } else { None };
        let set = hinted.or(self.backend);
        // A setting leaves to `native` what NCCL cannot take at all.
        let suits = |&backend: &Backend| {
            backend != Backend::Nccl || request.is_in_stream() || spec.kind == CallKind::Barrier
        };
        request.signature.backend = spec.options.backend.or(set.filter(suits)).unwrap_or(Backend::Native);
        Ok(request)
    }

    /// Refuses a call that this rank cannot make, and any on a stream that is being captured.
    #[inline]
    pub fn check<'a>(&self, spec: &'a Spec, buffers: [RawBuffer; 2]) -> Result<Request<'a>> {
        let request = self.admit(spec, buffers)?;
        if request.is_captured() { Err(Admitted::capture_refusal()) } else { Ok(request) }
    }

    /// Refuses a call that this rank cannot make, as far as can be told before its turn. Nothing has changed by then.
    #[inline]
    pub fn admit<'a>(&self, spec: &'a Spec, buffers: [RawBuffer; 2]) -> Result<Request<'a>> {
        self.check_usable()?;
        let mut request = self.request(spec, buffers)?;
        self.planner.check(&request)?;
        if let Some(backend) = spec.options.backend.filter(|&backend| backend != Backend::Native) {
            self.check_named(&request, backend)?;
        }
        if request.signature.device {
            request.on = Some(device::admit(&self.context, &self.origin, &request)?);
            if request.is_captured() && !request.is_in_stream() {
                return Err(Admitted::capture_refusal());
            }
            if request.is_in_stream() && spec.kind == CallKind::Recv && spec.rank.is_none() {
                return Err(Error::invalid("a receive that is queued on a stream must name its sender"));
            }
        }
        Ok(request)
    }

    fn check_named(&self, request: &Request<'_>, backend: Backend) -> Result<()> {
        if backend == Backend::Nccl && !request.signature.device && request.spec.kind != CallKind::Barrier {
            return Err(Error::invalid("the nccl backend takes only device buffers; use auto or native"));
        }
        if backend == Backend::Nccl && request.spec.tag != 0 {
            return Err(Error::invalid("the nccl backend has no tags: give 0, or use auto or native"));
        }
        let probe = || crate::backend::probe(backend, &self.context.config).map(drop);
        self.available[backend as usize].get_or_init(probe).clone()
    }

    #[inline]
    pub fn patience(&self, options: &Options) -> Patience {
        let timeout = options.timeout.map_or(self.timeout, |timeout| timeout.min(LONGEST_WAIT));
        Patience { timeout, interrupt: options.interrupt, background: false }
    }

    /// Waits for the calls made so far, and takes the next turn on this thread.
    #[inline(always)]
    pub fn turn(&self, options: &Options) -> Turn<'_> {
        self.turn_for(options, || None)
    }

    /// The same, and dumps show `call` as queued while it waits.
    #[inline(always)]
    fn turn_for(&self, options: &Options, call: impl Fn() -> Option<Signature>) -> Turn<'_> {
        let mut waiting = None;
        let ticket = self.queue.enter(|place| {
            waiting
                .get_or_insert_with(|| (Enqueued::now(), call().map(|call| self.context.list_queued(call))));
            self.look_up(place, options)
        });
        let enqueued = waiting.map(|(enqueued, _listing)| enqueued);
        Turn::new(self, lock(&self.runners), ticket, self.patience(options), enqueued)
    }

    /// Runs the jobs before `place` that nobody has begun, and says how long to sleep for the rest.
    ///
    /// This may be the progress thread itself, inside a waker, so it cannot leave them to that thread.
    #[cold]
    fn look_up(&self, place: u64, options: &Options) -> Duration {
        self.help(place.saturating_sub(1));
        self.patience(options).look_up(&self.context).min(INTERRUPT_INTERVAL)
    }

    /// Checks a call and runs it on this thread.
    ///
    /// # Safety
    /// Its buffers are as [`RawBuffer::new`] requires.
    #[inline(always)]
    pub unsafe fn call(&self, spec: &Spec, buffers: &[RawBuffer; 2]) -> Result<Status> {
        // Its root makes a copy that is no part of the program which a repeat runs.
        let is_broadcast_into = spec.kind == CallKind::Broadcast && buffers[0].data != buffers[1].data;
        // SAFETY: the caller vouches for the buffers.
        unsafe {
            match Key::of(spec, buffers) {
                Some(key) if self.maker.is_this_process() && !is_broadcast_into => {
                    self.repeat(key, spec, buffers).map(|()| Status::default())
                }
                _ => self.call_afresh(spec, buffers),
            }
        }
    }

    unsafe fn call_afresh(&self, spec: &Spec, buffers: &[RawBuffer; 2]) -> Result<Status> {
        // SAFETY: the caller vouches for the buffers.
        unsafe {
            match self.plain_transfer(spec, buffers) {
                Some(transfer) => self.run_transfer(transfer),
                None => self.run(&self.admit(spec, *buffers)?, None),
            }
        }
    }

    unsafe fn repeat(&self, key: Key, spec: &Spec, buffers: &[RawBuffer; 2]) -> Result<()> {
        let call = || self.request(spec, *buffers).ok().map(|request| request.signature);
        // SAFETY: the caller vouches for the buffers.
        unsafe { self.turn_for(&spec.options, call).repeat(&key, spec, buffers) }
    }

    /// Runs a checked call on this thread.
    ///
    /// # Safety
    /// Its buffers are as [`RawBuffer::new`] requires.
    pub unsafe fn run(&self, request: &Request<'_>, planned: Option<&Route>) -> Result<Status> {
        let Some(transfer) = self.as_transfer(request).filter(|_| !request.is_in_stream()) else {
            let call = || (!request.is_transfer()).then_some(request.signature);
            // SAFETY: the caller vouches for the buffers.
            return unsafe { self.turn_for(&request.spec.options, call).run(request, planned) }
                .map(|()| request.status());
        };
        if request.input.memory == Memory::Host {
            // SAFETY: as above.
            return unsafe { self.run_transfer(transfer) };
        }
        let done = Completion::new();
        // SAFETY: as above, and this waits for `done`.
        unsafe { self.start_transfer(transfer, request.on, done.clone()) }?;
        transfer.patience.until_finished(&self.context, &done)
    }

    /// Runs a send or receive of host memory on this thread.
    ///
    /// # Safety
    /// Its buffer is as [`RawBuffer::new`] requires.
    unsafe fn run_transfer(&self, transfer: Transfer) -> Result<Status> {
        let mut status = [Status::default()];
        // SAFETY: the caller vouches for the buffer.
        unsafe { self.transfers()?.run(&[transfer], &mut status) }.map(|()| status[0])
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
        if let Some(transfer) = self.as_transfer(request).filter(|_| !request.is_in_stream()) {
            // SAFETY: the caller vouches for the buffer.
            return unsafe { self.start_transfer(transfer, request.on, done) }.map(|()| None);
        }
        let (spec, buffers, on) = (request.spec.clone(), [request.input, request.output], request.on);
        let queued = (!request.signature.device).then(|| self.context.list_queued(request.signature));
        let run = move |turn: &mut Turn<'_>| {
            drop(queued);
            let mut request = turn.dispatcher.request(&spec, buffers)?;
            request.on = on;
            // SAFETY: the caller of `start` vouches for the buffers.
            unsafe { turn.run(&request, planned.as_ref()) }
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
        job.finish(Turn::new(self, lock(&self.runners), ticket, patience, None));
    }

    /// Runs the queued calls up to number `last` on this thread, unless another thread is already at them.
    pub fn help(&self, last: u64) {
        while let Some((ticket, job)) = self.queue.take_ready(last) {
            self.run_job(ticket, job, false);
        }
    }

    #[inline]
    pub fn as_transfer(&self, request: &Request<'_>) -> Option<Transfer> {
        self.transfer(request.spec, &request.input, request.signature.backend)
    }

    /// A send or receive of host memory that chooses no route, if [`Dispatcher::admit`] would accept it.
    #[inline(always)]
    pub fn plain_transfer(&self, spec: &Spec, buffers: &[RawBuffer; 2]) -> Option<Transfer> {
        let Options { backend: None, algorithm: None, channels: None, factor_at: None, .. } = spec.options
        else {
            return None;
        };
        let buffer = &buffers[0];
        let mut transfer = self.transfer(spec, buffer, Backend::Native)?;
        if buffer.memory != Memory::Host || spec.rank.is_some_and(|peer| peer >= self.context.peers.size()) {
            return None;
        }
        self.check_usable().and_then(|()| Extent::of_one(buffer).check(buffers)).ok()?;
        let set = self.planner.backend(&transfer.signature(0)).or(self.backend);
        transfer.backend = set.filter(|&backend| backend != Backend::Nccl).unwrap_or(Backend::Native);
        Some(transfer)
    }

    #[inline(always)]
    fn transfer(&self, spec: &Spec, buffer: &RawBuffer, backend: Backend) -> Option<Transfer> {
        let RawBuffer { data, count, dtype, .. } = *buffer;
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
            backend,
            patience: self.patience(&spec.options),
        })
    }

    pub fn transfers(&self) -> Result<&Arc<PointToPoint>> {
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

    unsafe fn start_transfer(
        &self,
        transfer: Transfer,
        on: Option<Admitted>,
        done: Arc<Completion>,
    ) -> Result<()> {
        let transfers = self.transfers()?;
        // SAFETY: the caller vouches for the buffer until `done` has finished.
        unsafe {
            match on {
                None => transfers.start(transfer, done),
                Some(on) => transfers.start_after(on.stream, transfer, done)?,
            }
        }
        Ok(())
    }

    /// Waits until everything that was started has ended.
    pub fn drain(&self, options: &Options) -> Result<()> {
        let patience = self.patience(options);
        self.queue.drain(|place| self.look_up(place, options));
        self.transfers.get().into_iter().for_each(|transfers| transfers.drain(patience));
        let drained =
            self.context.windows.drain(patience).and_then(|()| lock(&self.runners).devices.drain(patience));
        drained.map_err(|cause| self.context.health.fail(None, cause))?;
        self.context.health.result()
    }

    /// Aborts whatever is unfinished and stops the progress thread, without waiting for any peer.
    pub fn shut_down(&self) {
        let is_transferring = self.transfers.get().is_some_and(|transfers| !transfers.is_idle());
        let is_busy = !self.queue.is_idle() || is_transferring || self.context.windows.is_busy();
        // With the queue idle, nobody holds the lock.
        if is_busy || lock(&self.runners).devices.is_busy() {
            let reason = "its communicator was dropped with calls unfinished".to_owned();
            self.context.health.report(None, Cause::Aborted { rank: self.context.rank(), reason });
        }
        self.context.windows.close();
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
