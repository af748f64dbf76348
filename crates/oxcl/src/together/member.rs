//! The life of one rank: its handle exists before it has joined, and any thread may poll or abort it.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use oxcl_core::fork::Maker;
use oxcl_core::lock;

use super::helper::Helper;
use super::{Progress, RawCall};
use crate::{Builder, Cause, Communicator, Error, Result};

/// How long an abort waits for background work to let go of its buffers. Only a wait for another
/// communicator of the same batch can take that long.
const LAST_WORK: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_micros(200);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Stage {
    Joining,
    Open,
    Finalized,
    Revoked,
    Ended,
}

struct State {
    stage: Stage,
    comm: Option<Arc<Communicator>>,
    /// Shares of batches that nobody waits for.
    in_background: usize,
    /// The first error of those, or of joining.
    failure: Option<Error>,
    /// Whether the program has been told that the communicator has failed.
    is_failure_known: bool,
}

/// One rank of one communicator.
pub struct Member {
    blocking: bool,
    gpu: Option<usize>,
    report: fn(Error),
    maker: Maker,
    state: Mutex<State>,
    settled: Condvar,
    pub(super) helper: Helper,
}

/// A rank that a split or a shrink is to make. If this is dropped first, the rank fails, and so ends all polling.
pub struct Child(pub Arc<Member>);

impl Drop for Child {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        if state.stage == Stage::Joining {
            state.stage = Stage::Open;
            state.failure = Some(unusable("it was never made, because its group failed first"));
        }
    }
}

/// The communicator, once other threads' calls have let go of it. If they take too long, the last one drops it.
fn reclaim(mut comm: Arc<Communicator>) -> Option<Communicator> {
    let start = Instant::now();
    loop {
        match Arc::try_unwrap(comm) {
            Ok(comm) => return Some(comm),
            Err(_) if start.elapsed() > LAST_WORK => return None,
            Err(shared) => comm = shared,
        }
        std::thread::sleep(POLL);
    }
}

fn unusable(reason: &str) -> Error {
    Error::Unavailable { what: "the communicator".to_owned(), reason: reason.to_owned() }
}

impl Member {
    /// A rank on `gpu` that has yet to join. Unless it is `blocking`, its batches may end in the background.
    ///
    /// `report` is told of a failure as soon as it is known, since the program may not ask for a long time.
    pub fn new(blocking: bool, gpu: Option<usize>, report: fn(Error)) -> Arc<Self> {
        let state = Mutex::new(State {
            stage: Stage::Joining,
            comm: None,
            in_background: 0,
            failure: None,
            is_failure_known: false,
        });
        let (maker, settled, helper) = (Maker::this_process(), Condvar::new(), Helper::default());
        Arc::new(Self { blocking, gpu, report, maker, state, settled, helper })
    }

    /// A rank that this one is about to make, by a split or a shrink.
    pub fn child(&self, blocking: bool) -> Child {
        Child(Self::new(blocking, self.gpu, self.report))
    }

    /// Whether its batches always end before they return.
    pub fn is_blocking(&self) -> bool {
        self.blocking
    }

    /// The number of its GPU.
    pub fn gpu(&self) -> Option<usize> {
        self.gpu
    }

    fn state(&self) -> Result<MutexGuard<'_, State>> {
        match self.maker.is_this_process() {
            true => Ok(lock(&self.state)),
            false => Err(unusable("it was made before a fork, and belongs to the parent")),
        }
    }

    /// Joins as `builder` says. If every rank has a GPU, this sets them up too, so that no call has to.
    pub fn join(&self, builder: Builder) -> Result<()> {
        let made = self.gpu.into_iter().fold(builder, Builder::local_rank).build();
        self.open(made, |comm| {
            let mut have_gpus = [u8::from(self.gpu.is_some())];
            comm.all_reduce(&mut have_gpus, crate::ReduceOp::Min).map(|()| have_gpus == [1])
        })
    }

    /// Takes the communicator that was `made`, and sets its GPU up if `has_gpus` says so on all ranks.
    fn open(
        &self,
        made: Result<Communicator>,
        has_gpus: impl FnOnce(&Communicator) -> Result<bool>,
    ) -> Result<()> {
        let outcome = made.map(Arc::new).and_then(|comm| {
            let mut state = lock(&self.state);
            if state.stage == Stage::Ended {
                comm.abort("the program aborted it during start-up");
                return Err(Self::aborted());
            }
            state.comm = Some(comm.clone());
            drop(state);
            self.watch(&comm);
            let has_gpus = has_gpus(&comm)?;
            self.gpu.filter(|_| has_gpus).map_or(Ok(()), |gpu| comm.prepare(gpu))
        });
        let mut state = lock(&self.state);
        state.failure = outcome.clone().err();
        if state.stage == Stage::Joining {
            state.stage = Stage::Open;
        }
        outcome
    }

    fn watch(&self, comm: &Communicator) {
        let (context, report) = (Arc::downgrade(&comm.dispatcher.context), self.report);
        let await_verdict = move || {
            let failure = context.upgrade().and_then(|context| context.health.result().err());
            // Programs also abort communicators that they have done with.
            failure.filter(|error| !matches!(error.cause(), Some(Cause::Aborted { .. }))).map(report)
        };
        comm.dispatcher.context.health.on_failure(|| _ = oxcl_core::spawn("oxcl-report", await_verdict));
    }

    pub(super) fn aborted() -> Error {
        unusable("it was aborted or destroyed")
    }

    /// Splits with all other ranks. `child` is absent exactly where `color` is.
    pub fn split(
        &self,
        (color, key): (Option<u32>, i64),
        hints: &[(String, String)],
        child: Option<Child>,
    ) -> Result<()> {
        let (mut has_gpus, is_revoked) = (false, lock(&self.state).stage == Stage::Revoked);
        let made = self.current().and_then(|comm| {
            has_gpus = comm.prepared_device().is_some();
            if !is_revoked {
                return comm.split_with(color, key, hints);
            }
            // A revoked communicator carries no call, so its ranks meet in a new one.
            let everyone = comm.shrink_to(&Vec::from_iter(0..comm.world_size()))?;
            let made = everyone.split_with(color, key, hints)?;
            _ = everyone.close();
            Ok(made)
        });
        match (child, made.transpose()) {
            (Some(child), Some(made)) => child.0.open(made, |_| Ok(has_gpus)),
            (_, made) => made.transpose().map(drop),
        }
    }

    /// Makes `child` with the other `survivors`, who alone call this.
    pub fn shrink(&self, survivors: &[usize], hints: &[(String, String)], child: Child) -> Result<()> {
        let comm = self.current();
        let has_gpus = comm.as_ref().is_ok_and(|comm| comm.prepared_device().is_some());
        child.0.open(comm.and_then(|comm| comm.shrink_to_with(survivors, hints)), |_| Ok(has_gpus))
    }

    /// Its communicator, at any stage at which it has one.
    pub fn current(&self) -> Result<Arc<Communicator>> {
        let state = self.state()?;
        state.comm.clone().ok_or_else(|| match state.stage {
            Stage::Joining => Self::in_progress(),
            _ => state.failure.clone().unwrap_or_else(Self::aborted),
        })
    }

    fn in_progress() -> Error {
        Error::invalid(
            "the communicator is still in progress: wait until ncclCommGetAsyncError says otherwise",
        )
    }

    fn idle_at(&self) -> Result<(Arc<Communicator>, Stage)> {
        let state = self.state()?;
        if state.stage == Stage::Joining || state.in_background > 0 {
            return Err(Self::in_progress());
        }
        let comm = state.comm.clone().ok_or_else(|| state.failure.clone().unwrap_or_else(Self::aborted))?;
        Ok((comm, state.stage))
    }

    /// Its communicator, unless something is under way in the background.
    pub fn idle(&self) -> Result<Arc<Communicator>> {
        self.idle_at().map(|(comm, _)| comm)
    }

    /// Its communicator, if that can take a call now.
    pub fn ready(&self) -> Result<Arc<Communicator>> {
        match self.idle_at()? {
            (_, Stage::Finalized) => Err(unusable("it was finalized")),
            (_, Stage::Revoked) => Err(unusable("it was revoked")),
            (comm, _) => Ok(comm),
        }
    }

    /// Whether its work is under way, done or has failed. Failure is what a revoked one was asked for.
    pub fn poll(&self) -> Result<Progress> {
        let state = self.state()?;
        if state.stage == Stage::Joining || state.in_background > 0 {
            return Ok(Progress::UnderWay);
        }
        if state.stage == Stage::Revoked {
            return Ok(Progress::Done);
        }
        let comm = state.failure.clone().map_or_else(|| state.comm.clone().ok_or_else(Self::aborted), Err);
        drop(state);
        self.tell(comm.and_then(|comm| comm.check())).map(|()| Progress::Done)
    }

    /// Notes that the program is given `outcome`.
    #[inline]
    pub(super) fn tell(&self, outcome: Result<()>) -> Result<()> {
        if let Err(Error::Fault(_)) = outcome {
            lock(&self.state).is_failure_known = true;
        }
        outcome
    }

    /// Makes `call` on this thread, as a batch of only that call would. `comm` is from [`Member::ready`].
    #[inline]
    pub fn run(&self, comm: &Communicator, call: RawCall) -> Result<()> {
        self.tell(call.place.catch_up().and_then(|()| comm.run(call.into_call()).map(drop)))
    }

    /// Takes no more calls, and waits for those that were made.
    pub fn finalize(&self) -> Result<()> {
        let comm = self.current()?;
        let mut state = lock(&self.state);
        if state.stage == Stage::Open {
            state.stage = Stage::Finalized;
        }
        drop(state);
        comm.drain()
    }

    /// Ends its calls, here and on the other ranks. It can still be split, shrunk and destroyed.
    pub fn revoke(&self) -> Result<()> {
        let mut state = self.state()?;
        let comm = state.comm.clone().filter(|_| state.stage != Stage::Joining);
        let comm = comm.ok_or_else(|| state.failure.clone().unwrap_or_else(Self::in_progress))?;
        state.stage = Stage::Revoked;
        drop(state);
        comm.abort("the program revoked it");
        drop(self.wait_for_background(LAST_WORK));
        _ = comm.drain();
        Ok(())
    }

    fn wait_for_background(&self, timeout: Duration) -> MutexGuard<'_, State> {
        let is_busy = |state: &mut State| state.in_background > 0 && state.comm.is_some();
        let woken = self.settled.wait_timeout_while(lock(&self.state), timeout, is_busy);
        woken.unwrap_or_else(PoisonError::into_inner).0
    }

    /// Waits for its work, and leaves. The error is a failure that comes to light only now.
    pub fn destroy(&self) -> Result<()> {
        drop(self.state()?);
        // That work has its own deadlines, and another thread may abort meanwhile.
        let comm = self.wait_for_background(Duration::MAX).comm.clone();
        let drained = comm.map_or(Ok(()), |comm| comm.drain());
        let mut state = lock(&self.state);
        let is_known = state.stage == Stage::Revoked || state.is_failure_known;
        state.stage = Stage::Ended;
        let comm = state.comm.take();
        drop(state);
        let closed = comm.and_then(reclaim).map_or(Ok(()), Communicator::close);
        if is_known { Ok(()) } else { drained.and(closed) }
    }

    /// Ends whatever it is doing, and leaves. If it was doing nothing, the others can finish their last call.
    ///
    /// Joining cannot be cut short. It goes on in the background, and the others then hear of the abort.
    pub fn abort(&self) {
        let Ok(mut state) = self.state() else { return };
        state.stage = Stage::Ended;
        let Some(comm) = state.comm.take() else { return };
        let is_busy = state.in_background > 0;
        drop(state);
        if is_busy || Arc::strong_count(&comm) > 1 {
            comm.abort("the program aborted it");
        }
        let woken =
            self.settled.wait_timeout_while(lock(&self.state), LAST_WORK, |state| state.in_background > 0);
        drop(woken);
        // The program may free its buffers, or exit, as soon as this returns.
        drop(reclaim(comm));
    }

    pub(super) fn is_joining(&self) -> bool {
        lock(&self.state).stage == Stage::Joining
    }

    pub(super) fn has_ended(&self) -> bool {
        lock(&self.state).stage == Stage::Ended
    }

    pub(super) fn enter_background(&self) {
        let mut state = lock(&self.state);
        state.in_background += 1;
        // A refusal concerns only the call that got it.
        state.failure.take_if(|error| matches!(error, Error::InvalidArgument { .. } | Error::Setting { .. }));
    }

    pub(super) fn leave_background(&self, failure: Option<Error>) {
        let mut state = lock(&self.state);
        state.in_background -= 1;
        state.failure = state.failure.take().or(failure);
        self.settled.notify_all();
    }
}
